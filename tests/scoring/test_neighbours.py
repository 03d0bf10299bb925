"""The serving kernels against their formulas, on each instruction set and without the library."""

import dataclasses

import pytest
import torch

from benchmarks.rivals.full_walk import FullWalk
from disen_ops import Graph, backends, native, reference
from disen_ops.data.problem import Problem
from disen_ops.data.split import Split, numbered
from disen_ops.scoring.mixture import ItemTable, Mixture, Walk
from disen_ops.scoring.neighbours import Focus, Hop, Walks
from disen_ops.scoring.sparse import Sparse, strongest
from disen_ops.scoring.walk import WalkConfig


@pytest.fixture(params=[*native.library.available_isas(), "torch"], autouse=True)
def implementation(request):
    if request.param == "torch":
        with backends.using("torch"):
            yield
        return
    before = native.library.current_isa()
    native.library.use_isa(request.param)
    yield
    native.library.use_isa(before)


def integers(rows, columns, density):
    """Small whole numbers, so that sums are exact and ties are many. Rows differ in length."""
    is_kept = torch.rand(rows, columns) < density * torch.rand(rows, 1) ** 2
    return torch.randint(1, 4, (rows, columns)).float() * is_kept


def sparse(matrix):
    graph = Graph.from_torch(matrix)
    return dataclasses.replace(Sparse.pattern(graph), weight=graph.weight)


def dense(matrix):
    assert matrix.is_sound()
    return torch.from_numpy(matrix.to_scipy().toarray())


@pytest.mark.parametrize("k", [1, 7, 5_000])
@pytest.mark.parametrize("density", [0, 0.03, 0.9])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_keeps_the_largest_of_each_row_with_ties_to_the_lower_column(k, density, is_weighted):
    a, b = integers(70, 40, 0.5), integers(40, 1_501, density)
    rows, inner, columns = (torch.randint(3, (size,)).float() for size in (70, 40, 1_501))
    if not is_weighted:
        a, b = a.sign(), b.sign()
    given = [sparse(m) if is_weighted else Sparse.pattern(Graph.from_torch(m)) for m in (a, b)]
    found = strongest(*given, k, rows=rows, inner=inner, columns=columns, skip_diagonal=True)
    whole = ((rows[:, None] * a * inner) @ b * columns).fill_diagonal_(0)
    rest = whole.argsort(dim=1, descending=True, stable=True)[:, k:]
    assert torch.equal(dense(found), expected := whole.scatter(1, rest, 0))
    assert len(found.cols) == expected.count_nonzero()


@pytest.mark.parametrize("is_cold", [False, True])
def test_all_neighbours_are_the_full_walk(is_cold):
    def split(graph):
        none = Graph.from_edges([], [], graph.shape)
        return Split("", graph, none, none, *map(numbered, graph.shape))

    source, target, domain = (
        split(Graph.from_torch(integers(*shape, 0.9))) for shape in ((30, 19), (30, 17), (40, 17))
    )
    problem = Problem(*((target, source, domain) if is_cold else [source] * 3), torch.device("cpu"))
    config, users = WalkConfig(0.7, 1.0, 0.2, 2 * is_cold, 3 * is_cold), torch.tensor([2, 5, 29])
    histories, walks = (
        source.train.binary().to_torch(torch.sparse_coo).to_dense(),
        Walks(problem, 99),
    )
    unseen = 1 if is_cold else 1 - histories
    expected = FullWalk.on(problem, config).scores(torch.arange(30)) * unseen
    torch.testing.assert_close(histories @ dense(walks.neighbours(config)) * unseen, expected)
    theirs, near = map(dense, walks.of_users(config, users))
    torch.testing.assert_close((theirs @ near * unseen)[users], expected[users])


def test_the_focus_is_its_formula(monkeypatch):
    monkeypatch.setattr("disen_ops.scoring.neighbours._BLOCK_ROWS", 16)
    near = strongest(sparse(integers(40, 20, 0.5)), sparse(integers(20, 30, 0.5)), 9)
    sources, items, weight = torch.randn(40, 5) / 3, torch.randn(30, 5) / 3, dense(near)
    shift = (4 * sources @ items.T).exp() * (weight > 0)
    expected = (
        (weight / near.weight.log().mean().exp()) ** 2
        * shift
        * ((weight > 0).sum(1) / shift.sum(1))[:, None]
    )
    torch.testing.assert_close(dense(Focus(near, sources, items)(2, 4)), expected.nan_to_num())


def test_only_a_user_who_would_take_too_long_is_left_out(monkeypatch):
    matrix = torch.eye(3_000) + torch.eye(3_000).roll(1, 1)
    matrix[0] = 1
    graph = Graph.from_torch(matrix)
    assert Hop(graph, graph).is_followed.all()
    monkeypatch.setattr("disen_ops.scoring.neighbours._FREE_TERMS", 0)
    found = Hop(graph, graph).strongest(WalkConfig(), 50, skip_own=True)
    assert found.offsets.diff()[2:].unique().tolist() == [2]


@pytest.mark.parametrize(("count", "items", "k"), [(1, 1, 3), (3, 47, 60), (101, 1_000, 20)])
@pytest.mark.parametrize(("width", "weight"), [(0, 1.0), (5, 0.0), (129, 3.0), (128, None)])
def test_ranks_a_mixture_as_its_formula_does(count, items, k, width, weight):
    queries, table, scale = torch.randn(60, width), torch.randn(items, width), torch.rand(60) / 4
    histories, near = integers(60, 30, 0.5).sign(), integers(30, items, 0.3)
    bias, allowed, seen = torch.randn(items), torch.rand(items) < 0.8, integers(9, items, 0.9)
    users, rows, order = (
        torch.randint(60, (count,)),
        torch.randint(-1, 9, (count,)),
        torch.randperm(items),
    )
    walk = (
        None
        if weight is None
        else Walk(Sparse.pattern(Graph.from_torch(histories)), sparse(near), weight)
    )
    scorer = Mixture(bias, queries, scale, ItemTable(table), walk)
    truth = ((queries * scale[:, None]) @ table.T + bias)[users]
    if walk:
        truth += weight * reference.unit(histories @ near)[users]
    torch.testing.assert_close(scorer.scores(users), truth)

    scores, ids = scorer.restricted(allowed).best(users, k, Graph.from_torch(seen), order, rows)
    is_out = ~allowed[order] | ((seen[rows] > 0) & (rows >= 0)[:, None])
    truth = torch.cat(
        [truth[:, order].masked_fill(is_out, -torch.inf), torch.full((count, k), -torch.inf)], 1
    )
    torch.testing.assert_close(scores, truth.topk(k).values)
    torch.testing.assert_close(scores, truth.gather(1, ids % truth.shape[1]))
    assert torch.equal(ids < 0, scores.isinf())


def test_ties_go_to_the_lower_place():
    scorer, user = Mixture.of_bias(torch.arange(900).float() % 2), torch.tensor([0])
    exclude, order = Graph.from_edges([0], [2], (1, 900)), torch.arange(900).flip(0)
    assert scorer.best(user, 3, exclude)[1].tolist() == [[1, 3, 5]]
    assert scorer.best(user, 3, exclude, order)[1].tolist() == [[0, 4, 6]]


def test_the_spread_needs_no_scores():
    queries, items = torch.randn(9, 5), torch.randn(300, 5) + 100
    expected = 1 / (queries.double() @ items.double().T).std(dim=1, correction=0)
    torch.testing.assert_close(ItemTable(items).inverse_spread(queries), expected.float())
