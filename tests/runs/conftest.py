import shutil

import pytest

from tests.runs.folders import fit


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    fit(out=(folder := tmp_path_factory.mktemp("original")))
    return folder


@pytest.fixture
def run(original, tmp_path):
    """A finished run's folder, free to change."""
    return shutil.copytree(original, tmp_path / "run")
