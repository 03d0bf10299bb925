"""A run's files: safetensors and JSON. docs/runs.md has the format."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from disen_ops.common import files
from disen_ops.common.errors import Option, RunError
from disen_ops.common.team import Team
from disen_ops.data.problem import Data, domains_of
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.spread import Sliced, whole_of
from disen_ops.models.embeddings import Embeddings
from disen_ops.runs import migrations, tensor_files
from disen_ops.runs.store import MANIFEST, Snapshot, Store, reading
from disen_ops.runs.stored_data import StoredData, packed, unpacked
from disen_ops.scoring.scorers import Neighbours
from disen_ops.training.run import Record

CHECKPOINT, _NEIGHBOURS = "checkpoint.safetensors", "neighbours.safetensors"
Cuts = Mapping[str, Callable[[Sliced], Tensor]]
"""For some tensors of a file, what takes the wanted rows."""


class RunFolder(Store):
    @property
    def successor(self) -> "RunFolder":
        """Where a run trains that is to replace or extend this one. This one's lock covers it."""
        return RunFolder(self.path / ".next-run")

    def require_free(self, *, overwrite: bool) -> None:
        if not overwrite and self.manifest():
            raise RunError(
                f"{self.path} already has a run; continue it with ",
                Option("resume", True),
                ", replace it with ",
                Option("overwrite", True),
                ", or choose another folder",
            )
        self.require_ours(migrations.FILES)

    def _begin_writing(self) -> None:
        super()._begin_writing()
        self.successor.settle()
        self._remove_empty_successor()

    def _end_writing(self) -> None:
        super()._end_writing()
        Store._end_writing(self.successor)
        self._remove_empty_successor()

    def _remove_empty_successor(self) -> None:
        if not self.successor.manifest():
            shutil.rmtree(self.successor.path, ignore_errors=True)

    def adopt_successor(self) -> None:
        """Its files are not moved, so that it stays whole until this run has them all."""
        self.stage_copy(self.successor.snapshot())
        self.commit()
        (self.successor.path / MANIFEST).unlink()

    def stage_json(self, name: str, content: Any, indent: int | None = 2) -> None:
        self.stage(name, files.text(json.dumps(content, indent=indent) + "\n"))

    def stage_tensors(
        self, name: str, tensors: Mapping[str, Sliced], history: list[Record] | None = None
    ) -> None:
        metadata = {"history": json.dumps(history or [])}
        try:
            self.stage(name, lambda path: tensor_files.write(path, tensors, metadata))
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = str(self.path / name)
            raise

    def stage_history(self, name: str, state: Mapping[str, Sliced], history: list[Record]) -> None:
        """A model's state with the epochs that led to it, and those again as the log."""
        self.stage_tensors(name, state, history)
        self.stage("log.jsonl", files.text("".join(json.dumps(each) + "\n" for each in history)))

    def stage_setting(self, description: dict[str, Any], data: "Data | StoredData") -> None:
        """What is known before training."""
        self.stage_json("run.json", {"format_version": migrations.FORMAT_VERSION, **description})
        self.stage_data("data", data)

    def stage_data(self, stem: str, data: "Data | StoredData") -> None:
        stored = data if isinstance(data, StoredData) else StoredData.of(data)
        self.stage(f"{stem}.json", files.text(stored.text))
        self.stage_tensors(f"{stem}.safetensors", stored.tensors)

    def stage_tables(self, stem: str, sides: Sequence[Mapping[str, Sliced]]) -> None:
        tensors = {f"{n}/{name}": t for n, side in enumerate(sides) for name, t in side.items()}
        self.stage_tensors(f"{stem}.safetensors", tensors)

    def stage_neighbours(self, neighbours: Sequence[Neighbours]) -> None:
        tensors = {}
        for side, (walk, blend) in enumerate(neighbours):
            tensors[f"{side}/offsets"] = blend.offsets
            tensors[f"{side}/cols"] = packed(blend.cols, blend.columns)
            halved = blend.values.bfloat16()  # which earlier formats' weights do not fit
            is_exact = halved.float().equal(blend.values)
            tensors[f"{side}/blend_weight"] = halved if is_exact else blend.values
            if walk:
                tensors[f"{side}/weight"] = walk.values
        if tensors:
            self.stage_tensors(_NEIGHBOURS, tensors)


