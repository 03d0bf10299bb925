"""Data as a run's folder holds it."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.data.pairs import Pairs
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS, CrossSplit, Split
from disen_ops.data.timeline import Timeline
from disen_ops.graph import Graph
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
    tensors: dict[str, Tensor]
    path: Path = Path()

    @classmethod
    def of(cls, data: Data) -> Self:
        tensors = {"shared": data.shared} if isinstance(data, CrossSplit) else {}
        listed = []
        for side, domain in enumerate(domains_of(data)):
            for part, graph in zip(PARTS, map(domain.part, PARTS), strict=True):
                tensors[f"{side}/{part}/degrees"] = graph.degrees()
                tensors[f"{side}/{part}/items"] = packed(graph.cols, graph.shape[1])
                if (graph.weight != 1).any():
                    tensors[f"{side}/{part}/weights"] = graph.weight
            fields = {name: getattr(domain, name) for name in ("name", "protocol", "mask_valid")}
            fields |= _ids_of(domain)
            if domain.rejected:
                fields["rejected"] = _ids_of(domain.rejected)
                # Two domains may hold the same tensors, which safetensors refuses to save.
                tensors[f"{side}/rejected/users"] = domain.rejected.users.clone()
                tensors[f"{side}/rejected/items"] = domain.rejected.items.clone()
            if domain.timeline:
                columns = {n: t for n, t in vars(domain.timeline).items() if n in _EVENT_COLUMNS}
                tensors |= {f"{side}/timeline/{n}": t for n, t in columns.items() if t is not None}
                fields["timeline"] = {name: getattr(domain.timeline, name) for name in _CLOCK}
            listed.append(fields)
        return cls(json.dumps(listed) + "\n", tensors)

    def built(self) -> Data:
        tensors, domains = self.tensors, []
        with reading(self.path):
            for side, fields in enumerate(json.loads(self.text)):
                shape = len(fields["user_ids"]), len(fields["item_ids"])
                for part in PARTS:
                    degrees, items = (tensors[f"{side}/{part}/{n}"] for n in ("degrees", "items"))
                    users = torch.repeat_interleave(degrees.int())
                    weights = tensors.get(f"{side}/{part}/weights")
                    fields[part] = Graph.from_edges(users, unpacked(items), shape, weights)
                if "rejected" in fields:
                    pairs: Any = {n: tensors[f"{side}/rejected/{n}"] for n in ("users", "items")}
                    fields["rejected"] = Pairs(**fields["rejected"], **pairs)
                if "timeline" in fields:
                    columns: Any = {n: tensors.get(f"{side}/timeline/{n}") for n in _EVENT_COLUMNS}
                    fields["timeline"] = Timeline(**fields["timeline"], **columns, shape=shape)
                domains.append(Split(**fields))
            first, *others = domains
            return CrossSplit((first, others[0]), tensors["shared"]) if others else first


def _ids_of(holder: Split | Pairs) -> dict[str, list[str]]:
    return {"user_ids": list(holder.user_ids), "item_ids": list(holder.item_ids)}
