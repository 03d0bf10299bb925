"""A small call of each op, and its comparison with the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import disen_ops
from disen_ops.graph import Graph

Arguments = dict[str, Any]


def samples() -> dict[str, Arguments]:
    """Seeded keyword arguments for every op. The differentiable tensors require gradients."""
    generator = torch.Generator().manual_seed(0)

    def variable(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).requires_grad_()

    def constant(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    rows, cols = torch.randint(50, (2, 300), generator=generator)
    graph = Graph.from_edges(rows, cols, (53, 53)).normalized()
    walk = {"steps": 3, "alpha": 0.4}
    return {
        "propagate": {"graph": graph, "x": variable(53, 33), "weight": variable(graph.num_edges)},
        "masked_propagate": {"graph": graph, "keys": variable(53, 9), "x": variable(53, 33)},
        "intent_aggregate": {
            "graph": graph,
            "x": variable(53, 20),
            "w1": variable(3, 20, 7),
            "w2": variable(3, 20, 7),
        },
        "intent_attention": {"x": variable(53, 12), "prototypes": variable(12, 70)},
        "info_nce": {"anchor": variable(70, 33), "positive": variable(70, 33), "temperature": 0.2},
        "affinity_walk": {"z": variable(53, 3, 7), "temperature": 1.0, **walk},
        "intra_domain_loss": {
            "online": variable(53, 3, 7),
            "target": constant(53, 3, 7),
            "temperature": 0.2,
            "affinity_temperature": 0.5,
            **walk,
        },
        "inter_domain_loss": {
            "decoded": variable(53, 3, 7),
            "target": constant(53, 3, 7),
            "log_prior": variable(53, 3),
            "walk": constant(53, 53).softmax(dim=-1),
            "temperature": 0.2,
        },
        "topk": {"queries": variable(53, 12), "items": variable(53, 12), "k": 5, "exclude": graph},
    }


def converted(
    arguments: Arguments, device: torch.device | str, dtype: torch.dtype | None = None
) -> Arguments:
    """Fresh leaf copies of the arguments, on a device and with floats in a dtype."""

    def convert(value: Any) -> Any:
        if isinstance(value, Graph):
            return value.to(device)
        if not isinstance(value, Tensor):
            return value
        copy = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
        return copy.requires_grad_(value.requires_grad)

    return {name: convert(value) for name, value in arguments.items()}


def outcome(function: Callable[..., Any], arguments: Arguments) -> dict[str, Tensor]:
    """A call's result, and its arguments' gradients under a seeded upstream gradient."""
    out = function(**arguments)
    results = dict(zip(("out", "ids"), out if isinstance(out, tuple) else (out,), strict=False))
    variables = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.requires_grad}
    if variables:
        out = results["out"]
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(out, list(variables.values()), upstream.to(out))
        results |= dict(zip(variables, grads, strict=True))
    return {name: value.detach().cpu() for name, value in results.items()}


def relative_errors(device: str = "cpu") -> dict[str, float]:
    """Each op's largest error against the float64 reference, over its result and gradients."""
    errors = {}
    for op, arguments in samples().items():
        found = outcome(getattr(disen_ops, op), converted(arguments, device))
        truth = outcome(
            getattr(disen_ops.reference, op), converted(arguments, "cpu", torch.float64)
        )
        gaps = [(found[key] - true).abs().max() / true.abs().max() for key, true in truth.items()]
        errors[op] = torch.stack(gaps).max().item()
    return errors
