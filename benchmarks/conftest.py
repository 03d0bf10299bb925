import json
from pathlib import Path

import pytest

from . import limit, stored, table
from .race import OURS
from .race import race as run_race

RESULTS = {}


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="add the times and memory to this JSON file")


@pytest.fixture
def race(benchmark, request):
    """Races a workload, and gives pytest-benchmark our own call for its tables and comparisons."""

    def run(workload, *, brief=False):
        group = request.path.stem.removeprefix("test_")
        RESULTS[workload.name] = {"group": group, **run_race(workload, brief=brief)}
        benchmark.extra_info.update(RESULTS[workload.name])
        benchmark.pedantic(workload.calls[OURS], rounds=1 if brief else 3)

    yield run
    limit.peak_gflops()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not RESULTS:
        return
    found = {"machine": table.machine(), **RESULTS}
    terminalreporter.section("against the rivals: forward and backward, medians")
    terminalreporter.write_line(table.markdown(found))
    if path := config.getoption("--results", None):
        stored.write(path, (json.loads(path.read_text()) if path.exists() else {}) | found)
