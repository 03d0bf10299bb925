"""torch's fused Adam, without the second that `torch.optim.Optimizer` spends on imports."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_DEFAULTS |= {"amsgrad": False, "maximize": False, "decoupled_weight_decay": False}
MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class Adam:
    """Takes parameter groups and settings as `torch.optim.Adam` does."""

    def __init__(self, groups: Iterable[dict[str, Any]], **settings: Any) -> None:
        self.groups: list[dict[str, Any]] = []
        self.parameters: list[Tensor] = []
        self.state: dict[int, dict[str, Tensor]] = {}
        """By a parameter's place."""
        for group in groups:
            given = [group["params"]] if isinstance(group["params"], Tensor) else [*group["params"]]
            places = range(len(self.parameters), len(self.parameters) + len(given))
            self.groups.append(_DEFAULTS | settings | group | {"places": places})
            self.parameters += given
        self.device = self.parameters[0].device
        # On a GPU they are tensors, as a replayed step would not see a number change.
        self._rates = torch.zeros(len(self.groups), dtype=torch.float32, device=self.device)
        self.scale_rates(1.0)

    def scale_rates(self, share: float) -> None:
        """Sets each group's rate to a share of the one that it was given."""
        self._share = share
        if self.device.type != "cpu":
            for number, group in enumerate(self.groups):
                self._rates[number].fill_(share * group["lr"])

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def restore(self, state: dict[int, dict[str, Tensor]]) -> None:
        self.state = {
            place: {name: value.to(self.device) for name, value in own.items()}
            for place, own in state.items()
        }

    def restart(self) -> None:
        """In place, as a replayed step goes on reading these tensors."""
        for own in self.state.values():
            for value in own.values():
                value.zero_()

    @torch.no_grad()
    def step(self) -> None:
        is_cpu = self.device.type == "cpu"
        for number, group in enumerate(self.groups):
            moments = MOMENTS if group["amsgrad"] else MOMENTS[:2]
            places = [place for place in group["places"] if self.parameters[place].grad is not None]
            parameters: list[Any] = [self.parameters[place] for place in places]
            for place, parameter in zip(places, parameters, strict=True):
                if place not in self.state:
                    self.state[place] = {name: torch.zeros_like(parameter) for name in moments}
                    self.state[place]["step"] = parameter.new_zeros((), dtype=torch.float32)
            states = [self.state[place] for place in places]
            names = *MOMENTS, "step"
            lists: Any = [[own[name] for own in states if name in own] for name in names]
            settings = {name: group[name] for name in _DEFAULTS if name != "betas"}
            settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
            settings["lr"] = self._share * group["lr"] if is_cpu else self._rates[number]
            settings |= {"fused": True, "capturable": self.device.type == "cuda"}
            adam(parameters, [parameter.grad for parameter in parameters], *lists, **settings)
