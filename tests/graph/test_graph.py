import copy
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from hypothesis import given
from torch.utils import _pytree

from disen_ops import Graph, native, propagate
from disen_ops.graph import csr
from tests.parity import batches, patterns, random_graph, seeds, variable


def dense(graph):
    return graph.to_torch().to_dense()


def assert_sound(graph, expected):
    """The edges are sorted and distinct, and the transpose and both orders agree with them."""
    torch.testing.assert_close(dense(graph), expected)
    for half, other in ((graph, graph.T), (graph.T, graph)):
        rows, cols = half.edges()
        assert ((rows * half.shape[1] + cols).diff() > 0).all()
        assert torch.equal(other.edges()[1][half.order], rows)
        assert torch.equal(other.edges()[0][half.order], cols)
        assert torch.equal(other.weight[half.order], half.weight)


@given(seeds, patterns, batches, batches)
def test_every_way_to_make_one(seed, pattern, height, width):
    torch.manual_seed(seed)
    graph = random_graph(pattern, height, width)
    a = dense(graph)
    rows, cols = (a.sum(dim=axis, keepdim=True) for axis in (1, 0))
    picked, keep = torch.randint(height, (9,)), torch.rand(height, width) < 0.5
    assert_sound(graph.T, a.T)
    assert_sound(graph.normalized("sym"), (a / (rows * cols).sqrt()).nan_to_num())
    assert_sound(graph.normalized("row"), (a / rows).nan_to_num())
    assert_sound(graph.binary(), (a != 0).float())
    assert_sound(graph.select(picked), a[picked])
    assert_sound(graph.filtered(keep[graph.edges()]), a * keep)
    assert_sound(graph.bipartite(), torch.block_diag(a, a.T).roll(height, dims=1))
    assert_sound(Graph.from_scipy(graph.to_scipy().tocsc()), a)
    for matrix in (a, a.to_sparse_coo(), a.to_sparse_csr()):
        assert_sound(Graph.from_torch(matrix), a)


def test_repeated_edges_add():
    graph, slots = Graph.with_slots([1, 0, 1, 1], [0, 2, 0, 1], (2, 3))
    assert [ids.tolist() for ids in graph.edges()] == [[0, 1, 1], [2, 0, 1]]
    assert graph.weight.tolist() == [1, 2, 1]
    assert slots.tolist() == [1, 0, 1, 2]


def test_edge_index_has_sources_first():
    assert dense(Graph.from_edge_index(torch.tensor([[0], [1]]))).tolist() == [[0, 0], [1, 0]]


def test_a_symmetric_graph_shares_its_transpose():
    graph = random_graph("skewed", 20, 30).bipartite().normalized()
    rebuilt = Graph.from_edges(*graph.edges(), graph.shape, graph.weight)
    for same in (
        graph,
        rebuilt,
        graph.to("meta"),
        copy.deepcopy(graph),
        pickle.loads(pickle.dumps(graph)),
    ):
        assert same.t_cols is same.cols
        assert same.t_weight is same.weight


def test_is_a_frozen_pytree():
    graph = random_graph("uniform", 5, 6)
    assert_sound(_pytree.tree_map(torch.clone, graph), dense(graph))
    with pytest.raises(AttributeError):
        graph.weight = None


def test_keeps_no_view_of_its_input():
    ids, weight = np.arange(3), torch.ones(3)
    graph = Graph.from_edges(ids, ids[::-1], (3, 3), weight)
    ids[:], weight[:] = 0, 0
    assert dense(graph).equal(torch.eye(3).flip(0))


def test_a_vast_sparse_graph():
    graph = Graph.from_edges(range(999_990, 10**6), range(299_990, 300_000), (10**6, 300_000))
    assert graph.bipartite().normalized().weight.tolist() == [1] * 20


@pytest.mark.parametrize("product", [lambda a, x: a @ x, torch.sparse.mm, torch.spmm, torch.matmul])
def test_stands_in_for_a_sparse_tensor(product):
    graph, x = random_graph("uniform", 5, 6), variable(6, 3)
    torch.testing.assert_close(product(graph, x), dense(graph) @ x)
    torch.testing.assert_close(graph @ x[:, 0], dense(graph) @ x[:, 0])
    assert scipy.sparse.issparse(graph.to_scipy())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 3], [0, 0], (3, 3)), r"rows must lie in \[0, 3\), but one is 3"),
        (([0], [-1], (3, 3)), r"cols must lie in \[0, 3\), but one is -1"),
        (([0.5], [0], (3, 3)), "rows must hold integers"),
        (([0, 1], [0], (3, 3)), "rows has 2 ids but cols has 1"),
        (([[0]], [0], (3, 3)), "rows must have one axis"),
        (([0], [0], (10**12, 3)), "shape must be two whole sizes"),
        (([0], [0], (3, 3), [1, 2]), r"weight must have shape \[1\]"),
        (
            ([0], [0], (3, 3), torch.ones(1, requires_grad=True)),
            "pass a learned weight to propagate",
        ),
    ],
)
def test_bad_edges(arguments, message):
    with pytest.raises(ValueError, match=message):
        Graph.from_edges(*arguments)


