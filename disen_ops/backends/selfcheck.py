"""A sample call of each op, and how two back ends' outcomes are compared."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import disen_ops
from disen_ops import reference
from disen_ops.graph import Graph
from disen_ops.ops.edges import routing_weights
from disen_ops.ops.unit import unit

Arguments = dict[str, Any]
Outcome = dict[str, Tensor]


_PRIVATE: dict[str, Callable[..., Any]] = {"unit": unit, "routing_weights": routing_weights}


def function(op: str) -> Callable[..., Any]:
    """The op of this name."""
    found: Callable[..., Any] = _PRIVATE.get(op) or getattr(disen_ops, op)
    return found


def samples() -> dict[str, Arguments]:
    """The public ops' small samples."""
    return {op: arguments for op, arguments in all_samples().items() if op not in _PRIVATE}


def all_samples(*, large: bool = False) -> dict[str, Arguments]:
    """Seeded keyword arguments for every op. The differentiable tensors require gradients.

    Small ones have awkward sizes. Large ones have the models' widths, and keep a GPU busy.
    """
    generator = torch.Generator().manual_seed(0)

    def constant(*shape: int) -> Tensor:
        return _normal(shape, generator)

    def variable(*shape: int) -> Tensor:
        return constant(*shape).requires_grad_()

    def size(small: int, otherwise: int) -> int:
        return otherwise if large else small

    nodes, batch, pairs = size(53, 30_000), size(53, 512), size(70, 4096)
    wide, narrow, layer, intent = size(33, 32), size(12, 32), size(20, 64), size(7, 32)
    ends = torch.randint(nodes - 3, (2, size(300, 400_000)), generator=generator, device="cpu")
    graph = Graph.from_edges(ends[0], ends[1], (nodes, nodes)).normalized()
    seen = graph.select(torch.arange(batch, device="cpu"))
    part = size(5, 16)
    walk = {"steps": 3, "alpha": 0.4}
    found: dict[str, Arguments] = {
        "propagate": {
            "graph": graph,
            "x": variable(nodes, wide),
            "weight": variable(graph.num_edges),
        },
        "masked_propagate": {
            "graph": graph,
            "keys": variable(nodes, size(9, 32)),
            "x": variable(nodes, wide),
        },
        "intent_aggregate": {
            "graph": graph,
            "x": variable(nodes, layer),
            "w1": variable(3, layer, intent),
            "w2": variable(3, layer, intent),
        },
        "intent_attention": {
            "x": variable(nodes, narrow),
            "prototypes": variable(narrow, size(70, 128)),
        },
        "info_nce": {
            "anchor": variable(pairs, wide),
            "positive": variable(pairs, wide),
            "temperature": 0.2,
        },
        "logsumexp_scores": {
            "a": variable(pairs, wide),
            "b": variable(size(53, 4096), wide),
            "temperature": 2.0,
        },
        "affinity_walk": {"z": variable(batch, 3, intent), "temperature": size(1, 4) * 1.0, **walk},
        "intra_domain_loss": {
            "online": variable(batch, 3, intent),
            "target": constant(batch, 3, intent),
            "temperature": 0.2,
            "affinity_temperature": 0.5,
            **walk,
        },
        "inter_domain_loss": {
            "decoded": variable(batch, 3, intent),
            "target": constant(batch, 3, intent),
            "log_prior": variable(batch, 3),
            "walk": constant(batch, batch).softmax(dim=-1),
            "temperature": 0.2,
        },
        "topk": {
            "queries": variable(batch, narrow),
            "items": variable(nodes, narrow),
            "k": size(5, 40),
            "exclude": seen,
        },
        "unit": {"v": variable(nodes, wide)},
        "softmax_loss": {
            "interactions": graph.select(torch.arange(size(53, 2048), device="cpu")),
            "users": variable(size(53, 2048), wide),
            "items": variable(nodes, wide),
            "temperature": 0.2,
            "user_weight": constant(size(53, 2048)).abs().requires_grad_(),
            "item_bias": variable(nodes),
        },
        "edge_dot": {"graph": graph, "a": variable(nodes, 4, part), "b": variable(nodes, 4, part)},
        "edge_sum": {"graph": graph, "values": variable(graph.num_edges, 4)},
        "edge_softmax": {"graph": graph, "scores": variable(graph.num_edges, size(3, 4))},
        "routing_weights": {"graph": graph, "logits": variable(graph.num_edges, 4)},
    }
    if large:  # their backward passes are torch's on every back end
        for op, name in (("affinity_walk", "z"), ("topk", "queries"), ("topk", "items")):
            found[op][name].requires_grad_(False)
    return found


