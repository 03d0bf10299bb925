"""Each layer of the package imports only those below it, inside functions too."""

import ast
import graphlib
from pathlib import Path

import disen_ops

PACKAGE = Path(disen_ops.__file__).parent
KERNEL_LIBRARY = [
    {"common"},
    {"native", "randomness"},
    {"graph", "reference"},
    {"backends"},
    {"ops", "functional", "nn"},
]
RECOMMENDER = [{name} for name in ("data", "models", "scoring", "evaluation", "training", "runs")]
RECOMMENDER += [{"serving"}, {"api", "report"}, {"cli", "compat"}, {"__main__"}]
HEIGHT = {name: n for n, layer in enumerate(KERNEL_LIBRARY + RECOMMENDER) for name in layer}


def sources():
    for file in [*PACKAGE.rglob("*.py"), *(PACKAGE / "models").glob("*.py")]:  # it may be a link
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        yield ".".join(["disen_ops", *parts]).removesuffix(".__init__"), file


SOURCES = dict(sources())


def imports(file):
    found = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= {name if name in SOURCES else node.module for name in names}
    return found & SOURCES.keys()


IMPORTS = {name: imports(file) for name, file in SOURCES.items() if name != "disen_ops"}


def height(module):
    """The package's own module gives the ops."""
    return HEIGHT[module.split(".")[1]] if "." in module else len(KERNEL_LIBRARY) - 0.5


def test_no_layer_imports_a_higher_one():
    upward = [(a, b) for a, needs in IMPORTS.items() for b in needs if height(b) > height(a)]
    assert upward == []


def test_there_is_no_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)


def test_the_readers_know_nothing_of_splits():
    readers = [name for name in IMPORTS if name.startswith("disen_ops.data.read.")]
    needs = {need for name in readers for need in IMPORTS[name]}
    assert readers
    assert not needs & {"disen_ops.data.split", "disen_ops.data.loading"}


def test_no_test_file_imports_another():
    for file in Path(__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not [name for name in modules if name.split(".")[-1].startswith("test_")], file