@given(seeds, patterns)
def test_the_native_sort_builds_what_torch_does(seed, pattern):
    def built():
        torch.manual_seed(seed)
        graph = random_graph(pattern, 30, 30)
        parts = graph, graph.filtered(graph.weight > 0.5), graph.select(torch.tensor([7, 0, 7]))
        return [vars(part) for part in parts]

    with mock.patch.object(native, "library", None):
        expected = built()
    torch.testing.assert_close(built(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-1, 3])
def test_the_native_sorts_check_their_ids(bad):
    good, ids = (torch.tensor(sorted([0, last]), dtype=torch.int32) for last in (1, bad))
    for call in (
        lambda: torch.ops.disen.transpose_edges(good, ids, None, 3),
        lambda: torch.ops.disen.sorted_offsets(ids, good, 3),
        lambda: torch.ops.disen.sort_pairs(ids, good, 3, 3),
        lambda: torch.ops.disen.sort_pairs(good, ids, 3, 3),
    ):
        with pytest.raises((ValueError, RuntimeError), match="out of range"):
            call()


@pytest.mark.parametrize("order", ["any", "by row", "by column"])
def test_threads_build_the_same_graph_as_torch(order, monkeypatch):
    index = (torch.rand(2, 60_000) ** 2 * torch.tensor([[900], [300]])).long() * 2
    if order != "any":
        index = index.unique(dim=1) if order == "by row" else index.flip(0).unique(dim=1).flip(0)
    edges = *index, (1_800, 700), torch.rand(index.shape[1])
    graph, slots = Graph.with_slots(*edges)
    monkeypatch.setattr(csr, "has_kernels", lambda _: False)
    expected, expected_slots = Graph.with_slots(*edges)
    torch.testing.assert_close(vars(graph), vars(expected), rtol=0, atol=0)
    assert torch.equal(slots, expected_slots)


def test_negative_rows_count_from_the_end():
    graph, rows = random_graph("uniform", 6, 5), torch.tensor([-2, 0, -6, -1])
    assert_sound(graph.select(rows), dense(graph)[rows])
    torch.testing.assert_close(graph.row_edges(rows), graph.row_edges(rows % 6))
    assert torch.equal(graph.reached(rows[:1]), dense(graph)[-2] != 0)


@pytest.mark.parametrize("method", [Graph.select, Graph.row_edges, Graph.reached])
def test_rows_are_integers_in_range(method):
    graph = random_graph("uniform", 6, 5)
    for rows in ([6], [-7]):
        with pytest.raises(IndexError, match="out of bounds"):
            method(graph, torch.tensor(rows))
    for rows in (torch.ones(6, dtype=torch.bool), torch.ones(2), torch.tensor(1)):
        with pytest.raises(ValueError, match="rows must"):
            method(graph, rows)
    for rows in ([5, 1], np.array([5, 1], np.uint8), torch.tensor([5, 1], dtype=torch.int32)):
        results = (_pytree.tree_leaves(method(graph, ids)) for ids in (rows, torch.tensor([5, 1])))
        torch.testing.assert_close(*results)


def test_reached_reads_no_value():
    """So it never waits for a GPU. A meta tensor has none to read."""
    graph = random_graph("uniform", 6, 5).to("meta")
    assert graph.reached(torch.zeros(2, dtype=torch.int64, device="meta")).shape == (5,)


@pytest.mark.parametrize("kind", ["int64", "Int64", "uint32", "category", "object", "polars"])
def test_columns_of_a_filtered_frame(kind):
    columns = {"user": [0, 1, 2, 2], "item": [1, 1, 0, 2], "stars": [1, 4, 2, 5]}
    if kind == "polars":
        frame = pl.DataFrame(columns).filter(pl.col("stars") > 2)
    else:
        frame = pd.DataFrame(columns).query("stars > 2").astype(kind)
    graph = Graph.from_edges(frame["user"], frame["item"], (3, 3), frame["stars"])
    assert_sound(graph, torch.diag(torch.tensor([0.0, 4, 5])))


@pytest.mark.parametrize(
    "ids", [pd.Series(["a"]), pd.Series([None], dtype="Int64"), pl.Series([None], dtype=pl.Int64)]
)
def test_columns_that_are_no_ids(ids):
    with pytest.raises(ValueError, match="rows must hold"):
        Graph.from_edges(ids, [0], (3, 3))


