"""Recommendations and embeddings, on their way out."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from disen_ops.files import replacing

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?$)[-+=@\t\r]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def csv_field(text: str) -> str:
    """Quoted if need be, and behind an apostrophe if a spreadsheet would run it as a formula."""
    text = "'" + text if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


class Recommendation(NamedTuple):
    user: str
    rank: int
    item: str
    score: float
    source: str
    """What scored it: the model's name, "walk", "blend" or "popularity"."""


@dataclasses.dataclass(frozen=True, repr=False)
class Recommendations:
    """Ranked items for some users. Iterate over it, or pass it to `pandas.DataFrame`."""

    domain: str
    users: list[str]
    sources: list[str]
    item_ids: Sequence[str]
    items: NDArray[np.int64]
    """[users, k] places in `item_ids`, with -1 past the end of a short list."""
    scores: NDArray[np.float32]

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

    def __len__(self) -> int:
        return int((self.items >= 0).sum())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __repr__(self) -> str:
        shown = [f"  {row}" for row, _ in zip(self, range(20), strict=False)]
        return "\n".join([f"Recommendations ({len(self)} rows):", *shown])

    def write_csv(self, file: TextIO) -> None:
        """Writes `user,rank,item,score`."""
        names = {item: csv_field(self.item_ids[item]) for item in np.unique(self.items).tolist()}
        ranks = [f",{rank + 1}," for rank in range(self.items.shape[1])]
        file.write("user,rank,item,score\n")
        for user, _, items, scores in self._rows():
            name, rows = csv_field(user), zip(ranks, items, scores, strict=True)
            file.write("".join([f"{name}{r}{names[i]},{s:.6g}\n" for r, i, s in rows if i >= 0]))


class Embeddings(NamedTuple):
    ids: Sequence[str]
    vectors: NDArray[np.float32]

    def write(self, path: Path) -> None:
        """As .npz with the arrays `ids` and `vectors`, or as CSV with the id first."""
        with replacing(path) as temporary, temporary.open("wb") as file:
            if path.suffix == ".npz":
                np.savez(file, ids=np.array(self.ids), vectors=self.vectors)
                return
            width = self.vectors.shape[1]
            file.write(
                ",".join(["id", *(f"d{column}" for column in range(width))]).encode() + b"\n"
            )
            for name, vector in zip(self.ids, self.vectors, strict=True):
                file.write(
                    (csv_field(name) + ",%.9g" * width % tuple(vector.tolist()) + "\n").encode()
                )


def comparison(
    model: str, metrics: dict[str, Any]
) -> list[tuple[str, dict[str, dict[str, float]]]]:
    """For each domain of metrics.json: the part shown (test, if any), and figures by method."""
    part = next((part for part in ("test", "valid") if part in metrics), "")
    methods = {
        **metrics["baselines"],
        model: metrics,
        **({"blend": metrics["blend"]} if "blend" in metrics else {}),
    }
    domains = [chosen["domain"] for chosen in metrics["selection"]]
    return [
        (
            part,
            {
                name: m[part][domain] if domains[1:] else m[part]
                for name, m in methods.items()
                if part
            },
        )
        for domain in domains
    ]
