"""Picks each call's back end."""

import contextlib
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from disen_ops import native
from disen_ops.backends import kernels, proof, scope
from disen_ops.common import transforms

BACKENDS = ("native", "torch", "reference")

override = os.environ.get("DISEN_OPS_BACKEND") or None


def choices(device: torch.device | str) -> dict[str, str]:
    """The back end that each op has on a device, in this thread."""
    return {op: _chosen(op, torch.device(device)) for op in kernels.ops}


def using(
    chosen: Mapping[str, str] | str, device: torch.device | str | None = None
) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's ops have these back ends.

    Args:
        chosen: back ends by op, as `choices` gives them; or one back end for every op.
        device: where the ops will run, so that a missing kernel is an error now.

    Raises:
        ValueError: a back end is unknown, missing, or has failed its check on the device.
    """
    chosen = dict.fromkeys(kernels.ops, chosen) if isinstance(chosen, str) else chosen
    for op, backend in chosen.items():
        if op not in kernels.ops:
            raise ValueError(f"there is no op {op!r}; the ops are {', '.join(kernels.ops)}")
        if backend not in BACKENDS:
            raise ValueError(f"{op}: the back ends are {', '.join(BACKENDS)}, not {backend!r}")
        if backend == "native" and (device is not None or not kernels.device_types[op]):
            _require_kernel(op, torch.device(device or "cpu"))
    return scope.forcing(chosen)


def choose(op: str, dtype: torch.dtype, first: Tensor, *others: Tensor | None) -> str:
    """The back end for a call on these tensors, whose common type is `dtype`."""
    if dtype == torch.float64 or transforms.are_transformed(first, *others):
        return "reference"
    return _chosen(op, first.device)


def _chosen(op: str, device: torch.device) -> str:
    if (forced := scope.thread.forced.get(op)) is not None:
        if forced == "native":
            _require_kernel(op, device)
        return forced
    if override is not None and override != "native":
        if override not in BACKENDS:  # not at import, where the command line could not report it
            raise ValueError(f"DISEN_OPS_BACKEND must be one of {BACKENDS}, not {override!r}")
        return override
    if device.type not in kernels.device_types[op]:
        if override and device.type not in native.device_types:
            raise ValueError(f"DISEN_OPS_BACKEND is native, but there are no kernels for {device}")
        return "torch"
    is_trusted = override or not proof.is_needed(device) or proof.finding(op, device) == "ok"
    return "native" if is_trusted else "torch"


def _require_kernel(op: str, device: torch.device) -> None:
    if device.type not in kernels.device_types[op]:
        raise ValueError(f"{op}: the native back end has no kernel for {device}")
    is_checked = override != "native" and proof.is_needed(device)
    if is_checked and (finding := proof.finding(op, device)) in proof.FAULTS:
        raise ValueError(f"{op}: the native kernel failed its check on {device} ({finding})")
