"""Recommendations and embeddings, on their way out."""

import dataclasses
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

import numpy as np
import torch
from numpy.typing import NDArray

from disen_ops.common.errors import Notice
from disen_ops.graph.axes import Axis

_MOST_PADDING, _ID_BLOCK = 2**33, 2**22  # in bytes
_SHOWN_ITEMS = 10
_NUMBER_OR_SIGN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+=@]"
_FORMULA = re.compile(rf"(?!({_NUMBER_OR_SIGN})\Z)[-+=@\t\r]", re.ASCII)
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def csv_field(text: str) -> str:
    """Quoted if need be, and behind an apostrophe if a spreadsheet would run it as a formula."""
    text = "'" + text if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def tell_of_formulas(ids: Iterable[str], exact_format: str) -> None:
    """An apostrophe would break a join on the id, so each CSV says how many it has."""
    if changed := [text for text in dict.fromkeys(ids) if _FORMULA.match(text)]:
        said = (
            f"ids that a spreadsheet would run as formulas have a leading ' in the CSV:"
            f" {len(changed):,}, such as {changed[0]!r}. The {exact_format} format keeps them exact"
        )
        warnings.warn(Notice(said), stacklevel=3)


class Figures(dict[str, Any]):
    """Metrics by name, which say in `scorer`, and when printed, whose they are."""

    scorer = ""

    @classmethod
    def of(cls, scorer: str, metrics: dict[str, Any]) -> Self:
        figures = cls(metrics)
        figures.scorer = scorer
        return figures

    def __repr__(self) -> str:
        return f"{self.scorer}: {super().__repr__()}"


class Recommendation(NamedTuple):
    user: str
    rank: int
    item: str
    score: float
    source: str
    """What scored it: the model's name, "walk", "blend" or "popularity"."""


class Reason(NamedTuple):
    """An item of a user's history, and its share of what speaks for a recommendation."""

    item: str
    share: float


class Reasons(list[Reason]):
    """Why `scorer` lists an item. Popularity reads no history, so it has none."""

    def __init__(self, reasons: Iterable[Reason], scorer: str) -> None:
        super().__init__(reasons)
        self.scorer = scorer

    def __repr__(self) -> str:
        return f"{self.scorer}: {super().__repr__()}"


