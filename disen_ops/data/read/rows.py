"""What every source gives: the needed columns, by role, and an account of its rows."""

import collections
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import torch
from numpy.typing import NDArray

from disen_ops.common.team import ALONE, Team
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
    """The rows that this process keeps. They are dealt to its team one by one."""
    count: int = 0
    """The source's rows, counted apart from the parser. Each item of a list is one."""
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    notes: list[str] = dataclasses.field(default_factory=list)
    decided: Decisions = dataclasses.field(default_factory=Decisions)
    shape: tuple[int, int] | None = None
    """The least numbers of users and items, where ids are row numbers rather than text."""
    is_time_sure: bool = True
    """False where only its values suggest that the time's column holds times."""
    team: Team = ALONE
    parsed: int = 0
    """The rows of all the team."""
    checksum: int = 0
    """Of those, by which ranks tell that their copies of the source are the same."""

    def add(self, table: pa.Table, count: int) -> None:
        first = (self.team.rank - self.parsed) % self.team.size
        self.count, self.parsed = self.count + count, self.parsed + len(table)
        if not len(table):
            return
        if not self.team.is_alone:
            for batch in table.to_batches():
                self.checksum = zlib.crc32(batch.serialize(), self.checksum)
            is_own = np.zeros(len(table), bool)
            is_own[first :: self.team.size] = True
            table = table.filter(is_own)
        self.tables.append(table)


class Portion:
    """This process's rows of some sources, and where they stand among all of its team's."""

    def __init__(self, sources: list[Rows], team: Team) -> None:
        self.team, self.total = team, sum(rows.parsed for rows in sources)
        self.sizes = [sum(map(len, rows.tables)) for rows in sources]
        self._own_starts = np.cumsum([0, *self.sizes])
        self._starts = np.cumsum([0, *(rows.parsed for rows in sources)])

    def places(self, own: NDArray[np.intp]) -> NDArray[np.intp]:
        """Of some of this process's rows, among all."""
        source = self._own_starts.searchsorted(own, "right") - 1
        within = (own - self._own_starts[source]) * self.team.size + self.team.rank
        return np.asarray(self._starts[source] + within)

    def first(self, rows: NDArray[np.bool_], values: NDArray[Any]) -> Any:
        """The value in the first of all the team's rows where a mask is true."""
        own = np.flatnonzero(rows)[:1]
        found = self.team.gathered([*zip(self.places(own), values[own], strict=True)])
        return min(pair for theirs in found for pair in theirs)[1]

    def last(self, rows: NDArray[np.bool_], *columns: NDArray[Any]) -> list[Any]:
        """The columns' values in the last such row, if that is within `HEAD` of the end."""
        own = np.flatnonzero(rows[-HEAD:])[-1:] + max(len(rows) - HEAD, 0)
        mine = [*zip(self.places(own), *(column[own] for column in columns), strict=True)]
        found = [row for theirs in self.team.gathered(mine) for row in theirs]
        return list(max((row for row in found if row[0] >= self.total - HEAD), default=())[1:])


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
