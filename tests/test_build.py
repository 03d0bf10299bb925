"""The build and the loader. Compilers are played by scripts, so nothing here takes long."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from buildsys import libraries, toolchain
from disen_ops import native
from disen_ops.common import stamps

ROOT = Path(__file__).parents[1]
MODULE = Path(native.library.__file__)
SUPPORTED = [75, 80, 86, 89, 90, 100, 103, 120]
COMPILER = """#!/bin/sh
case "$1" in --version) echo one; exit;; --list-gpu-code) echo sm_75 sm_80 sm_86 sm_90; exit;; esac
echo "$@" >>"$0.log"
if [ -e "$0.fails" ]; then echo "x.cu(1): error: no luck"; exit 1; fi
for last; do case "$last" in *stamp.cpp | *stamp.cpp.o) : "${stamp:=$last}";; esac; done
cat "${stamp:-/dev/null}" >"$last"
echo "$last:" >"$last.d"
"""


def python(*arguments, cwd=None, **variables):
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" or not cwd} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A copy of the sources, as the working folder."""
    unwanted = shutil.ignore_patterns("*.so", "__pycache__", stamps.NOTES)
    for name in ("buildsys", "csrc", "disen_ops", "models"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=unwanted)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def install(tree, monkeypatch):
    """Builds on a machine with an sm_86 GPU, and returns the notes and the libraries' names."""
    (tree / "bin").mkdir()
    for name in ("c++", "nvcc"):
        (tree / "bin" / name).write_text(COMPILER)
        (tree / "bin" / name).chmod(0o755)
    monkeypatch.setenv("CXX", str(tree / "bin/c++"))
    monkeypatch.setenv("CUDA_HOME", str(tree))
    monkeypatch.setattr(toolchain.Torch, "gpus", lambda self: [86])

    def run(is_strict=False):
        module, torch = tree / "out/_C.so", toolchain.find_torch()
        libraries.install(module, torch, is_in_place=False, is_strict=is_strict)
        names = sorted(path.name for path in module.parent.glob("*.so"))
        return module.with_name(stamps.NOTES).read_text(), names

    return run


def test_cuda_is_built_for_the_gpu_or_for_all(install, monkeypatch):
    notes, names = install()
    assert "CUDA kernels built for sm_86 and later" in notes
    assert names == ["_C.so", "libdisen_cuda.so"]
    monkeypatch.setenv("FORCE_CUDA", "1")
    assert "built for sm_75, sm_80, sm_90 and later" in install()[0]
    monkeypatch.setenv("FORCE_CUDA", "0")
    notes, names = install()
    assert "CUDA kernels not built: FORCE_CUDA=0" in notes
    assert names == ["_C.so"]
    monkeypatch.setenv("FORCE_CUDA", "yes")
    with pytest.raises(SystemExit, match="must be 0 or 1"):
        install()


@pytest.mark.parametrize(("broken", "left"), [("nvcc", ["_C.so"]), ("c++", [])])
@pytest.mark.parametrize("is_missing", [False, True])
def test_a_failure_is_fatal_only_if_forced(install, tree, monkeypatch, broken, left, is_missing):
    (tree / "bin" / broken).unlink() if is_missing else (tree / f"bin/{broken}.fails").touch()
    notes, names = install()
    assert names == left
    assert f"not built: {'there is no' if is_missing else 'x.cu(1): error: no luck'}" in notes
    monkeypatch.setenv("FORCE_CUDA", "1")
    with pytest.raises(SystemExit, match="cannot build the"):
        install()


def test_a_developer_sees_a_compile_error(install, tree):
    (tree / "bin/c++.fails").touch()
    with pytest.raises(SystemExit, match="no luck"):
        install(is_strict=True)


