"""Supplies `torch_sparse` and `torch_scatter` to a script that could not run without them.

A real package that loads is kept. So is the failure of an import that the script is ready for.
"""

import ast
import contextlib
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from disen_ops.compat import torch_scatter, torch_sparse

FOR_WORKERS = str(Path(__file__).with_name("workers"))

_STAND_INS = {
    "torch_sparse": (torch_sparse, ("matmul", "storage", "tensor")),
    "torch_scatter": (torch_scatter, ("composite", "scatter", "utils")),
}
_PYG_PROBE = "torch_geometric.typing"
"""PyG takes a package that it can import there to be whole, so it must not see a stand-in."""


@contextlib.contextmanager
def supplying() -> Iterator[None]:
    supplier = Supplier()
    sys.meta_path.insert(0, supplier)
    try:
        yield
    finally:
        sys.meta_path.remove(supplier)
        _withdraw()


def take_over(name: str) -> None:
    """Starts to supply for good, from inside the import of a module of `FOR_WORKERS`."""
    sys.path.remove(FOR_WORKERS)
    supplier = Supplier()
    sys.meta_path.insert(0, supplier)
    supplier.exec_module(sys.modules[name])


class Supplier(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Acts when the script imports a package, as a real one takes a while to load."""

    _passing: set[str] = set()  # noqa: RUF012 (a fork server's workers have two suppliers)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._passing or name not in (*_STAND_INS, _PYG_PROBE):
            return None
        # A script that only asks whether the package exists gets the true answer.
        is_question = sys._getframe(2).f_code is importlib.util.find_spec.__code__
        return None if is_question else ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is left in `sys.modules`, so this placeholder is dropped."""
        name = module.__name__
        del sys.modules[name]
        hidden = _withdraw() if name == _PYG_PROBE else {}
        try:
            self._import_real(name)
        except (ImportError, OSError, RuntimeError) as error:  # missing, or for another torch
            if name == _PYG_PROBE or _PYG_PROBE in self._passing or _has_fallback(error):
                raise
            stand_in, parts = _STAND_INS[name]
            names = name, *(f"{name}.{part}" for part in parts)
            sys.modules.update(dict.fromkeys(names, stand_in))
        finally:
            sys.modules.update(hidden)

    def _import_real(self, name: str) -> None:
        self._passing.add(name)
        try:
            spec = importlib.util.find_spec(name)
            if spec is None or spec.loader is None or spec.origin is None:  # or a mere folder
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
        finally:
            self._passing.discard(name)


def _withdraw() -> dict[str, ModuleType]:
    """Takes the stand-ins out from under the real packages' names."""
    supplied = [
        name
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] in _STAND_INS and module in (torch_sparse, torch_scatter)
    ]
    return {name: sys.modules.pop(name) for name in supplied}


def _has_fallback(error: Exception) -> bool:
    """Whether the import in progress, or one that led to it, would catch this error and go on."""
    caught_as = {kind.__name__ for kind in type(error).__mro__}
    frame: FrameType | None = sys._getframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen", __name__)):
            if any(_goes_on(handler, caught_as) for handler in _handlers_at(frame)):
                return True
            if frame.f_code.co_name != "<module>":  # a `try` around a whole program is no fallback
                return False
        frame = frame.f_back
    return False


def _handlers_at(frame: FrameType) -> Iterator[ast.ExceptHandler]:
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    with contextlib.suppress(SyntaxError):  # a notebook's cell may hold more than Python
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Try):
                lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
                yield from node.handlers if frame.f_lineno in lines else ()


def _goes_on(handler: ast.ExceptHandler, caught_as: set[str]) -> bool:
    if handler.type is not None:
        names = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
        if not names & caught_as:
            return False
    last = ast.unparse(handler.body[-1])
    return not last.startswith(("raise", "exit(", "quit(", "sys.exit("))
