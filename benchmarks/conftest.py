import json
from pathlib import Path

import pytest

from . import table
from .race import OURS
from .race import race as run_race

RESULTS = []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the ratios and memory to this JSON file")


@pytest.fixture
def race(benchmark, request):
    """Races a workload, and gives pytest-benchmark our own call for its tables and comparisons."""

    def run(workload, *, brief=False):
        group = request.path.stem.removeprefix("test_")
        RESULTS.append({"group": group, **run_race(workload, brief=brief)})
        benchmark.extra_info.update(RESULTS[-1])
        benchmark.pedantic(workload.calls[OURS], rounds=1 if brief else 3)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not RESULTS:
        return
    stored = {"machine": table.machine(), "results": RESULTS}
    terminalreporter.section("against the rivals: forward and backward, medians")
    terminalreporter.write_line(table.markdown(stored))
    if path := config.getoption("--results", None):
        path.write_text(json.dumps(stored, indent=1) + "\n")