def test_an_unsupported_architecture_is_left_out(install, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0;8.0")
    assert "built for sm_80 and later GPUs; left out 7.0" in install()[0]
    assert "warning: left out 7.0" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0")
    assert install()[1] == ["_C.so"]


@pytest.mark.parametrize(
    ("asked", "present", "expected"),
    [
        ("", [], [75, 80, 90, 100, 120]),
        ("", [89, 61], [89]),
        ("", [130], [120]),
        ("8.6+PTX 9.0a;10.0", [75], [86, 90, 100]),
        ("Pascal;Turing;Hopper", [], [75, 90]),
    ],
)
def test_architectures(asked, present, expected):
    assert toolchain.architectures(asked, present, SUPPORTED)[0] == expected


def test_an_edit_recompiles_its_file_and_the_stamp(install, tree):
    install()
    (tree / "bin/c++.log").unlink()
    (tree / "csrc/new_op").mkdir()
    (tree / "csrc/new_op/new_op_cpu.cpp").write_text("// new")
    install()
    calls = [line.split() for line in (tree / "bin/c++.log").read_text().splitlines()]
    compiled = sorted(Path(call[call.index("-c") + 1]).name for call in calls if "-c" in call)
    assert compiled == ["new_op_cpu.cpp"] * len(libraries.ISAS) + ["stamp.cpp"]
    assert stamps.source_hash(tree / "csrc", "cpu") in (tree / "out/_C.so").read_text()


@pytest.mark.parametrize("place", ["pip's", "activated", ".venv", "user site"])
def test_an_isolated_build_finds_the_users_torch(tmp_path, monkeypatch, place):
    prefix = tmp_path / place
    folder = Path(toolchain.site.getsitepackages([str(prefix)])[0]) / "torch"
    folder.mkdir(parents=True)
    with monkeypatch.context() as isolated:
        isolated.setenv("PWD", str(tmp_path))
        isolated.setenv("VIRTUAL_ENV", "none")  # uv points it at the build's own
        isolated.setenv("PATH", f"none/bin:{tmp_path}/activated/bin")
        isolated.setattr(toolchain.site, "USER_SITE", str(folder.parent) * (place == "user site"))
        isolated.setattr(toolchain.sysconfig, "get_path", lambda name: "none")
        for name, value in {
            "path": [],
            "prefix": f"{tmp_path}/pip's",
            "base_prefix": "none",
        }.items():
            isolated.setattr(sys, name, value)
        assert toolchain.find_torch() is None
        (folder / "version.py").write_text("__version__ = '2.11.0+cu130'; cuda = '13.0'")
        assert toolchain.find_torch() == toolchain.Torch(folder, "2.11.0+cu130", has_cuda=True)
        (folder / "version.py").write_text("__version__ = '2.9.1'")
        if place != "pip's":
            assert toolchain.find_torch() is None  # so the installer upgrades it
            return
        with pytest.raises(SystemExit, match=r"needs torch 2\.10 or later, but .* is 2\.9\.1"):
            toolchain.find_torch()


def imported(folder, code="print(disen_ops.native.library is not None)"):
    """Runs code on the package in a folder, with no editable install to fall back on."""
    hide = "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    return python("-c", f"import sys; {hide}; import disen_ops; {code}", cwd=folder)


def test_a_wheel_from_the_sdist_works_with_no_compiler(tree):
    built = python("-m", "build", "--no-isolation", cwd=tree, CXX="no-such-compiler")
    assert built.returncode == 0, built.stderr
    with tarfile.open(next(tree.glob("dist/*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert shipped >= {str(path.relative_to(tree)) for path in tree.glob("csrc/*/*")}
    with zipfile.ZipFile(next(tree.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tree / "site")
    code = "print(disen_ops.models.DCCF.__name__, disen_ops.Graph.from_edges([0], [0], (1, 1)).T)"
    result = imported(tree / "site", code)
    assert result.stdout.startswith("DCCF Graph("), result.stderr
    assert "there is no C++ compiler" in result.stderr
    assert "`torch` back end runs instead" in result.stderr


def test_a_library_older_than_csrc_is_not_loaded(tree):
    shutil.copy(MODULE, tree / "disen_ops")
    with (tree / "csrc/backend.h").open("a") as file:
        file.write("// edited\n")
    result = imported(tree)
    assert result.stdout == "False\n"
    assert "stale: csrc has changed" in result.stderr


def test_a_cuda_library_of_other_sources_is_not_loaded(tree, monkeypatch):
    monkeypatch.setattr(native, "_CSRC", tree / "csrc")
    monkeypatch.setattr(native.torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(native, "_loaded", {"cpu": stamps.read(MODULE)})

    class Module:
        __file__, load_cuda = str(tree / "_C.so"), str

    def load(**changes):
        stamp = {
            kind: stamps.source_hash(tree / "csrc", kind) for kind in ("cpu", "cuda")
        } | changes
        text = "x disen_ops stamp " + str(stamp).replace("'", '"') + "\0"
        (tree / stamps.CUDA_LIBRARY).write_text(text)
        native._load_cuda(Module)
        return "cuda" in native._loaded

    for kind, cause in {"cpu": "built from other sources", "cuda": "csrc has changed"}.items():
        with pytest.warns(RuntimeWarning, match=cause):
            assert not load(**{kind: "other"})
    assert load()


def test_a_bad_instruction_set_is_one_line():
    result = python("-m", "disen_ops", "doctor", DISEN_OPS_ISA="avx9")
    assert result.returncode == 1
    assert result.stderr.startswith("error: DISEN_OPS_ISA: the instruction set must be one of")
    assert result.stderr.count("\n") == 1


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
