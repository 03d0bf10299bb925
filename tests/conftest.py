import contextlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from disen_ops import native

from . import emulation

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
    """torch's cache does not notice when an op's outputs or gradients change."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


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


@pytest.fixture(
    params=[*native.library.available_isas(), "emulated", *["cuda"] * torch.cuda.is_available()]
)
def device(request):
    """Runs a test on each back end, and gives its device. "emulated" is the CUDA source."""
    if request.param == "cuda":
        yield "cuda"
        return
    with using(emulation.load() if request.param == "emulated" else request.param):
        yield "cpu"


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


def pytest_collection_modifyitems(items):
    def is_repeat(item):  # only the CPU kernels use torch's threads
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("threads", 1) > 1 and params.get("device") in ("emulated", "cuda")

    items[:] = [item for item in items if not is_repeat(item)]
