import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import affinity_walk, reference
from tests.parity import assert_parity, batches, run, seeds, widths


@given(seeds, batches, st.integers(1, 4), widths, st.integers(0, 9), st.sampled_from([2, 0.5, 0.1]))
def test_parity(device, seed, rows, intents, width, steps, temperature):
    torch.manual_seed(seed)
    z = reference.unit(torch.randn(rows, intents, width)).requires_grad_()
    settings = {"steps": steps, "temperature": temperature, "squared": seed % 2 == 1}
    assert_parity("affinity_walk", device, z=z, alpha=seed % 3 / 3, **settings)


@pytest.mark.parametrize("steps", [1, 4, 7])
def test_a_walk_that_moves(device, threads, steps):
    z = reference.unit(torch.randn(430, 2, 3))
    settings = {"steps": steps, "temperature": 0.1, "alpha": 0}
    walk = assert_parity("affinity_walk", device, z=z, terms=0, **settings)["out"]
    assert walk.diagonal(dim1=1, dim2=2).mean() < 0.5
    torch.testing.assert_close(walk.sum(dim=-1), torch.ones(2, 430))


def test_identical_rows_are_at_distance_zero(device):
    z = (100 * torch.randn(1, 1, 32)).repeat(2, 1, 1).requires_grad_()
    found = run("affinity_walk", device, z=z, steps=1, temperature=0.001, alpha=0)
    torch.testing.assert_close(found["out"], torch.full((1, 2, 2), 0.5), rtol=3e-7, atol=0)
    assert not found["z"].any()


def test_no_steps_is_the_identity():
    walk = affinity_walk(torch.randn(5, 2, 3), steps=0, temperature=1, alpha=0.3)
    assert torch.equal(walk, torch.eye(5).expand(2, 5, 5))


def test_a_walk_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="at most 32768 rows, not 200000"):
        affinity_walk(torch.zeros(200_000, 1, 2), steps=2, temperature=1, alpha=0.5)