class Intent(NamedTuple):
    """A group of items that the same users like; or, as a shelf, the best of them for one user."""

    intent: int
    share: float
    """Of all interactions; or, of a shelf, of the user's interest."""
    items: list[str]

    def __repr__(self) -> str:
        items = [*map(repr, self.items[:_SHOWN_ITEMS]), *["..."] * (len(self.items) > _SHOWN_ITEMS)]
        return f"Intent(intent={self.intent}, share={self.share:.3f}, items=[{', '.join(items)}])"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Recommendations:
    """Ranked items for some users. Iterate over it, or pass it to `pandas.DataFrame`."""

    domain: str
    users: list[str]
    sources: list[str]
    item_ids: Sequence[str]
    items: NDArray[np.int64]
    """[users, k] places in `item_ids`, with -1 past the end of a short list."""
    scores: NDArray[np.float32]
    already_had: int = 0
    """How often an item that was asked for was left out, as the user has had or rated it."""
    unknown_items: tuple[str, ...] = ()
    """The ids in a basket or a filter that the run does not know, and skipped."""
    _domains: list[str] | None = None

    @property
    def domains(self) -> list[str]:
        """Whose items each user got. Where they differ, `domain` names both."""
        return self._domains or [self.domain] * len(self.users)

    def skipping(self, unknown: list[str]) -> Self:
        return (
            dataclasses.replace(self, unknown_items=(*dict.fromkeys(unknown),)) if unknown else self
        )

    def joined(self, users: Axis) -> Self:
        """From each rank's lists for all of its own users, the whole job's."""
        if users.team.is_alone:
            return self
        return dataclasses.replace(
            self,
            users=list(users.joined_ids(self.users)),
            sources=list(users.joined_ids(self.sources)),
            items=users.joined(torch.from_numpy(self.items)).numpy(),
            scores=users.joined(torch.from_numpy(self.scores)).numpy(),
            already_had=users.team.sum(self.already_had),
        )

    @classmethod
    def interleaved(cls, lists: Sequence[Self], origins: list[int]) -> Self:
        """Several domains' lists as one, whose user n is the next of `lists[origins[n]]`."""
        shape, ids = (len(origins), max(each.items.shape[1] for each in lists)), list[str]()
        items, scores = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
        starts: dict[str, int] = {}
        for origin, each in enumerate(lists):
            if each.domain not in starts:
                starts[each.domain] = len(ids)
                ids += each.item_ids
            where = np.equal(origins, origin), slice(each.items.shape[1])
            items[where] = np.where(each.items < 0, -1, each.items + starts[each.domain])
            scores[where] = each.scores
        rows = [zip(each.users, each.sources, each.domains, strict=True) for each in lists]
        users, sources, domains = map(list, zip(*(next(rows[n]) for n in origins), strict=True))
        mixed = domains if len(starts) > 1 else None
        had = sum(each.already_had for each in lists)
        return cls(" and ".join(starts), users, sources, ids, items, scores, had, (), mixed)

    def _rows(self) -> Iterator[tuple[str, str, list[int], list[float]]]:
        for user, source, items, scores in zip(
            self.users, self.sources, self.items, self.scores, strict=True
        ):
            yield user, source, items.tolist(), scores.tolist()

    def __iter__(self) -> Iterator[Recommendation]:
        for user, source, items, scores in self._rows():
            for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1):
                if item >= 0:
                    yield Recommendation(user, rank, self.item_ids[item], score, source)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recommendations):
            return NotImplemented
        return (self.domain, self.users, list(self)) == (other.domain, other.users, list(other))

    def __len__(self) -> int:
        return int((self.items >= 0).sum())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __repr__(self) -> str:
        shown = [f"  {row}" for row, _ in zip(self, range(20), strict=False)]
        return "\n".join([f"Recommendations ({len(self)} rows):", *shown])

    def write_csv(self, file: TextIO) -> None:
        """Writes `user,rank,item,score`."""
        ids = {
            item: self.item_ids[item] for item in np.unique(self.items[self.items >= 0]).tolist()
        }
        tell_of_formulas([*self.users, *ids.values()], "jsonl")
        names = {item: csv_field(text) for item, text in ids.items()}
        ranks = [f",{rank + 1}," for rank in range(self.items.shape[1])]
        file.write("user,rank,item,score\n")
        for user, _, items, scores in self._rows():
            name, rows = csv_field(user), zip(ranks, items, scores, strict=True)
            file.write("".join([f"{name}{r}{names[i]},{s:.6g}\n" for r, i, s in rows if i >= 0]))

    def write_jsonl(self, file: TextIO) -> None:
        """Writes an object a line, with the ids as they are, and the domain if it varies."""
        domains = dict(zip(self.users, self._domains or (), strict=False))
        for row in self:
            more = {"domain": domains[row.user]} if domains else {}
            file.write(json.dumps(row._asdict() | more) + "\n")


class Vectors(NamedTuple):
    """One table of embeddings, with its rows' ids."""

    ids: Sequence[str]
    vectors: NDArray[np.float32]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vectors):
            return NotImplemented
        return list(self.ids) == list(other.ids) and np.array_equal(self.vectors, other.vectors)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def write_csv(self, path: Path) -> None:
        width = self.vectors.shape[1]
        tell_of_formulas(self.ids, "npz")
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(",".join(["id", *(f"d{column}" for column in range(width))]) + "\n")
            for name, vector in zip(self.ids, self.vectors, strict=True):
                file.write(csv_field(name) + ",%.9g" * width % tuple(vector.tolist()) + "\n")

    def write_npz(self, path: Path) -> None:
        """numpy pads every id to the longest, so they are compressed a block at a time."""
        kind = np.dtype(("U", max(1, *map(len, self.ids))))
        if kind.itemsize * len(self.ids) > _MOST_PADDING:
            raise ValueError(
                f"an id of {kind.itemsize // 4:,} characters is too long for npz; use csv"
            )
        with path.open("wb") as file:
            np.savez(file, vectors=self.vectors)
        header = {"descr": kind.str, "fortran_order": False, "shape": (len(self.ids),)}
        with (
            zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive,
            archive.open("ids.npy", "w", force_zip64=True) as ids,
        ):
            np.lib.format.write_array_header_1_0(ids, header)
            for first in range(0, len(self.ids), block := _ID_BLOCK // kind.itemsize + 1):
                ids.write(np.array(self.ids[first : first + block], kind).tobytes())
