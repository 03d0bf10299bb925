"""The processes that divide some data: torchrun's ranks, or one process by itself.

All members must make the same calls, in the same order.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from disen_ops.common import ranks

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def of_job(cls) -> Self:
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    def gathered(self, own: _T) -> list[_T]:
        """Each member's value."""
        everyone = [own] * self.size
        if not self.is_alone:
            dist.all_gather_object(everyone, own)
        return everyone

    def in_turn(self, own: Sequence[_T]) -> Iterator[_T]:
        """All members' values, the first one's first. It holds only one of the others' at once."""
        for sender, count in enumerate(self.gathered(len(own))):
            for place in range(count):
                sent = [own[place] if sender == self.rank else None]
                if not self.is_alone:
                    dist.broadcast_object_list(sent, sender)
                yield cast(_T, sent[0])

    def _reduced(self, own: Any, how: str) -> Any:
        if self.is_alone:
            return own
        if isinstance(own, Tensor):
            ranks.add_up([copy := own.clone(memory_format=torch.contiguous_format)], how)
            return copy
        ranks.add_up([torch.from_numpy(array := np.array(own))], how)
        return array if isinstance(own, np.ndarray) else array.item()

    def sum(self, own: _T) -> _T:
        """Of the members' numbers, arrays or tensors, which must be of one type."""
        return cast(_T, self._reduced(own, "SUM"))

    def max(self, own: _T) -> _T:
        return cast(_T, self._reduced(own, "MAX"))

    def min(self, own: _T) -> _T:
        return cast(_T, self._reduced(own, "MIN"))

    def any(self, mask: Tensor | NDArray[Any] | bool) -> bool:
        return bool(self.sum(int(mask if isinstance(mask, bool) else mask.any())))

    def count(self, values: Tensor | NDArray[Any]) -> int:
        """Of those that are not zero."""
        own = values.count_nonzero() if isinstance(values, Tensor) else np.count_nonzero(values)
        return self.sum(int(own))

    def nth(self, values: NDArray[Any], n: int) -> float:
        """Of all members' finite values in rising order, the one at place n."""
        if self.is_alone:
            return float(np.partition(values, n)[n])
        rising = np.concatenate([[-math.inf], np.sort(values), [math.inf]])
        low, high = self.min(float(rising[1])), self.max(float(rising[-2]))
        while low < high:  # halves the range, and then narrows it to values that exist
            middle = min(low / 2 + high / 2, math.nextafter(high, low))
            after = int(rising.searchsorted(middle, "right"))
            if self.sum(after - 1) > n:
                high = self.max(float(rising[after - 1]))
            else:
                low = self.min(float(rising[after]))
        return low

    def exchanged(self, values: Tensor, counts: Tensor) -> Tensor:
        """Sends each member the next `counts[member]` values, and gives what all have sent here."""
        if self.is_alone:
            return values
        sent = counts.tolist()
        coming = [theirs[self.rank] for theirs in self.gathered(sent)]
        own = ranks.on_wire(values.contiguous())
        dist.all_to_all_single(received := own.new_empty(sum(coming)), own, coming, sent)
        return received.to(values.device)

    def require_agreement(self, **facts: Any) -> None:
        """Ranks that read different files would train on quietly, to a wrong result."""
        everyone = self.gathered(facts)
        for rank, theirs in enumerate(everyone):
            if differing := [name for name in facts if theirs.get(name) != everyone[0].get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in their {differing[0]}; every rank needs the same"
                    " command, data and run folder"
                )


ALONE = Team()
