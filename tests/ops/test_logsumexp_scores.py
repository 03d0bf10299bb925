import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import logsumexp_scores
from tests.parity import assert_parity, batches, run, seeds, variable, widths


@given(
    seeds, batches, batches, widths, st.sampled_from([1.0, 0.05]), st.sampled_from([1e-3, 1, 300])
)
def test_parity(device, seed, rows, others, width, temperature, size):
    torch.manual_seed(seed)
    a, b = variable(rows, width), variable(others, width)
    a.detach().mul_(size)
    terms = max(size * width, 4 * size, 4) / temperature
    assert_parity("logsumexp_scores", device, a=a, b=b, temperature=temperature, terms=terms)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_beyond_the_range_of_exp(device, sign):
    a, b = sign * 1e6 * torch.eye(3), torch.tensor([[1e3, 2e3, 3e3], [2e3, 1e3, 3e3]])
    found = run("logsumexp_scores", device, a=a.requires_grad_(), b=b.requires_grad_())
    torch.testing.assert_close(found["out"], (a @ b.T).amax(dim=1).detach())
    assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize("learned", ["a", "b"])
def test_one_input_needs_a_gradient(device, learned):
    tables = {"a": torch.randn(60, 9), "b": torch.randn(70, 9)}
    tables[learned].requires_grad_()
    assert_parity("logsumexp_scores", device, **tables)


def test_rows_that_repeat(device, threads):
    a = torch.randn(20, 9)[torch.randint(20, (100,))].requires_grad_()
    assert_parity("logsumexp_scores", device, a=a, b=variable(520, 9))


@pytest.mark.parametrize(("rows", "others"), [(0, 5), (5, 0)])
def test_one_table_is_empty(device, rows, others):
    found = run("logsumexp_scores", device, a=variable(rows, 4), b=variable(others, 4))
    assert found["out"].tolist() == [-torch.inf] * rows
    assert not found["a"].any()
    assert not found["b"].any()


def test_an_infinite_row_spoils_no_other(device):
    a, b = 50 * torch.randn(6, 4), torch.randn(9, 4)
    a[0, 0] = torch.inf
    found = logsumexp_scores(a.to(device), b.to(device)).cpu()
    assert not found[0].isfinite()
    torch.testing.assert_close(found[1:], (a[1:] @ b.T).logsumexp(dim=1))
