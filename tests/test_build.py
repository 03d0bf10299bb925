"""The build. Compilers are played by scripts, so nothing here takes long."""

import dataclasses
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from buildsys import backend, libraries, nvcc, toolchain
from disen_ops.common import stamps
from tests.checkout import copy_sources, imported
from tests.processes import python

TORCH = toolchain.Torch(Path("site/torch"), "2.13.0+cu130", cuda=(13, 0))
FROM_PIP = "cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]=={}.*"
SUPPORTED = [75, 80, 86, 89, 90, 100, 103, 120]
COMPILER = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release RELEASE, V0"; exit;;
  --list-gpu-code) echo sm_75 sm_80 sm_86 sm_90; exit;;
esac
echo "$@" >>"$0.log"
if [ -e "$0.fails" ]; then echo "x.cu(1): error: no luck"; exit 1; fi
for last; do case "$last" in *stamp.cpp | *stamp.cpp.o) : "${stamp:=$last}";; esac; done
cat "${stamp:-/dev/null}" >"$last"
echo "$last:" >"$last.d"
"""


def add_compiler(path, release="13.0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(COMPILER.replace("RELEASE", release))
    path.chmod(0o755)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A copy of the sources, as the working folder."""
    monkeypatch.chdir(copy_sources(tmp_path))
    for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Linux with a CUDA build of torch, and with no nvcc or driver."""
    if sys.platform != "linux":
        pytest.skip("the CUDA kernels are built only on Linux")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_CUDA", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "nvidia").exists()])
    monkeypatch.setattr(nvcc, "driver_version", lambda: None)
    return tmp_path


@pytest.fixture
def install(machine, tree, monkeypatch):
    """Builds on a machine with an sm_86 GPU, and returns the notes and the libraries' names."""
    for name in ("c++", "nvcc"):
        add_compiler(tree / "bin" / name)
    monkeypatch.setenv("CXX", str(tree / "bin/c++"))
    monkeypatch.setattr(toolchain.Torch, "gpus", lambda self: [86])

    def run(torch=TORCH, is_strict=False):
        module = tree / "out/_C.so"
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


def test_cuda_is_built_wherever_torch_is_a_cuda_build(install, monkeypatch):
    monkeypatch.setattr(toolchain.Torch, "gpus", lambda self: [])
    assert "built for sm_75, sm_80, sm_90 and later" in install()[0]
    assert "not built: torch is no CUDA build" in install(dataclasses.replace(TORCH, cuda=None))[0]


def test_the_nvcc_from_pip_links_to_its_own_runtime(install, tree):
    (tree / "bin/nvcc").unlink()
    add_compiler(tree / "site/nvidia/cu13/bin/nvcc")
    (tree / "site/nvidia/cu13/lib").mkdir()
    (tree / "site/nvidia/cu13/lib/libcudart_static.a").touch()
    assert install()[1] == ["_C.so", "libdisen_cuda.so"]
    assert "-Lsite/nvidia/cu13/lib" in (tree / "site/nvidia/cu13/bin/nvcc.log").read_text()


@pytest.mark.parametrize(
    ("cuda", "driver", "found", "fault", "from_pip"),
    [
        ((13, 0), None, None, "there is no nvcc", "13.0"),
        ((13, 2), (13, 0), "11.5", "is 11.5, and they need 11.8 or later", "13.2"),
        ((12, 8), (13, 1), None, "there is no nvcc", "13.0"),
        ((12, 8), None, None, "there is no nvcc", None),
        ((12, 8), (12, 4), "11.7", "is 11.7, and they need 11.8 or later", None),
        ((12, 8), (12, 4), "13.0", "is 13.0, too new for a 12.4 driver", None),
    ],
)
def test_an_nvcc_is_asked_for_or_named(machine, monkeypatch, cuda, driver, found, fault, from_pip):
    torch = dataclasses.replace(TORCH, cuda=cuda)
    monkeypatch.setattr(toolchain, "find_torch", lambda: torch)
    monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
    if found:
        add_compiler(machine / "bin/nvcc", found)
    asked = [FROM_PIP.format(from_pip)] if from_pip else []
    assert backend.get_requires_for_build_wheel() == asked
    with pytest.raises(toolchain.BuildError, match=fault) as raised:
        nvcc.find(torch)
    conda = "conda install -c conda-forge cuda-nvcc=12.8"
    command = f'pip install "{asked[0]}"' if asked else conda
    assert str(raised.value).endswith(f"; get one with `{command}`")


def test_nothing_needless_is_asked_for(machine, monkeypatch):
    monkeypatch.setattr(toolchain, "find_torch", lambda: None)
    assert backend.get_requires_for_build_editable() == ["torch>=2.10", nvcc.PACKAGES]
    assert nvcc.requirements(dataclasses.replace(TORCH, cuda=None)) == []
    with monkeypatch.context() as unwanted:
        unwanted.setenv("FORCE_CUDA", "0")
        assert nvcc.requirements(TORCH) == []
        assert backend.get_requires_for_build_editable() == ["torch>=2.10"]
    add_compiler(machine / "bin/nvcc", "11.8")
    assert nvcc.requirements(TORCH) == []


def test_the_library_of_an_earlier_version_is_removed(install, tree):
    (tree / "out").mkdir()
    (tree / "out/_C.cpython-311-x86_64-linux-gnu.so").touch()
    assert install()[1] == ["_C.so", "libdisen_cuda.so"]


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
    assert "built for sm_80 and later GPUs, with nvcc 13.0; left out 7.0" in install()[0]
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
    assert nvcc.architectures(asked, present, SUPPORTED)[0] == expected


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
    folder = Path(toolchain.site.getsitepackages([str(prefix)])[-1]) / "torch"
    folder.mkdir(parents=True)
    with monkeypatch.context() as isolated:
        isolated.setenv("PWD", str(tmp_path))
        isolated.setenv("VIRTUAL_ENV", "none")  # uv points it at the build's own
        isolated.setenv("PATH", f"none/bin{os.pathsep}{tmp_path}/activated/bin")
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
        assert toolchain.find_torch() == toolchain.Torch(folder, "2.11.0+cu130", cuda=(13, 0))
        (folder / "version.py").write_text("__version__ = '2.9.1'")
        if place != "pip's":
            assert toolchain.find_torch() is None  # so the installer upgrades it
            return
        with pytest.raises(SystemExit, match=r"needs torch 2\.10 or later, but .* is 2\.9\.1"):
            toolchain.find_torch()


@pytest.mark.long
def test_a_wheel_from_the_sdist_works_with_no_compiler(tree):
    variables = os.environ | {"CXX": "no-such-compiler", "FORCE_CUDA": "0", "PYTHONPATH": ""}
    built = python("-m", "build", "--no-isolation", "--skip-dependency-check", env=variables)
    assert built.returncode == 0, built.stderr
    with tarfile.open(next(tree.glob("dist/*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert shipped >= {path.relative_to(tree).as_posix() for path in tree.glob("csrc/*/*")}
    with zipfile.ZipFile(next(tree.glob("dist/*-py3-none-*.whl"))) as wheel:
        wheel.extractall(tree / "site")
    code = "print(disen_ops.models.DCCF.__name__, disen_ops.Graph.from_edges([0], [0], (1, 1)).T)"
    result = imported(tree / "site", code)
    assert result.stdout.startswith("DCCF Graph("), result.stderr
    assert "there is no C++ compiler" in result.stderr
    assert "`torch` back end runs instead" in result.stderr
