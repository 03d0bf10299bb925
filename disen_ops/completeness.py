"""Finds what an installation lacks."""

import ast
import importlib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent
UNIMPORTED = ("__main__.py", "py.typed", "data/published.json", "report/style.css")
"""The files that no import leads to."""


def missing_parts() -> list[str]:
    """The package's files that are absent, and those of its own imports that fail."""
    missing = {name for name in UNIMPORTED if not (ROOT / name).is_file()}
    for module, name in set(_own_imports()):
        try:
            if not hasattr(importlib.import_module(module), name):
                importlib.import_module(f"{module}.{name}")
        except ImportError as error:
            if _is_ours(error.name):  # and not an optional dependency
                missing.add(str(error.name))
    return sorted(missing)


def _own_imports() -> Iterator[tuple[str, str]]:
    """Read from the source, so as to include those inside functions."""
    for file in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and _is_ours(node.module):
                yield from ((str(node.module), alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((a.name, "__name__") for a in node.names if _is_ours(a.name))


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "disen_ops" and module != "disen_ops._C"
