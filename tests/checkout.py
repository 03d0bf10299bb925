"""Copies of the sources, for tests that build or break them."""

import os
import shutil

from disen_ops.common import stamps
from tests.processes import ROOT, python


def copy_sources(folder):
    unwanted = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__", stamps.NOTES)
    for name in ("buildsys", "csrc", "disen_ops", "models"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=unwanted)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def imported(folder, code):
    """Runs code on the package in a folder, with no editable install to fall back on."""
    hide = "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    code = f"import sys; {hide}; import disen_ops; {code}"
    return python("-c", code, cwd=folder, env=os.environ | {"PYTHONPATH": ""})
