"""Files in the safetensors format, written and read a stretch of rows at a time.

The library writes only tensors that are whole in memory, which a job's are on no one rank.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from disen_ops.graph.spread import Sliced, as_bytes, blocks_of


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"sample": torch.zeros(1, dtype=dtype, device="cpu")})
    header = sample[8 : 8 + int.from_bytes(sample[:8], "little")]
    return str(json.loads(header)["sample"]["dtype"])


def write(path: Path, tensors: Mapping[str, Sliced], metadata: dict[str, str]) -> None:
    """The widest types come first, so that every tensor is aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name in names:
        dtype, shape = tensors[name].dtype, list(tensors[name].shape)
        end = start + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _type_name(dtype), "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(as_bytes(block).data for block in blocks_of(tensors[name]))


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in a file, which is open only while some rows are copied out of it."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        with safetensors.safe_open(self.path, "pt") as file:
            mapped: Tensor = file.get_tensor(self.name)
            return (mapped[rows] if self.shape else mapped).clone()


def listed(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors, none of which is read yet, and its metadata."""
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        mapped = {name: file.get_tensor(name) for name in names}
        stored = {name: Stored(path, name, tuple(t.shape), t.dtype) for name, t in mapped.items()}
        return stored, file.metadata()
