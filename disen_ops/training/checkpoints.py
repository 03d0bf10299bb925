"""A checkpoint is flat: each tensor's name is `group/name`."""

from torch import Tensor

State = dict[str, Tensor]


def flattened(groups: dict[str, State]) -> State:
    return {f"{group}/{name}": t for group, part in groups.items() for name, t in part.items()}


def grouped(checkpoint: State) -> dict[str, State]:
    groups: dict[str, State] = {}
    for key, tensor in checkpoint.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups


def best_state(checkpoint: State) -> State:
    """The model's, at its best epoch so far."""
    groups = grouped(checkpoint)
    return groups.get("best") or groups["model"]
