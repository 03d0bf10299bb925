"""While a rank trains on its share, the whole data waits on disk."""

import contextlib
import mmap
import tempfile
import weakref

import torch
from torch import Tensor

from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS

_SMALLEST_BYTES = 2**20
_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
"""By their addresses. Each lives as long as its tensor."""


def shelve(data: Data) -> None:
    """Takes the data's large tensors out of memory. They come back as they are read."""
    for domain in domains_of(data):
        for holder in filter(None, (*map(domain.part, PARTS), domain.timeline)):
            for value in vars(holder).values():
                if isinstance(value, Tensor) and value.is_cpu and value.nbytes >= _SMALLEST_BYTES:
                    _shelve(value)


def _shelve(tensor: Tensor) -> None:
    if tensor.data_ptr() not in _mappings:
        with tempfile.TemporaryFile() as file:
            file.write(tensor.contiguous().numpy().data)
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0)
        tensor.data = torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)
        _mappings[tensor.data_ptr()] = mapping
    with contextlib.suppress(AttributeError):  # Windows decides by itself
        _mappings[tensor.data_ptr()].madvise(mmap.MADV_DONTNEED)
