"""Keeps a graph's tensors sound. The kernels trust them, so a wrong index would end the process.

They are checked in full once. After that, torch's version counters tell whether any was edited.
"""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from disen_ops.graph.arguments import MAX_SIZE, checked_ids, require
from disen_ops.graph.csr import NAMES, Parts, from_csr, mapped, rise_within_rows

_DTYPES = (torch.int64, torch.int32, torch.float32, torch.int32) * 2


def have_values(parts: tuple[Any, ...]) -> bool:
    """Whether these are tensors, and no tracer's stand-ins for them."""
    return not torch.compiler.is_dynamo_compiling() and all(
        isinstance(part, Tensor) and type(part).__torch_dispatch__ is Tensor.__torch_dispatch__
        for part in parts
    )


def _check_kinds(parts: Parts) -> None:
    for name, part, dtype in zip(NAMES, parts, _DTYPES, strict=True):
        require(isinstance(part, Tensor), f"{name} must be a tensor, not {type(part).__name__}")
        fits = part.dtype == dtype and part.dim() == 1 and part.layout == torch.strided
        require(fits, f"{name} must be a dense {dtype} tensor with one axis")
        require(part.device == parts[0].device, f"{name} is not on {parts[0].device}")
        require(not part.requires_grad, f"{name} is a constant; pass a learned weight to propagate")


def _check_values(parts: Parts) -> None:
    """Checks the matrix, then builds its transpose anew and compares."""
    offsets, cols, weight = parts[:3]
    edges, width = len(cols), len(parts[4]) - 1
    fits = len(offsets) > 0 and width >= 0 and max(len(offsets) - 1, width, edges) <= MAX_SIZE
    require(fits, f"the rows, columns and edges must each number from 0 to {MAX_SIZE}")
    require(len(weight) == edges, f"there are {edges} edges but {len(weight)} weights")
    if cols.is_meta:
        return
    rises = offsets[0] == 0 and offsets[-1] == edges and (offsets[1:] >= offsets[:-1]).all()
    require(bool(rises), f"offsets must rise from 0 to the number of edges, {edges}")
    checked_ids("cols", cols, width)
    require(rise_within_rows(offsets, cols), "cols must rise within each row")
    for name, part, right in zip(NAMES, parts, from_csr(offsets, cols, weight, width), strict=True):
        agrees = torch.equal(part, right) or (
            part.shape == right.shape and bool(part.isclose(right, 0, 0, equal_nan=True).all())
        )
        advice = "; to change the weights, use with_weight" * (name == "t_weight")
        require(agrees, f"{name} does not agree with the matrix{advice}")


class Seal:
    """Some tensors, and their versions when they were last known to be sound."""

    # A seal keeps its tensors alive, so their ids are theirs for as long as it is listed.
    _all: ClassVar[weakref.WeakValueDictionary[tuple[int, ...], Seal]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.versions: list[int] | None = None

    @classmethod
    def of(cls, parts: Parts) -> Seal:
        """Graphs of the same tensors share one, so that unflattening a pytree checks nothing."""
        return cls._all.setdefault(tuple(map(id, parts)), cls(parts))

    def stamp(self) -> None:
        self.versions = [part._version for part in self.parts]

    def verify(self) -> None:
        if [part._version for part in self.parts] == self.versions:
            return
        try:
            _check_kinds(self.parts)
            _check_values(self.parts)
        except ValueError as error:
            if self.versions is None:
                raise
            raise ValueError(f"{error} (one of its tensors was edited in place)") from None
        self.stamp()


def sealed(parts: Parts, *, is_sound: bool) -> tuple[Parts, Seal | None]:
    """The tensors for a graph to hold, and their seal. A tracer's tensors get none."""
    if not is_sound:
        _check_kinds(parts)
    if not have_values(parts):
        if not is_sound:
            verify_when_run(parts)
        return parts, None
    if any(map(Tensor.is_inference, parts)):  # which have no version counter
        with torch.inference_mode(False):
            parts = mapped(lambda part: part.clone() if part.is_inference() else part, parts)
    seal = Seal.of(parts)
    if is_sound:
        seal.stamp()
    else:
        seal.verify()
    return parts, seal


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo then calls it. Where it traces the call, torch 2.10 takes the answer for true.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def verify_when_run(parts: Parts) -> None:
    """Compiled code checks on each call. An exported program is to run without Python."""
    if torch.compiler.is_dynamo_compiling() and not _is_exporting():
        torch.ops.disen_graph.verify(parts)


def _verify(parts: list[Tensor]) -> None:
    if parts[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a check would wait for the device
    if any(map(Tensor.is_inference, parts)):
        _check_values(tuple(parts))
    else:
        Seal.of(tuple(parts)).verify()


_library = torch.library.Library("disen_graph", "DEF")
_library.define("verify(Tensor[] parts) -> ()")
_library.impl("verify", _verify, "CompositeExplicitAutograd")
torch.library.register_fake("disen_graph::verify", lambda parts: None)
torch.fx.node.has_side_effect(torch.ops.disen_graph.verify.default)  # or it is dead code
