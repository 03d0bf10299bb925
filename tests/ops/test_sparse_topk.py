import pytest
import torch

from disen_ops import Graph, reference
from disen_ops.backends.torch import neighbours
from disen_ops.graph.sparse import Sparse
from disen_ops.ops.sparse_topk import sparse_topk
from tests.parity import dense, ragged, sparse


@pytest.mark.parametrize("k", [1, 7, 1_100, 5_000])
@pytest.mark.parametrize("density", [0, 0.03, 0.9])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_keeps_the_largest_of_each_row_with_ties_to_the_lower_column(
    device, monkeypatch, k, density, is_weighted
):
    monkeypatch.setattr(neighbours, "_BLOCK_TERMS", 20_000)
    height = 12 if k == 1_100 else 70  # that selection is slow to emulate
    a, b = ragged(height, 40, 0.5), ragged(40, 1_501, density)
    rows, inner, columns = (torch.randint(3, (size,)).float() for size in (height, 40, 1_501))
    columns += k == 1_100
    if not is_weighted:
        a, b = a.sign(), b.sign()
    given = [sparse(m) if is_weighted else Sparse.pattern(Graph.from_torch(m)) for m in (a, b)]
    whole = ((rows[:, None] * a * inner) @ b * columns).fill_diagonal_(0)
    expected = whole.scatter(1, whole.argsort(dim=1, descending=True, stable=True)[:, k:], 0)
    scales = {"rows": rows.to(device), "inner": inner.to(device), "columns": columns.to(device)}
    for op in (sparse_topk, reference.sparse_topk):
        found = op(*(each.to(device) for each in given), k, **scales, skip_diagonal=True)
        assert torch.equal(dense(found), expected)
        assert len(found.cols) == expected.count_nonzero()


def test_negative_entries_and_nan_are_left_out(device):
    b = torch.tensor([[1.0, -2, torch.nan, 3, -1]])
    found = sparse_topk(sparse(torch.ones(1, 1)).to(device), sparse(b).to(device), 3)
    assert dense(found).tolist() == [[1, 0, 0, 3, 0]]


@pytest.mark.parametrize(("rows", "inner", "columns"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_an_empty_axis(device, rows, inner, columns):
    a, b = (sparse(torch.ones(shape)).to(device) for shape in ((rows, inner), (inner, columns)))
    assert dense(sparse_topk(a, b, 2)).equal(torch.zeros(rows, columns))


def test_bad_arguments():
    a = sparse(torch.ones(2, 3))
    with pytest.raises(ValueError, match="sparse_topk: a has 3 columns but b has 2 rows"):
        sparse_topk(a, a, 1)
    with pytest.raises(ValueError, match="sparse_topk: k must be 1 or more"):
        sparse_topk(a, a, 0)


def test_each_row_gets_one_diagonal_entry_at_its_end():
    matrix = ragged(30, 30, 0.9)
    found, expected = sparse(matrix).diagonal_last(), torch.eye(30) + matrix
    assert dense(found).equal(matrix)
    assert found.cols[found.offsets[1:] - 1].tolist() == list(range(30))
    assert len(found.cols) == expected.count_nonzero()
