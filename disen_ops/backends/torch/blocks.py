"""Cuts work into blocks: small enough for a CPU's cache, or large enough to fill a GPU."""

from torch import Tensor

_GPU_VALUES = 2**25


def on_cpu(tensor: Tensor) -> bool:
    """Whether values may be read, and caches matter. The tests turn it off to take a GPU's way."""
    return tensor.is_cpu


def of_rows(like: Tensor, rows: int, width: int, cpu_rows: int) -> list[slice]:
    """Slices of `rows` rows, each of which makes `width` temporary values. The first is longest."""
    size = max(1, _GPU_VALUES // max(width, 1))
    size = min(size, max(cpu_rows, 1)) if on_cpu(like) else size
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def of_table(table: Tensor, width: int) -> list[slice]:
    """The same for work on each row of a table by itself."""
    return of_rows(table, len(table), width, max(2048, 2**18 // width))


def length(block: slice) -> int:
    return int(block.stop - block.start)
