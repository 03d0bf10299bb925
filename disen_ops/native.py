"""Loads the native library, and says which inputs it serves."""

import hashlib
import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType

import torch


def _load() -> ModuleType | None:
    try:
        module = importlib.import_module("disen_ops._C")
    except ImportError as error:
        warnings.warn(
            f"disen_ops cannot load its native library ({error}) and will use the slow reference"
            " ops. To rebuild it, run `pip install -e .` in the disen_ops checkout.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    if isa := os.environ.get("DISEN_OPS_ISA"):
        try:
            module.use_isa(isa)
        except ValueError as error:
            raise ValueError(f"DISEN_OPS_ISA: {error}") from None
    return module


def _load_cuda(module: ModuleType) -> bool:
    try:
        module.load_cuda(str(Path(str(module.__file__)).with_name("libdisen_cuda.so")))
    except RuntimeError as error:
        if torch.cuda.device_count():  # which, unlike is_available, is safe before a fork
            warnings.warn(
                f"disen_ops cannot load its CUDA kernels ({error}) and will use the slow reference"
                " ops on a GPU. To build them, run `FORCE_CUDA=1 pip install -e .`",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True


library = _load()
device_types = frozenset(
    ()
    if library is None
    else ("cpu", "cuda")
    if torch.version.cuda and _load_cuda(library)
    else ("cpu",)
)
library_hash = (
    "" if library is None else hashlib.sha256(Path(str(library.__file__)).read_bytes()).hexdigest()
)
"""Names this build of the kernels. It is empty when there is none."""
bf16_dots = library is not None and (
    library.has_fast_bf16() or os.environ.get("DISEN_OPS_BF16") == "1"
)


def uses_bf16(tensor: torch.Tensor) -> bool:
    """Whether a kernel is to multiply in bfloat16: under autocast, where that is quicker."""
    return (
        bf16_dots
        and tensor.is_cpu
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )


def serves(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel computes a result of `dtype` on this tensor's device."""
    return dtype != torch.float64 and tensor.device.type in device_types