def variants(op: str) -> list[Arguments]:
    """Changes to an op's small sample that take its kernels another way."""
    rows, count = (torch.tensor(value, device="cpu") for value in ([3, 1, 3, 52], 37))
    cold = {"temperature": 0.03}
    changes: dict[str, list[Arguments]] = {
        "propagate": [{"weight": None}, {"rows": rows}],
        "intent_aggregate": [{"rows": rows}],
        "info_nce": [
            {"count": count},
            {"count": count, "reduction": "none", **cold},
            {"count": count, "normalize": False, "exclude_positive": True, "temperature": 4.0},
        ],
        "softmax_loss": [
            {"negatives": 10, "generator": torch.Generator().manual_seed(2)},
            {"user_weight": None, "item_bias": None, **cold},
        ],
        "inter_domain_loss": [cold],
    }
    return changes.get(op, [])


def smooth(op: str) -> Arguments:
    """Changes to an op's small sample after which no rounding can flip a rectifier."""
    return {"negative_slope": 1.0} if op == "intent_aggregate" else {}


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def converted(
    arguments: Arguments, device: torch.device | str, dtype: torch.dtype | None = None
) -> Arguments:
    """Fresh leaf copies of the arguments, on a device and with floats in a dtype."""

    def convert(value: Any) -> Any:
        if isinstance(value, Graph):
            return value.to(device)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if not isinstance(value, Tensor):
            return value
        copy = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
        return copy.requires_grad_(value.requires_grad)

    return {name: convert(value) for name, value in arguments.items()}


def repeatable(function: Callable[..., Any], arguments: Arguments) -> Callable[[], Outcome]:
    """A call that gives the result, and the arguments' gradients under a seeded upstream one."""
    variables = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.requires_grad}

    @functools.cache
    def upstream(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
        return _normal(shape, torch.Generator().manual_seed(1)).to(device, dtype)

    def call() -> Outcome:
        out = function(**arguments)
        results = dict(zip(("out", "ids"), out if isinstance(out, tuple) else (out,), strict=False))
        if variables:
            out = results["out"]
            seed = upstream(out.shape, out.device, out.dtype)
            grads = torch.autograd.grad(out, list(variables.values()), seed)
            results |= dict(zip(variables, grads, strict=True))
        return {name: value.detach() for name, value in results.items()}

    return call


def outcome(function: Callable[..., Any], arguments: Arguments) -> Outcome:
    """One such call's result and gradients, on the CPU."""
    return {name: value.cpu() for name, value in repeatable(function, arguments)().items()}


def truth(op: str, arguments: Arguments) -> Outcome:
    return outcome(getattr(reference, op), converted(arguments, "cpu", torch.float64))


def gap(found: Outcome, expected: Outcome) -> float:
    """The largest error in any tensor, as a share of that tensor's largest value."""
    gaps = [(found[key] - true).abs().max() / true.abs().max() for key, true in expected.items()]
    return torch.stack(gaps).max().item()


def norm_gap(found: Outcome, expected: Outcome) -> float:
    """The same by norms, and without ids."""
    floats = {key: true for key, true in expected.items() if true.is_floating_point()}
    gaps = [(found[key] - true).norm() / true.norm() for key, true in floats.items()]
    return torch.stack(gaps).max().item()


def relative_errors(device: torch.device | str = "cpu") -> dict[str, float]:
    """Each op's `gap` from the float64 reference, on the back end that it has there."""
    return {
        op: gap(outcome(function(op), converted(arguments, device)), truth(op, arguments))
        for op, arguments in all_samples().items()
    }
