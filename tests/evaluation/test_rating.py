import dataclasses

import pytest
import torch

from disen_ops import Graph
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.rating import Rating, Shortlist
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import ItemTable, Walk
from disen_ops.scoring.mixture import Mixture


def graph_of(matrix):
    return Graph.from_edges(*matrix.nonzero().T, matrix.shape, matrix[matrix != 0].float())


def rating_and_blend(items, cutoffs):
    draws, similar = torch.rand(200, items), torch.rand(items, items)
    seen, held_out = graph_of(draws < 0.2), graph_of(draws > 0.9)
    walk = Walk(Sparse.pattern(seen), Sparse.weighted(graph_of(similar * (similar > 0.7))), 9.0)
    model = torch.randn(200, 6), torch.rand(200), ItemTable(torch.randn(items, 6))
    ranking = AllItemRanking(held_out, seen, cutoffs)
    rating = Rating(ranking, user_weight=torch.rand(len(ranking.users)))
    return rating, Mixture(torch.randn(items), *model, walk)


def test_a_shortlist_rates_its_own_blend_as_a_whole_ranking_does(backend):
    rating, blend = rating_and_blend(300, (5, 10))
    assert Shortlist(rating, blend).rated(9.0, blend.bias) == pytest.approx(rating(blend))


@pytest.mark.parametrize("walk_weight", [0.0, 2.0, 60.0])
def test_a_shortlist_longer_than_the_catalogue_rates_any_blend_exactly(backend, walk_weight):
    rating, blend = rating_and_blend(40, (10, 20))
    walk = dataclasses.replace(blend.walk, weight=walk_weight)
    other = dataclasses.replace(blend, bias=torch.randn(40), walk=walk)
    assert rating(other) != pytest.approx(rating(blend))
    assert Shortlist(rating, blend).rated(walk_weight, other.bias) == pytest.approx(rating(other))
