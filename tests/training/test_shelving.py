"""Data that waits on disk."""

import gc

from disen_ops.data.loading import load_split
from disen_ops.training import shelving
from tests.samples import shop


def test_shelved_data_is_the_same_and_its_files_go_with_it(monkeypatch):
    monkeypatch.setattr(shelving, "_SMALLEST_BYTES", 1)
    data = load_split(shop(users=60))
    before = data.summary(), data.train.T.to_dense(), data.timeline.counts()
    for _ in range(2):
        shelving.shelve(data)
        assert data.train.cols.data_ptr() in shelving._mappings
        assert data.summary() == before[0]
        assert data.train.T.to_dense().equal(before[1])
        assert data.timeline.counts().equal(before[2])
    del data
    gc.collect()
    assert not shelving._mappings
