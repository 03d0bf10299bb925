"""The item walk and its focus against their formulas."""

import pytest
import torch

from benchmarks.rivals.full_walk import FullWalk
from disen_ops import Graph
from disen_ops.data.ids import numbered
from disen_ops.data.problem import Problem
from disen_ops.data.split import Split
from disen_ops.ops.sparse_topk import sparse_topk
from disen_ops.scoring.neighbours import Focus, Hop, Walks
from disen_ops.scoring.walk import WalkConfig
from tests.parity import dense, ragged, sparse

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("is_cold", [False, True])
def test_all_neighbours_are_the_full_walk(is_cold):
    def split(graph):
        none = Graph.from_edges([], [], graph.shape)
        return Split("", graph, none, none, *map(numbered, graph.shape))

    source, target, domain = (
        split(Graph.from_torch(ragged(*shape, 0.9))) for shape in ((30, 19), (30, 17), (40, 17))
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


def test_the_focus_is_its_formula():
    near = sparse_topk(sparse(ragged(40, 20, 0.5)), sparse(ragged(20, 30, 0.5)), 9)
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
