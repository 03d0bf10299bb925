import copy
import importlib
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops.compat import LGConv, structure, torch_scatter, torch_sparse
from tests.parity import seeds, variable

from . import torch_scatter_cases
from . import torch_sparse_cases as cases
from .helpers import dense, edges


def assert_agree(found, expected, *variables):
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    grads = (
        torch.autograd.grad(out, variables, upstream, retain_graph=True)
        for out in (found, expected)
    )
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("stand_in", "file", "case"),
    [(torch_sparse, cases.STORED, case) for case in cases.CASES]
    + [(torch_scatter, torch_scatter_cases.STORED, case) for case in torch_scatter_cases.CASES],
)
def test_matches_the_real_package(stand_in, file, case):
    stored = safetensors.torch.load_file(file)
    expected = {name: out for name, out in stored.items() if name.split("/")[0] == case.__name__}
    assert expected
    torch.testing.assert_close(cases.results(case, stand_in), expected)


@given(seeds, st.sampled_from([(5, 3), (2, 5, 3), (2, 3, 5, 1)]))
def test_spmm(seed, shape):
    torch.manual_seed(seed)
    (index, value), x = edges(), variable(*shape)
    assert_agree(torch_sparse.spmm(index, value, 7, 5, x), dense(index, value, 7, 5) @ x, value, x)


def test_sparse_tensor():
    (index, value), x, y = edges(), variable(2, 5, 3), variable(7, 3)
    matrix = torch_sparse.SparseTensor(
        row=index[0], col=index[1], value=value, sparse_sizes=(7, 5)
    ).to("cpu")
    expected = dense(index, value, 7, 5)
    assert_agree(matrix @ x, expected @ x, value, x)
    assert_agree(matrix.t().matmul(y), expected.T @ y, value, y)
    for dim in (0, 1):
        assert_agree(matrix.sum(dim=dim), expected.sum(dim=dim), value)
    rows, cols, values = matrix.coo()
    assert (rows * 5 + cols).tolist() == sorted((index[0] * 5 + index[1]).tolist())
    assert_agree(dense((rows, cols), values, 7, 5), expected, value)
    assert matrix.to(torch.float64).sum(dim=0).dtype == torch.float64


def test_sparse_tensor_without_values():
    index, x = edges()[0], variable(5, 3)
    matrix, expected = (
        torch_sparse.SparseTensor(row=index[0], col=index[1], sparse_sizes=(7, 5)),
        dense(index, torch.ones(40), 7, 5),
    )
    assert_agree(matrix @ x, expected @ x, x)
    torch.testing.assert_close(matrix.sum(dim=1).float(), expected.sum(dim=1))


def test_spspmm():
    a, b = (dense(*edges(*shape, 12), *shape).detach().to_sparse() for shape in ((7, 5), (5, 6)))
    index, value = torch_sparse.spspmm(a.indices(), a.values(), b.indices(), b.values(), 7, 5, 6)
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


def test_constant_values_are_never_stale():
    (index, value), x = edges(), variable(5, 3)
    value = value.detach()
    for _ in range(2):
        assert_agree(torch_sparse.spmm(index, value, 7, 5, x), dense(index, value, 7, 5) @ x, x)
        value.numpy()[3] += 1


def test_the_cache_is_bounded(monkeypatch):
    for _ in range(20):
        structure.structure_of(*edges()[0], (7, 5))
    assert len(structure._recent) == structure.MAX_STRUCTURES
    monkeypatch.setattr(structure, "MAX_BYTES", 2.5 * structure._recent[0].nbytes)
    structure.structure_of(*edges()[0], (7, 5))
    assert len(structure._recent) == 2
    structure.clear_cache()
    assert not structure._recent


def test_the_cache_counts_empty_rows():
    for row in range(3):
        structure.structure_of(torch.tensor([row]), torch.tensor([0]), (10**7, 1))
    assert sum(known.graph.offsets.nbytes for known in structure._recent) < 128 << 20
    structure.clear_cache()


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
        lambda: torch_sparse.SparseTensor.from_storage,
        lambda: matrix.storage.csr2csc,
        lambda: matrix.matmul(torch.ones(4, 2), "max"),
        lambda: torch_scatter.segment_csr,
        lambda: torch_scatter.scatter(value, index[0], reduce="mul"),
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


def pyg(name):
    return importlib.import_module(f"torch_geometric.{name}")


def test_lgconv_takes_a_rectangular_adjacency():
    index, x = torch.tensor([[0, 1, 1], [2, 0, 1]]), variable(3, 4)
    matrix = dense(index, torch.rand(3), 2, 3).to_sparse_csr()
    expected = pyg("nn").LGConv(normalize=False)(x, matrix)
    stand_in = torch_sparse.SparseTensor.from_edge_index(index, matrix.values().double())
    for adjacency in (matrix, stand_in):
        assert_agree(LGConv(normalize=False)(x, adjacency), expected, x)
        with pytest.raises(ValueError, match="needs a square matrix"):
            LGConv()(x, adjacency)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lgconv_takes_a_column_of_weights(normalize, dtype):
    (index, value), x = edges(7, 7), variable(7, 3)
    arguments = x, index, value[:, None].to(dtype)
    assert_agree(LGConv(normalize)(*arguments), pyg("nn").LGConv(normalize)(*arguments), x, value)


def test_lgconv_under_an_explainer():
    index, x, explain = edges(7, 7)[0], torch.randn(7, 3), pyg("explain")
    task = {"mode": "regression", "task_level": "node", "return_type": "raw"}

    def mask(layer):
        torch.manual_seed(1)
        algorithm = explain.GNNExplainer(epochs=5)
        explainer = explain.Explainer(layer, algorithm, "model", task, edge_mask_type="object")
        return explainer(x, index, index=2).edge_mask

    layer = LGConv()
    before = layer(x, index)
    torch.testing.assert_close(mask(layer), mask(pyg("nn").LGConv()))
    assert torch.equal(layer(x, index), before)


def test_lgconv_needs_no_pyg():
    code = (
        "import pickle, sys; sys.modules['torch_geometric'] = None; import disen_ops, torch\n"
        "layer = disen_ops.compat.LGConv(normalize=False)\n"
        "assert layer(torch.ones(2, 1), torch.tensor([[0], [1]])).tolist() == [[0], [1]]\n"
        "sys.stdout.buffer.write(pickle.dumps(layer))"
    )
    layer = pickle.loads(subprocess.check_output([sys.executable, "-c", code]))
    index, x = edges(7, 7)[0], variable(7, 3)
    assert_agree(copy.deepcopy(layer)(x, index), pyg("nn").LGConv(normalize=False)(x, index), x)
