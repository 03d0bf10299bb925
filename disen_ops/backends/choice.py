"""Picks each call's back end."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from disen_ops import native

OPS = (
    *("propagate", "masked_propagate", "intent_aggregate", "intent_attention", "info_nce"),
    *("affinity_walk", "intra_domain_loss", "inter_domain_loss", "topk", "unit"),
)
_thread = threading.local()


def choices(device: torch.device | str) -> dict[str, str]:
    """The back end that each op has on a device, in this thread."""
    return {op: _chosen(op, torch.device(device)) for op in OPS}


@contextlib.contextmanager
def using(chosen: Mapping[str, str], device: torch.device | str = "cpu") -> Iterator[None]:
    """Gives ops these back ends, in this thread. Raises ValueError if `device` lacks one."""
    for op, backend in chosen.items():
        is_served = backend == "native" and torch.device(device).type in native.device_types
        if op not in OPS or not (is_served or backend == "reference"):
            raise ValueError(f"{op}: there is no {backend!r} back end on {device}")
    before = getattr(_thread, "chosen", {})
    _thread.chosen = before | dict(chosen)
    try:
        yield
    finally:
        _thread.chosen = before


def _chosen(op: str, device: torch.device) -> str:
    default = "native" if device.type in native.device_types else "reference"
    return str(getattr(_thread, "chosen", {}).get(op, default))


def serves(op: str, like: Tensor, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and _chosen(op, like.device) == "native"
