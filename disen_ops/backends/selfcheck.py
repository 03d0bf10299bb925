"""How an op's outcome on a back end is compared with the float64 reference's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import kernels
from disen_ops.backends.samples import Arguments, all_samples, normal
from disen_ops.backends.samples import variants as variants
from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows
from disen_ops.graph.sparse import Sparse

Outcome = dict[str, Tensor]
_FOLDED_COLUMNS = 64


def function(op: str) -> Callable[..., Any]:
    """The op of this name."""
    return kernels.ops[op]


def converted(
    arguments: Arguments, device: torch.device | str, dtype: torch.dtype | None = None
) -> Arguments:
    """Fresh leaf copies of the arguments, on a device and with floats in a dtype."""

    def convert(value: Any) -> Any:
        if isinstance(value, Graph):
            return value.to(device)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: convert(getattr(value, f.name)) for f in dataclasses.fields(value)}
            return dataclasses.replace(value, **fields)
        if not isinstance(value, Tensor):
            return value
        copy = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
        return copy.requires_grad_(value.requires_grad)

    return {name: convert(value) for name, value in arguments.items()}


def _tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in nested dictionaries and sequences, under names such as `tables.0`."""
    if isinstance(value, Tensor):
        return {name.removeprefix("."): value}
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    found: dict[str, Tensor] = {}
    for key, inner in value.items() if isinstance(value, dict) else ():
        found |= _tensors(inner, f"{name}.{key}")
    return found


def _results(result: Any) -> Outcome:
    if isinstance(result, Sparse):  # its rows have no order, and it may be too large to make dense
        places = edge_rows(result.offsets), result.cols % _FOLDED_COLUMNS
        folded = result.values.new_zeros(result.rows, _FOLDED_COLUMNS)
        return {"out": folded.index_put_(places, result.values, accumulate=True)}
    out, rest = result if isinstance(result, tuple) else (result, None)
    return _tensors({"out": out, "ids" if isinstance(rest, Tensor) else "views": rest})


def repeatable(function: Callable[..., Any], arguments: Arguments) -> Callable[[], Outcome]:
    """A call that gives the results, and the arguments' gradients under a seeded upstream one."""
    variables = {name: value for name, value in _tensors(arguments).items() if value.requires_grad}
    generators = {k: v for k, v in arguments.items() if isinstance(v, torch.Generator)}

    @functools.cache
    def upstream(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
        return normal(shape, torch.Generator().manual_seed(1)).to(device, dtype)

    def call() -> Outcome:
        results = _results(function(**arguments | converted(generators, "cpu")))
        if variables:
            outs = [out for out in results.values() if out.is_floating_point()]
            seeds = [upstream(out.shape, out.device, out.dtype) for out in outs]
            grads = torch.autograd.grad(outs, list(variables.values()), seeds)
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
