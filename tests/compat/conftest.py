import pytest

from disen_ops.compat.deferred import forms


@pytest.fixture
def deferring_small(monkeypatch):
    monkeypatch.setattr(forms, "LEAST_VALUES", 500)
