import types

import pytest
import pytrec_eval
import torch

from benchmarks.rivals.full_walk import FullWalk
from disen_ops import Graph
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.sampled import SampledRanking
from disen_ops.evaluation.statistics import intervals, means
from disen_ops.evaluation.twins import twin_rows
from disen_ops.models.embeddings import Embeddings
from disen_ops.scoring.walk import WalkConfig
from tests.parity import random_graph


@pytest.fixture(params=["factors", "scores"])
def scorer_of(request):
    if request.param == "factors":
        return Embeddings
    return lambda *tables: types.SimpleNamespace(scores=Embeddings(*tables).scores)


def nothing(*shape):
    return Graph.from_edges([], [], shape)


def test_ndcg_counts_what_was_missed(scorer_of):
    scorer = scorer_of(torch.ones(1, 1), torch.tensor([[4.0], [1], [3], [2]]))  # a, b, x, y
    found = means(
        AllItemRanking(Graph.from_edges([0, 0], [0, 1], (1, 4)), nothing(1, 4), [3])(scorer)
    )
    assert found == pytest.approx({"recall@3": 0.5, "ndcg@3": 0.613}, abs=5e-4)


def trec(relevant, rankings, measures):
    results = pytrec_eval.RelevanceEvaluator(relevant, set(measures)).evaluate(rankings)
    return [[results[query][m.replace(".", "_")] for query in relevant] for m in measures]


def test_all_item_metrics_agree_with_trec_eval(scorer_of):
    held_out, masked = random_graph("skewed", 60, 50), random_graph("uniform", 60, 50)
    scorer = scorer_of(torch.randn(60, 8), torch.randn(50, 8))
    ranking = AllItemRanking(held_out, masked, [5, 70])
    scores, wanted, skipped = (
        scorer.scores(torch.arange(60)),
        held_out.to_scipy().toarray(),
        masked.to_scipy().toarray(),
    )
    users = ranking.users.tolist()
    relevant = {str(u): {str(i): 1 for i in range(50) if wanted[u, i]} for u in users}
    rankings = {
        str(u): {str(i): scores[u, i].item() for i in range(50) if not skipped[u, i]} for u in users
    }
    expected = trec(relevant, rankings, ["recall.5", "ndcg_cut.5", "recall.70", "ndcg_cut.70"])
    torch.testing.assert_close(
        torch.stack(list(ranking(scorer).values())), torch.tensor(expected, dtype=torch.float64)
    )


def test_sampled_metrics_agree_with_trec_eval():
    held_out, scorer = (
        random_graph("uniform", 20, 90),
        Embeddings(torch.randn(20, 8), torch.randn(90, 8)),
    )
    ranking = SampledRanking(held_out, seed=0, negatives=40)
    scores, relevant, rankings = scorer.scores(torch.arange(20)), {}, {}
    drawn = torch.cat(list(ranking.draws())[:-1]).tolist()
    for row, (user, item, negatives) in enumerate(zip(*held_out.edges(), drawn, strict=True)):
        assert len(set(negatives)) == 40
        assert not held_out.to_scipy().toarray()[user, negatives].any()
        relevant[str(row)] = {str(item.item()): 1}
        rankings[str(row)] = {str(i): scores[user, i].item() for i in [item.item(), *negatives]}
    expected = trec(relevant, rankings, ["success.10", "ndcg_cut.10"])
    torch.testing.assert_close(
        torch.stack(list(ranking(scorer).values())), torch.tensor(expected, dtype=torch.float64)
    )


def test_negatives_that_are_drawn_again_are_the_same(monkeypatch):
    held_out = random_graph("uniform", 200, 90)
    scorer = Embeddings(torch.randn(200, 2).round(), torch.randn(90, 2).round())
    kept = SampledRanking(held_out, seed=3, negatives=40)(scorer)
    monkeypatch.setattr("disen_ops.evaluation.sampled.KEPT_ROWS", 0)
    again = SampledRanking(held_out, seed=3, negatives=40)
    torch.testing.assert_close([again(scorer), again(scorer)], [kept, kept], rtol=0, atol=0)


def test_equal_scores_give_chance(scorer_of):
    users, items = 3_000, 2_000
    held_out = Graph.from_edges(range(users), torch.randint(200, (users,)), (users, items))
    scorer = scorer_of(torch.zeros(users, 1), torch.zeros(items, 1))
    assert (
        means(AllItemRanking(held_out, nothing(users, items), [20])(scorer))["recall@20"] < 0.03
    )  # by id, it would be 0.1
    assert means(SampledRanking(held_out, seed=0)(scorer))["hr@10"] == pytest.approx(
        0.01, abs=0.005
    )


