"""A run's folder: safetensors and JSON, written atomically. docs/runs.md has the format."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from disen_ops.data.split import PARTS, CrossSplit, Split
from disen_ops.files import replacing, write_text
from disen_ops.graph import Graph
from disen_ops.training.trainer import Record

FORMAT_VERSION = 1
# In the order of removal: without its metrics a run is unfinished, and without run.json it is none.
_FILES = (
    "metrics.json",
    "model.safetensors",
    "checkpoint.safetensors",
    "log.jsonl",
    "data.safetensors",
    "data.json",
    "run.json",
)


class RunError(ValueError):
    """A run folder that cannot be used as asked."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def require_free(self) -> None:
        if taken := [name for name in _FILES if self.has(name)]:
            raise RunError(
                f"{self.path} already has {taken[-1]}; continue it with --resume, replace it with"
                " --overwrite, or choose another folder"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other writers out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"another process is writing to {self.path}") from None
            for name in _FILES:
                for leftover in self.path.glob(f".{name}.*.partial"):
                    leftover.unlink()
            yield
        finally:
            os.close(handle)

    def claim(self, *, overwrite: bool) -> None:
        """Readies the locked folder for a new run."""
        if overwrite:
            self.remove()
        else:
            self.require_free()

    def remove(self, *names: str) -> None:
        """Removes some of the run's files, or all of them. Other files in the folder stay."""
        for name in names or _FILES:
            (self.path / name).unlink(missing_ok=True)

    def write_json(self, name: str, content: Any, indent: int | None = 2) -> None:
        write_text(self.path / name, json.dumps(content, indent=indent) + "\n")

    def read_json(self, name: str) -> Any:
        with self._reading(name) as path:
            return json.loads(path.read_text("utf-8"))

    def write_tensors(
        self, name: str, tensors: dict[str, Tensor], history: list[Record] | None = None
    ) -> None:
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        with replacing(self.path / name) as temporary:
            safetensors.torch.save_file(plain, temporary, {"history": json.dumps(history or [])})

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], list[Record]]:
        """A file's tensors, and the epochs that led to them."""
        with self._reading(name) as path, safetensors.safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys}, json.loads(
                file.metadata()["history"]
            )

    def write_log(self, history: list[Record]) -> None:
        write_text(
            self.path / "log.jsonl", "".join(json.dumps(record) + "\n" for record in history)
        )

    def write_description(self, description: dict[str, Any]) -> None:
        self.write_json("run.json", {"format_version": FORMAT_VERSION, **description})

    def read_description(self) -> dict[str, Any]:
        if not self.has("run.json"):
            raise RunError(f"{self.path} is not a run: it has no run.json")
        stored = self.read_json("run.json")
        version = stored.pop("format_version", None) if isinstance(stored, dict) else None
        if version != FORMAT_VERSION:
            raise RunError(
                f"{self.path} has format version {version}, but this release reads {FORMAT_VERSION}"
            )
        return dict(stored)

    def write_data(self, data: Split | CrossSplit) -> None:
        domains = data.domains if isinstance(data, CrossSplit) else (data,)
        tensors = {"shared": data.shared} if isinstance(data, CrossSplit) else {}
        for side, domain in enumerate(domains):
            for part in PARTS:
                tensors[f"{side}/{part}/degrees"] = domain.part(part).degrees()
                tensors[f"{side}/{part}/items"] = domain.part(part).cols.clone()
        fields = "name", "protocol", "mask_valid", "user_ids", "item_ids"
        self.write_json("data.json", [{f: getattr(d, f) for f in fields} for d in domains], None)
        self.write_tensors("data.safetensors", tensors)

    def read_data(self) -> Split | CrossSplit:
        tensors, domains = self.read_tensors("data.safetensors")[0], []
        for side, fields in enumerate(self.read_json("data.json")):
            shape = len(fields["user_ids"]), len(fields["item_ids"])
            for part in PARTS:
                users = torch.repeat_interleave(tensors[f"{side}/{part}/degrees"])
                fields[part] = Graph.from_edges(users, tensors[f"{side}/{part}/items"], shape)
            domains.append(Split(**fields))
        return (
            CrossSplit((domains[0], domains[1]), tensors["shared"]) if domains[1:] else domains[0]
        )

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (FileNotFoundError, ValueError, safetensors.SafetensorError) as error:
            raise RunError(f"{self.path / name} is missing or damaged: {error}") from None
