"""What every source gives: the needed columns, by role, and an account of its rows."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import torch

from disen_ops.data.read.decisions import Decisions

HEAD = 200
"""The rows from which a layout is recognised."""
MEASURES = ("rating", "time", "weight")
"""These roles are text or float64. The others are text, but for a matrix's ids."""

In = TypeVar("In")
Out = TypeVar("Out")


@dataclasses.dataclass
class Rows:
    where: str
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each role's column."""
    tables: list[pa.Table] = dataclasses.field(default_factory=list)
    count: int = 0
    """The source's rows, counted apart from the parser. Each item of a list is one."""
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    notes: list[str] = dataclasses.field(default_factory=list)
    decided: Decisions = dataclasses.field(default_factory=Decisions)
    shape: tuple[int, int] | None = None
    """The least numbers of users and items, where ids are row numbers rather than text."""
    is_time_sure: bool = True
    """False where only its values suggest that the time's column holds times."""

    def add(self, table: pa.Table, count: int) -> None:
        self.tables.append(table)
        self.count += count


def in_parallel(function: Callable[[In], Out], inputs: Iterable[In]) -> Iterator[Out]:
    """`map` on as many threads as torch has, reading only a little ahead.

    Arrow's own pool is not used, because its size is a setting of the whole process.
    """
    threads = torch.get_num_threads()
    # Python waits for ever for a thread that cannot get its first page; this raises instead.
    np.empty(1 << 25, np.uint8)
    pending: collections.deque[Future[Out]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for value in inputs:
            try:
                pending.append(pool.submit(function, value))
            except RuntimeError as error:  # no room for a thread's stack
                raise MemoryError(str(error)) from None
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
