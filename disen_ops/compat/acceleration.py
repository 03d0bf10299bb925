"""Runs unchanged code on our kernels."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.spawn
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from disen_ops.compat import imports, structure
from disen_ops.compat.deferred import log_sums
from disen_ops.compat.deferred.fusing import Fuser
from disen_ops.compat.mode import Interceptor
from disen_ops.compat.optimizers import fusing_adam
from disen_ops.compat.presence import Presence
from disen_ops.compat.report import Report


def accelerate(*, defer: bool = True) -> Acceleration:
    """Sends torch's sparse products to our kernels, and supplies torch_sparse and torch_scatter.

    On a CPU it also speeds up Adam and indexing by a long mask. Call it before the imports of the
    code to speed up. It holds for the calling thread until `undo()`, or the end of a `with` block.
    A second call returns the same object.

    Args:
        defer: whether large matrices of scores, and rows gathered for every edge, wait to be
            reduced by a fused op.
    """
    return Acceleration.active or Acceleration(defer=defer)


class Acceleration:
    active: ClassVar[Acceleration | None] = None

    def __init__(self, *, defer: bool) -> None:
        self._defer = defer
        self._parts = parts = contextlib.ExitStack()
        parts.callback(structure.clear_cache)
        parts.callback(log_sums.by_line.clear)
        self._report = parts.enter_context(Report())
        parts.enter_context(imports.supplying())
        parts.enter_context(fusing_adam())
        parts.enter_context(_passing_to_workers(self))
        mode = Interceptor(self._report.profile, Fuser(), defer=defer)
        parts.enter_context(Presence(mode))
        Acceleration.active = self

    def report(self) -> str:
        """What was sped up so far, and the lines that took most of the remaining time."""
        return str(self._report)

    def undo(self) -> None:
        """Leaves torch to itself again, withdraws the stand-ins, and frees the graphs."""
        if Acceleration.active is self:
            Acceleration.active = None
            self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<disen_ops acceleration, {'on' if Acceleration.active is self else 'undone'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(accelerate, defer=self._defer), ()


@contextlib.contextmanager
def _passing_to_workers(acceleration: Acceleration) -> Iterator[None]:
    """A worker that is not forked imports the script anew, after it has unpickled this data.

    A fork server imports the script too, but takes only the data's `sys_path`.
    """
    original = multiprocessing.spawn.get_preparation_data

    def with_ours(name: str) -> dict[str, Any]:
        data = original(name)
        if name == "ignore":  # as multiprocessing calls its fork server
            data["sys_path"].insert(0, imports.FOR_WORKERS)
        return data | {"disen_ops": acceleration}

    multiprocessing.spawn.get_preparation_data = with_ours
    try:
        yield
    finally:
        multiprocessing.spawn.get_preparation_data = original
