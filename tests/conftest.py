import contextlib
import os
import platform
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from disen_ops import backends, native
from disen_ops.backends import choice
from disen_ops.backends.torch import blocks
from disen_ops.cli import main
from tests import emulation

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DISEN_OPS_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

assert native.library is not None, "the tests need the native library: pip install -e ."


@pytest.fixture(autouse=True, scope="session")
def fresh_compile_cache(tmp_path_factory):
    """torch's cache does not notice when an op's outputs or gradients change. And the
    kernels' verdicts stay out of the user's own."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def using(isa):
    before = native.library.current_isa()
    native.library.use_isa(isa)
    try:
        yield
    finally:
        native.library.use_isa(before)


@contextlib.contextmanager
def on_backend(name):
    """Gives every op a back end, and yields its device.

    "emulated" is the CUDA source, and "torch_as_gpu" the torch back end's way on a GPU, both on
    CPU tensors. "cuda" and "cuda_torch" need a GPU.
    """
    with contextlib.ExitStack() as stack:
        # Past the first-use check, which would hide a wrong kernel from the tests.
        stack.enter_context(mock.patch.object(choice, "override", "native"))
        stack.enter_context(backends.using("torch" if "torch" in name else "native"))
        if name == "torch_as_gpu":
            stack.enter_context(mock.patch.object(blocks, "on_cpu", return_value=False))
            stack.enter_context(mock.patch.object(blocks, "_GPU_VALUES", 2**16))
        elif name == "emulated":
            stack.enter_context(using(emulation.load()))
        elif name in native.library.available_isas():
            stack.enter_context(using(name))
        yield "cuda" if name.startswith("cuda") else "cpu"


BACKENDS = [*native.library.available_isas(), "emulated", "torch", "torch_as_gpu"]
BACKENDS += ["cuda", "cuda_torch"] * torch.cuda.is_available()


@pytest.fixture(params=[n for n in BACKENDS if "torch" in n or choice.override != "torch"])
def device(request):
    """Runs a test on each back end, and gives its device."""
    with on_backend(request.param) as name:
        yield name


@pytest.fixture(params=["native", "torch"])
def backend(request):
    """Runs a test on the CPU's best kernels, and on the torch back end."""
    with backends.using(request.param):
        yield request.param


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def real_data():
    if "DISEN_OPS_DATA" not in os.environ:
        pytest.skip("set DISEN_OPS_DATA to a folder of the published splits")
    return Path(os.environ["DISEN_OPS_DATA"])


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in a folder with two tables, and gives (exit status, stdout, stderr)."""
    from tests.samples import BOOKS, FILMS  # the ops' tests need no pandas

    monkeypatch.chdir(tmp_path)
    FILMS.to_csv("films.csv", index=False)
    BOOKS.to_csv("books.csv", index=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["disen-ops", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and "emulated" in item.callspec.id.split("-"):
        item.add_marker(pytest.mark.long)  # the emulation takes a minute to build


def pytest_collection_modifyitems(items):
    def is_repeat(item):  # only a CPU's code uses torch's threads
        params = item.callspec.params if hasattr(item, "callspec") else {}
        on_gpu = params.get("device") in ("emulated", "torch_as_gpu", "cuda", "cuda_torch")
        return params.get("threads", 1) > 1 and on_gpu

    items[:] = [item for item in items if not is_repeat(item)]
    # Ranks spend much of their time waiting, so they start while other workers have tests left.
    items.sort(key=lambda item: item.path.name != "test_ranks.py")


def rounds_products():
    """Whether the instruction set in use multiplies in 16-bit integers under autocast."""
    if native.library.current_isa() == "avx512":
        return torch.cpu._is_vnni_supported()
    return platform.machine() in ("x86_64", "AMD64")
