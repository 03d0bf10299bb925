import pytest

from disen_ops.data.loading import load_split
from disen_ops.data.options import DataOptions


@pytest.fixture
def read(tmp_path):
    def read(content, name="events.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_split(path, DataOptions(**options))

    return read
