"""Supplies `torch_sparse` and `torch_scatter`.

A real package that loads is kept, with its products on our kernels, so that all its other calls
still work. Otherwise the stand-in takes its name.
"""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import Tensor

from disen_ops.compat import torch_scatter, torch_sparse
from disen_ops.compat.patches import Patches
from disen_ops.compat.structure import structure_of
from disen_ops.compat.torch_calls import suits_kernel

_STAND_INS = {
    "torch_sparse": (torch_sparse, ("matmul", "tensor")),
    "torch_scatter": (torch_scatter, ("composite", "scatter", "utils")),
}
_PYG_PROBE = "torch_geometric.typing"
"""PyG takes a package that it can import there to be whole, so it must not see a stand-in."""


def _spmm(index: Tensor, value: Tensor, m: int, n: int, matrix: Tensor) -> Tensor | None:
    if not suits_kernel(value, matrix) or matrix.dim() < 2 or value.shape != index.shape[1:]:
        return None
    return structure_of(index[0], index[1], (int(m), int(n))).multiply(value, matrix)


def _matmul(src: Any, other: Any, reduce: str = "sum") -> Tensor | None:
    offsets, cols, value = src.csr()
    values = () if value is None else (value,)
    if reduce not in ("sum", "add") or not suits_kernel(other, *values) or other.dim() < 2:
        return None
    return structure_of(offsets, cols, src.sparse_sizes(), compressed=True).multiply(value, other)


class Supplier(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Acts when the script imports a package, as a real one takes a while to load."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._passing: set[str] = set()
        self._supplied: set[str] = set()
        for name in _STAND_INS:
            if sys.modules.get(name) is not None:
                self._divert_real(name)
        sys.meta_path.insert(0, self)
        patches.callback(sys.meta_path.remove, self)
        patches.callback(self._withdraw)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._passing or name not in (*_STAND_INS, _PYG_PROBE):
            return None
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is left in `sys.modules`, so this placeholder is dropped."""
        name = module.__name__
        del sys.modules[name]
        if name == _PYG_PROBE:
            with self._hiding_stand_ins():
                self._import_real(name)
            return
        try:
            self._import_real(name)
        except (ImportError, OSError, RuntimeError):  # missing, or built for another torch
            if _PYG_PROBE in self._passing:
                raise
            stand_in, parts = _STAND_INS[name]
            names = name, *(f"{name}.{part}" for part in parts)
            sys.modules.update(dict.fromkeys(names, stand_in))
            self._supplied.update(names)
        else:
            self._divert_real(name)

    def _import_real(self, name: str) -> None:
        self._passing.add(name)
        try:
            spec = importlib.util.find_spec(name)
            if (
                spec is None or spec.loader is None or spec.origin is None
            ):  # or just a folder of that name
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
        finally:
            self._passing.discard(name)

    def _withdraw(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._supplied if name in sys.modules}

    @contextlib.contextmanager
    def _hiding_stand_ins(self) -> Iterator[None]:
        hidden = self._withdraw()
        try:
            yield
        finally:
            sys.modules.update(hidden)

    def _divert_real(self, name: str) -> None:
        real, divert = sys.modules[name], self._patches.divert
        if real is _STAND_INS[name][0]:
            return
        if name == "torch_sparse":
            divert(real, "spmm", _spmm, "torch_sparse.spmm")
            for method in ("matmul", "__matmul__"):
                divert(real.SparseTensor, method, _matmul, "SparseTensor.matmul")
            return
        for owner in (real, sys.modules[f"{name}.scatter"]):  # whose other sums and means call it
            divert(owner, "scatter_sum", torch_scatter.sum_of_rows, "torch_scatter.scatter_sum")
