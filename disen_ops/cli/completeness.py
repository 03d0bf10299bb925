"""Finds what an installation lacks, from its source: importing would need every optional extra."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
UNIMPORTED = ("__main__.py", "py.typed", "data/published.json", "report/style.css")
"""The files that no import leads to."""


def missing_parts() -> list[str]:
    """The package's absent files, and the absent modules that it imports from itself."""
    missing = {name for name in UNIMPORTED if not (ROOT / name).is_file()}
    for module, name in {pair for file in ROOT.rglob("*.py") for pair in _imports(file)}:
        if module.partition(".")[0] != "disen_ops" or "_C" in (name, module.rpartition(".")[2]):
            continue
        if (file := _source(module)) is None:
            missing.add(module)
        elif file.stem == "__init__" and name and name not in _defined(module, file):
            missing |= set() if _source(f"{module}.{name}") else {f"{module}.{name}"}
    return sorted(missing)


def _source(module: str) -> Path | None:
    path = ROOT.joinpath(*module.split(".")[1:])
    return next((f for f in (path / "__init__.py", path.with_suffix(".py")) if f.is_file()), None)


def _nodes(file: Path) -> Iterator[ast.AST]:
    return ast.walk(ast.parse(file.read_bytes()))


def _imports(file: Path) -> Iterator[tuple[str, str]]:
    for node in _nodes(file):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


@functools.cache
def _defined(package: str, file: Path) -> set[str]:
    """A package's names, other than its modules."""
    names = set()
    for node in _nodes(file):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.module != package:
            names |= {alias.asname or alias.name for alias in node.names}
    return names
