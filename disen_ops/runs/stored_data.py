"""Data as a run's folder holds it."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.common.team import ALONE, Team
from disen_ops.data.division import axes_for
from disen_ops.data.pairs import Pairs
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS, CrossSplit, Split
from disen_ops.data.timeline import Timeline
from disen_ops.graph import Graph
from disen_ops.graph.axes import Axis
from disen_ops.graph.share import placed
from disen_ops.graph.spread import Sliced, blocks_of, whole_of
from disen_ops.runs.store import reading

_EVENT_COLUMNS = "users", "items", "times", "weights", "parts"
_CLOCK = "now", "window", "is_by_date"


def packed(ids: Tensor, count: int) -> Tensor:
    """Ids below `count`, in 16 bits if they fit. Older safetensors have only the signed type."""
    return ids.short() if count <= 2**16 else ids


def unpacked(ids: Tensor) -> Tensor:
    return ids.int().bitwise_and_(2**16 - 1) if ids.dtype == torch.int16 else ids


@dataclasses.dataclass(frozen=True)
class StoredData:
    """Data as a pair of files holds it, with no graph built."""

    text: str
    tensors: Mapping[str, Sliced]
    path: Path = Path()

    @classmethod
    def of(cls, data: Data) -> Self:
        """For a rank's share, that of the whole job's data."""
        tensors: dict[str, Sliced] = {"shared": data.shared} if isinstance(data, CrossSplit) else {}
        listed = []
        for side, domain in enumerate(domains_of(data)):
            fields = {name: getattr(domain, name) for name in ("name", "protocol", "mask_valid")}
            fields |= {"user_ids": list(domain.all_user_ids()), "item_ids": list(domain.item_ids)}
            if (rejected := domain.rejected).user_ids:
                fields["rejected"] = {
                    n: list(getattr(rejected, n)) for n in ("user_ids", "item_ids")
                }
            if domain.timeline:
                fields["timeline"] = {name: getattr(domain.timeline, name) for name in _CLOCK}
            tensors |= {f"{side}/{name}": tensor for name, tensor in _tensors_of(domain)}
            listed.append(fields)
        return cls(json.dumps(listed) + "\n", tensors)

    def built(self, team: Team = ALONE) -> Data:
        """This member's share."""
        with reading(self.path):
            listed = json.loads(self.text)
            shared = whole_of(self.tensors["shared"]) if listed[1:] else None
            degrees = [self._whole(side, "train/degrees") for side in range(max(len(listed), 1))]
            axes = axes_for(degrees, shared, team)
            first, *others = map(self._domain, range(len(listed)), listed, axes)
            return first if shared is None else CrossSplit((first, others[0]), shared)

    def _whole(self, side: int, name: str) -> Tensor:
        return whole_of(self.tensors[f"{side}/{name}"])

    def _domain(self, side: int, fields: dict[str, Any], axis: Axis) -> Split:
        def own(name: str, lengths: Tensor) -> Any:
            stored = self.tensors.get(f"{side}/{name}")
            return None if stored is None else axis.cut(stored, lengths)

        everyone, fields["user_ids"] = len(fields["user_ids"]), axis.cut_ids(fields["user_ids"])
        shape = len(fields["user_ids"]), len(fields["item_ids"])
        for part in PARTS:
            degrees = self._whole(side, f"{part}/degrees")
            users = torch.repeat_interleave(axis.cut(degrees).int())
            items = unpacked(axis.cut(self.tensors[f"{side}/{part}/items"], degrees))
            graph = Graph.from_edges(users, items, shape, own(f"{part}/weights", degrees))
            fields[part] = placed(graph, axis)
        if "rejected" in fields:
            pairs: Any = {
                name: self._whole(side, f"rejected/{name}") for name in ("users", "items")
            }
            fields["rejected"] = Pairs(**fields["rejected"], **pairs)
        if "timeline" in fields:
            lengths = torch.zeros(everyone, dtype=torch.int64)
            for block in blocks_of(self.tensors[f"{side}/timeline/users"]):
                lengths += block.bincount(minlength=everyone)
            columns = {name: own(f"timeline/{name}", lengths) for name in _EVENT_COLUMNS}
            columns["users"] = axis.numbers(columns["users"])
            fields["timeline"] = Timeline(**fields["timeline"], **columns, shape=shape, axis=axis)
        return Split(**fields)


def _tensors_of(domain: Split) -> Iterator[tuple[str, Sliced]]:
    axis = domain.axis
    for part, graph in zip(PARTS, map(domain.part, PARTS), strict=True):
        degrees = graph.degrees()
        yield f"{part}/degrees", axis.spread(degrees)
        yield f"{part}/items", axis.spread(packed(graph.cols, graph.shape[1]), degrees)
        if axis.team.any(graph.weight != 1):
            yield f"{part}/weights", axis.spread(graph.weight, degrees)
    if domain.rejected.user_ids:
        yield from zip(("rejected/users", "rejected/items"), domain.rejected.columns(), strict=True)
    if timeline := domain.timeline:
        lengths = timeline.lengths()
        columns = vars(timeline) | {"users": axis.places_of(timeline.users)}
        for name in _EVENT_COLUMNS:
            if columns[name] is not None:
                yield f"timeline/{name}", axis.spread(columns[name], lengths)
