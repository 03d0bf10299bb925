import copy
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops.compat import LGConv, structure, torch_sparse

from .parity import seeds, variable


def edges(height=7, width=5, count=40):
    """Unsorted, with repeats, and with the last row and column empty."""
    index = torch.stack([torch.randint(height - 1, (count,)), torch.randint(width - 1, (count,))])
    return index, (torch.rand(count) + 0.5).requires_grad_()


def dense(index, value, *shape):
    return value.new_zeros(shape).index_put(tuple(index), value, accumulate=True)


def assert_agree(found, expected, *variables):
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    grads = (
        torch.autograd.grad(out, variables, upstream, retain_graph=True)
        for out in (found, expected)
    )
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=["stand-in", "real"])
def sparse(request):
    """Both must pass the same tests."""
    if request.param == "stand-in":
        return torch_sparse
    return pytest.importorskip("torch_sparse", reason="the real torch-sparse is optional")


@given(seeds, st.sampled_from([(5, 3), (2, 5, 3), (2, 3, 5, 1)]))
def test_spmm(sparse, seed, shape):
    torch.manual_seed(seed)
    (index, value), x = edges(), variable(*shape)
    assert_agree(sparse.spmm(index, value, 7, 5, x), dense(index, value, 7, 5) @ x, value, x)


def test_sparse_tensor(sparse):
    (index, value), x, y = edges(), variable(2, 5, 3), variable(7, 3)
    matrix = sparse.SparseTensor(row=index[0], col=index[1], value=value, sparse_sizes=(7, 5)).to(
        "cpu"
    )
    expected = dense(index, value, 7, 5)
    assert_agree(matrix @ x, expected @ x, value, x)
    assert_agree(matrix.t().matmul(y), expected.T @ y, value, y)
    for dim in (0, 1):
        assert_agree(matrix.sum(dim=dim), expected.sum(dim=dim), value)
    rows, cols, values = matrix.coo()
    assert (rows * 5 + cols).tolist() == sorted((index[0] * 5 + index[1]).tolist())
    assert_agree(dense((rows, cols), values, 7, 5), expected, value)
    assert matrix.to(torch.float64).sum(dim=0).dtype == torch.float64


def test_sparse_tensor_without_values(sparse):
    index, x = edges()[0], variable(5, 3)
    matrix, expected = (
        sparse.SparseTensor(row=index[0], col=index[1], sparse_sizes=(7, 5)),
        dense(index, torch.ones(40), 7, 5),
    )
    assert_agree(matrix @ x, expected @ x, x)
    torch.testing.assert_close(matrix.sum(dim=1).float(), expected.sum(dim=1))


def test_spspmm(sparse):
    a, b = (dense(*edges(*shape, 12), *shape).detach().to_sparse() for shape in ((7, 5), (5, 6)))
    index, value = sparse.spspmm(a.indices(), a.values(), b.indices(), b.values(), 7, 5, 6)
    expected = (a.to_dense() @ b.to_dense()).to_sparse()
    assert torch.equal(index, expected.indices())
    torch.testing.assert_close(value, expected.values())


def test_spspmm_takes_unsorted_edges_and_has_gradients():
    a, b = edges(7, 5), edges(5, 6)
    product = dense(*torch_sparse.spspmm(*a, *b, 7, 5, 6), 7, 6)
    assert_agree(product, dense(*a, 7, 5) @ dense(*b, 5, 6), a[1], b[1])


def test_structure_is_reused_by_content_and_never_stale():
    (index, value), x = edges(), variable(5, 3)
    assert structure.structure_of(*index, (7, 5)) is structure.structure_of(*index.clone(), (7, 5))
    index.numpy()[0, 3] = 6  # no version counter sees this
    assert_agree(torch_sparse.spmm(index, value, 7, 5, x), dense(index, value, 7, 5) @ x, value, x)
    assert torch_sparse.spmm(index, value, 9, 5, x).shape == (9, 3)


def test_the_cache_is_bounded(monkeypatch):
    for _ in range(20):
        structure.structure_of(*edges()[0], (7, 5))
    assert len(structure._recent) == structure.MAX_STRUCTURES
    monkeypatch.setattr(structure, "MAX_EDGES", 100)
    structure.structure_of(*edges()[0], (7, 5))
    assert len(structure._recent) == 2
    structure.clear_cache()
    assert not structure._recent


def test_training_after_inference_mode():
    index, x = edges(7, 7)[0], variable(7, 3)
    with torch.inference_mode():
        expected = LGConv()(x, index.clone())
    out = LGConv()(x, index)
    out.sum().backward()
    assert torch.equal(out, expected)


def test_what_is_not_supported_says_so():
    index, value = edges()
    matrix = copy.deepcopy(torch_sparse.SparseTensor(row=index[0], col=index[1], value=value))
    for call in (
        lambda: torch_sparse.random_walk,
        lambda: torch_sparse.SparseTensor.from_scipy,
        lambda: matrix.storage,
        lambda: matrix.matmul(torch.ones(4, 2), "max"),
        lambda: LGConv(aggr="max"),
    ):
        with pytest.raises(NotImplementedError, match="is not supported by disen_ops"):
            call()


@given(seeds, st.booleans(), st.booleans(), st.sampled_from([(7, 3), (2, 7, 3)]))
def test_lgconv_matches_pyg(seed, normalize, weighted, shape):
    torch.manual_seed(seed)
    real = importlib.import_module("torch_geometric.nn").LGConv(normalize=normalize)
    (index, value), x = edges(8, 7, 15), variable(*shape)  # directed; node 6 only sends
    arguments = (x, index, value) if weighted else (x, index)
    assert_agree(LGConv(normalize)(*arguments), real(*arguments), *arguments[::2])


def test_lgconv_takes_a_sparse_adjacency():
    (index, value), x = edges(7, 7), variable(7, 3)
    transposed = dense(index, value.detach(), 7, 7).T.to_sparse_csr()
    real = importlib.import_module("torch_geometric.nn").LGConv()
    assert_agree(LGConv()(x, transposed), real(x, transposed), x)