class Bystander(RunFolder):
    """The folder as a rank sees it that writes nothing, but has a part of each tensor to give."""

    def stage(self, name: str, write: files.Writer) -> None:
        write(Path(os.devnull))


def _by_side(run: Snapshot, name: str, cuts: Cuts | None = None) -> list[dict[str, Tensor]]:
    tensors = read_tensors(run, name, cuts)[0] if name in run.manifest else {}
    return [
        {key[2:]: tensor for key, tensor in tensors.items() if key[0] == side}
        for side in sorted({key[0] for key in tensors})
    ]


def read_tables(
    run: Snapshot, stem: str, device: torch.device, data: Data
) -> list[Embeddings] | None:
    """The rows of the data's users."""
    axes = [domain.axis for domain in domains_of(data)]
    cuts = {f"{side}/users": axis.cut for side, axis in enumerate(axes)}
    cuts |= {f"{side}/decoded": axis.cut for side, axis in enumerate(axes[::-1])}
    sides = _by_side(run, f"{stem}.safetensors", cuts)
    return [
        Embeddings(**{name: t.to(device) for name, t in each.items()}) for each in sides
    ] or None


def read_neighbours(run: Snapshot, data: Data) -> list[Neighbours]:
    found, sizes = [], [len(domain.item_ids) for domain in domains_of(data)]
    for side, tensors in enumerate(_by_side(run, _NEIGHBOURS)):
        pattern = tensors["offsets"], unpacked(tensors["cols"])
        blend = Sparse(*pattern, tensors["blend_weight"].float(), sizes[side])
        walk = Sparse(*pattern, tensors["weight"], sizes[side]) if "weight" in tensors else None
        found.append((walk, blend))
        if not all(each.is_sound() for each in (walk, blend) if each) or blend.rows != sizes[~side]:
            raise RunError(f"{run.path / _NEIGHBOURS} does not fit the run's items")
    return found


def read_json(run: Snapshot, name: str) -> Any:
    with run.checked(name) as path:
        return json.loads(path.read_bytes())


@contextlib.contextmanager
def opened(run: Snapshot, name: str) -> Iterator[tuple[dict[str, Sliced], list[Record]]]:
    """A file's tensors, to be read within the block, and the epochs that led to them."""
    with run.checked(name) as path:
        try:
            stored, metadata = tensor_files.listed(path)
            tensors: dict[str, Sliced] = {migrations.upgraded_key(k): t for k, t in stored.items()}
            yield tensors, json.loads(metadata["history"])
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None


def read_tensors(
    run: Snapshot, name: str, cuts: Cuts | None = None
) -> tuple[dict[str, Tensor], list[Record]]:
    with opened(run, name) as (tensors, history):
        return {key: (cuts or {}).get(key, whole_of)(t) for key, t in tensors.items()}, history


def read_history(run: Snapshot, name: str) -> list[Record]:
    with opened(run, name) as (_, history):
        return history


def read_description(run: Snapshot) -> dict[str, Any]:
    if not run.manifest and not (run.path / "run.json").is_file():
        raise RunError(f"{run.path} is not a run: it has no run.json")
    stored = read_json(run, "run.json") if run.manifest else None
    with reading(run.path / "run.json"):  # with no manifest, it is read only to say what is wrong
        stored = dict(stored or json.loads((run.path / "run.json").read_bytes()))
    version = stored.pop("format_version", None)
    if version not in range(1, migrations.FORMAT_VERSION + 1):
        raise RunError(
            f"{run.path} has format version {version}, but this release reads 1 to"
            f" {migrations.FORMAT_VERSION}"
        )
    if not run.manifest:
        raise RunError(f"{run.path / MANIFEST} is missing or damaged: it is not there")
    with reading(run.path / "run.json"):
        return migrations.upgraded(stored, version)


def read_data(run: Snapshot, stem: str) -> StoredData:
    tensors = read_tensors(run, f"{stem}.safetensors")[0]
    with run.checked(f"{stem}.json") as path:
        return StoredData(path.read_text("utf-8"), tensors, run.path / f"{stem}.json")


def read_share(run: Snapshot, stem: str, team: Team) -> Data:
    """A member's share of the stored data."""
    with run.checked(f"{stem}.json") as path, opened(run, f"{stem}.safetensors") as (tensors, _):
        return StoredData(path.read_text("utf-8"), tensors, run.path / f"{stem}.json").built(team)
