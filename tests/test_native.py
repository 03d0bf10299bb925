"""Loading the package and its native libraries."""

import json
import os
import shutil
import types

import pytest
import torch

from disen_ops import native
from disen_ops.common import stamps
from tests.checkout import copy_sources, imported
from tests.processes import ROOT, python


@pytest.mark.long
def test_a_library_older_than_csrc_is_not_loaded(tmp_path):
    shutil.copy(native.library.path, copy_sources(tmp_path) / "disen_ops")
    with (tmp_path / "csrc/backend.h").open("a") as file:
        file.write("// edited\n")
    result = imported(tmp_path, "print(disen_ops.native.library is not None)")
    assert result.stdout == "False\n"
    assert "stale: csrc has changed" in result.stderr


def test_a_cuda_library_of_other_sources_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_CSRC", ROOT / "csrc")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(native, "_loaded", {"cpu": stamps.read(native.library.path)})
    library = types.SimpleNamespace(path=tmp_path / "_C.so", load_cuda=str)

    def load(**changes):
        stamp = {kind: stamps.source_hash(ROOT / "csrc", kind) for kind in ("cpu", "cuda")}
        text = f"x disen_ops stamp {json.dumps(stamp | changes)}\0"
        (tmp_path / stamps.CUDA_LIBRARY).write_text(text)
        native._load_cuda(library)
        return "cuda" in native._loaded

    for kind, cause in {"cpu": "built from other sources", "cuda": "csrc has changed"}.items():
        with pytest.warns(RuntimeWarning, match=cause):
            assert not load(**{kind: "other"})
    assert load()


def test_an_error_in_the_library_reaches_python():
    """With MinGW or libc++, it passes from one C++ library to another."""
    with pytest.raises(ValueError, match="unit: v must be Float, not Double"):
        torch.ops.disen.unit(torch.ones(2, 3, dtype=torch.float64))


@pytest.mark.long
def test_a_bad_instruction_set_is_one_line():
    result = python("-m", "disen_ops", "doctor", env=os.environ | {"DISEN_OPS_ISA": "avx9"})
    assert result.returncode == 1
    assert result.stderr.startswith("error: DISEN_OPS_ISA: the instruction set must be one of")
    assert result.stderr.count("\n") == 1


@pytest.mark.long
def test_modules_load_on_first_use():
    code = (
        "import sys, disen_ops\n"
        "for name in 'functional', 'nn', 'compat', 'models':\n"
        "    assert f'disen_ops.{name}' not in sys.modules or name == 'functional'\n"
        "    assert getattr(disen_ops, name) is sys.modules[f'disen_ops.{name}']\n"
        "assert 'torch_geometric' not in sys.modules"
    )
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
@pytest.mark.parametrize("names", ["models.dccf, disen_ops", "disen_ops.models, models.dccf"])
def test_the_models_of_a_checkout_are_the_package_s(names):
    code = f"import {names}; print(models.dccf.DCCF is disen_ops.models.dccf.DCCF)"
    assert python("-c", code, cwd=ROOT).stdout == "True\n"