def test_under_a_float64_default():
    def built():
        graph = Graph.from_edges([0, 1, 1], [1, 0, 0], (2, 3), [0.1, 0.2, 0.3])
        return graph.bipartite().normalized(), graph.binary(), graph.reached([0])

    expected = _pytree.tree_leaves(built())
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(_pytree.tree_leaves(built()), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "ask",
    [
        *(lambda a: (a._indices(), a._values(), a._nnz()), lambda a: (a.indices(), a.values())),
        *(lambda a: (a.size(), a.size(-1), a.dim()), lambda a: a.t().coalesce().indices()),
        lambda a: a.cpu().float().detach().to("cpu", torch.float32).to_dense(),
        lambda a: (a.is_sparse, a.is_cuda, a.is_coalesced(), a.requires_grad),
    ],
)
def test_answers_as_a_sparse_tensor_does(ask):
    graph = random_graph("uniform", 5, 6)
    torch.testing.assert_close(ask(graph), ask(dense(graph).to_sparse()))


@pytest.mark.parametrize(
    "use",
    [
        *(lambda a: a.transpose(0, 1), lambda a: a.transpose(-1, 1), lambda a: a * 2),
        *(lambda a: 2 * a - a / 4, lambda a: -(a**2) + a, lambda a: a[1], lambda a: a.double()),
        *(lambda a: torch.sparse.sum(a, 1), lambda a: a.sum(), lambda a: torch.cat([a, a])),
        *(lambda a: torch.ones(2, 5) @ a, lambda a: a @ a.t(), lambda a: torch.sparse.mm(a.t(), a)),
        *(lambda a: a.mm(torch.ones(6, 2)), lambda a: torch.svd_lowrank(a, q=5)[1]),
        lambda a: torch.tensor([a.ndim, a.numel(), a.layout == torch.sparse_coo]),
    ],
)
def test_gives_a_sparse_tensors_results(use):
    graph = random_graph("uniform", 5, 6)
    results = (use(a).to_dense() for a in (graph, dense(graph).to_sparse()))
    torch.testing.assert_close(*results)


def test_no_edit_goes_to_a_converted_copy():
    graph = random_graph("uniform", 5, 6)
    for name in ("mul_", "data", "no_such_name"):
        with pytest.raises(AttributeError, match=name):
            getattr(graph, name)
    for edit in (torch.neg_, lambda a: torch.neg(dense(a).to_sparse(), out=a)):
        with pytest.raises(TypeError):
            edit(graph)


def test_moves_but_is_never_cast():
    graph = random_graph("uniform", 5, 6)
    with mock.patch.object(Graph, "to") as move:
        graph.cuda(), graph.cuda(1)
    assert [call.args for call in move.call_args_list] == [("cuda",), (1,)]
    with pytest.raises(ValueError, match="always float32"):
        graph.to(torch.float16)


def test_is_a_buffer(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self, graph):
            super().__init__()
            self.register_buffer("adjacency", graph)

        def forward(self, x):
            return propagate(self.adjacency, x)

    graph, x = random_graph("uniform", 5, 6), variable(6, 2)
    model = Model(graph).half().to(torch.float64).cpu().share_memory()
    assert torch.equal(model(x), graph @ x)
    assert copy.deepcopy(model).to("meta").adjacency.device.type == "meta"
    torch.save(model.state_dict(), tmp_path / "state.pt")
    state, other = torch.load(tmp_path / "state.pt"), Model(graph.binary())
    model.load_state_dict(state)
    model.load_state_dict({"adjacency": dense(graph).to_sparse()})
    with pytest.raises(RuntimeError, match="assign=True"):
        other.load_state_dict(state)
    other.load_state_dict(state, assign=True)
    assert torch.equal(other(x), graph @ x)


@pytest.mark.parametrize("major", [0, 1])
@pytest.mark.parametrize("repeats", [False, True])
def test_sorted_edges_give_the_same_graph(major, repeats):
    index = torch.randint(6, (2, 40), dtype=torch.int32)
    index = index if repeats else index.unique(dim=1)
    index = index[:, (index[major] * 6 + index[1 - major]).argsort()]
    weight, shuffle = torch.randint(9, index.shape[1:]).float(), torch.randperm(index.shape[1])
    graph, slots = Graph.with_slots(*index, (7, 8), weight)
    expected, shuffled_slots = Graph.with_slots(*index[:, shuffle], (7, 8), weight[shuffle])
    index.zero_(), weight.zero_()  # the graph has its own copies
    torch.testing.assert_close(vars(graph), vars(expected))
    assert torch.equal(slots[shuffle], shuffled_slots)