def test_sampled_figures_are_fixed_by_the_seed():
    held_out, scorer = (
        random_graph("uniform", 50, 3_000),
        Embeddings(torch.randn(50, 4), torch.randn(3_000, 4)),
    )
    first, again, other = (
        SampledRanking(held_out, seed, [100])(scorer)["ndcg@100"] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_fewer_items_than_negatives():
    scorer = Embeddings(torch.ones(1, 1), torch.tensor([[3.0], [2], [1], [9]]))
    ranking = SampledRanking(Graph.from_edges([0, 0], [0, 2], (1, 4)), seed=0, cutoffs=[2])
    assert ranking(scorer)["hr@2"].tolist() == [1, 0]


def test_intervals_resample_whole_users():
    values = (torch.arange(400) % 2).double()
    low, high = intervals({"m": values}, torch.arange(400))["m"]
    assert [low, high] == pytest.approx([0.5 - 0.049, 0.5 + 0.049], abs=0.008)
    repeated = intervals({"m": values.repeat_interleave(9)}, torch.arange(400).repeat_interleave(9))
    assert repeated["m"] == pytest.approx([low, high])


def test_many_users_are_resampled_in_groups_to_the_same_width():
    values = (torch.arange(40_000) // 20_000).double()
    low, high = intervals({"m": values}, torch.arange(40_000))["m"]
    assert [low, high] == pytest.approx([0.5 - 0.0049, 0.5 + 0.0049], abs=0.0008)


def test_no_interval_claims_certainty():
    assert intervals({"m": torch.zeros(90)}, torch.arange(90) // 10) == {"m": None}
    assert intervals({"m": torch.zeros(100)}, torch.arange(100)) == {"m": [0, 0.03]}


def test_the_walk_is_its_matrix_formula():
    source, target, whole = (
        random_graph("uniform", *shape).binary() for shape in ((12, 9), (12, 7), (20, 7))
    )

    def scaled(graph, rows, cols):
        a = graph.to_torch().to_dense()
        return a / a.sum(1, keepdim=True).clamp(min=1) ** rows / a.sum(0).clamp(min=1) ** cols

    def smoothing(graph, weight):
        return torch.eye(graph.shape[1]) + weight * scaled(graph, 0.5, 0.5).T @ scaled(
            graph, 0.5, 0.5
        )

    expected = (
        scaled(source, 0, 0)
        @ smoothing(source, 2)
        @ scaled(source, 0.5, 0.7).T
        @ scaled(target, 0.5, 0.2)
        @ smoothing(whole, 3)
    )
    walk = FullWalk(source, target, whole, WalkConfig(0.7, 1.0, 0.2, 2, 3))
    torch.testing.assert_close(walk.scores(torch.tensor([5, 0, 5])), expected[[5, 0, 5]])


def test_twins_agree_with_their_definition(monkeypatch):
    monkeypatch.setattr("disen_ops.evaluation.twins._BLOCK_PAIRS", 200)
    source, target, held_out = (torch.rand(30, 40) < chance for chance in (0.4, 0.4, 0.1))
    target[5:] = False
    bridge = source.any(dim=1) & target.any(dim=1)
    theirs, ours = target[bridge].T[:, None], source[bridge].T[None]
    shared, either = (theirs & ours).sum(dim=2), (theirs | ours).sum(dim=2)
    twins = (shared >= 2) & (5 * shared >= 4 * either)
    expected = [bool((twins[item] & source[user]).any()) for user, item in held_out.nonzero()]
    graphs = (Graph.from_edges(*each.nonzero().T, (30, 40)) for each in (source, target, held_out))
    assert twin_rows(*graphs).tolist() == expected
    assert 0 < sum(expected) < len(expected)


def test_twins_are_found_when_a_few_users_have_everything():
    items = torch.arange(70_000)
    users = torch.arange(4).repeat_interleave(70_000)
    everything = Graph.from_edges(users, items.repeat(4), (4, 70_000))
    trained, cold = (
        everything.filtered((everything.edges()[0] == 3) == is_cold) for is_cold in (0, 1)
    )
    assert twin_rows(everything, trained, cold).all()
