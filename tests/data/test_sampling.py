import pytest
import torch
from hypothesis import given

from disen_ops import Graph
from disen_ops.data.sampling import EdgeSampler, NegativeSampler
from tests.data.tables import asks
from tests.parity import batches, patterns, random_graph, seeds

# User 0 has every item, user 1 one, user 2 none and user 3 three.
GRAPH = Graph.from_edges([0, 0, 0, 0, 1, 3, 3, 3], [0, 1, 2, 3, 2, 0, 1, 3], (4, 4))


@given(seeds, patterns, batches, batches)
def test_lists_exactly_the_unseen_items(seed, pattern, users, items):
    torch.manual_seed(seed)
    graph = random_graph(pattern, users, items)
    sampler, asked = NegativeSampler(graph), (torch.arange(users)[:, None], torch.arange(items))
    found = sampler.nth_unseen(*asked)
    assert len(sampler.keys) == graph.num_edges  # from here on it searches as on a GPU
    assert torch.equal(sampler.nth_unseen(*asked), found)
    for row, seen in zip(found.tolist(), graph.to_torch().to_dense(), strict=True):
        unseen = (seen == 0).nonzero()[:, 0].tolist()
        assert row == unseen + [-1] * (items - len(unseen))


def test_negatives_are_uniform():
    counts = NegativeSampler(GRAPH).sample(torch.ones(30_000, dtype=torch.int64)).bincount()
    assert counts.tolist() == pytest.approx([10_000, 10_000, 0, 10_000], rel=0.03)


def test_a_user_with_every_item_gets_no_negative():
    assert NegativeSampler(GRAPH).sample(torch.tensor([0, 3])).tolist() == [-1, 2]
    edges = torch.cat([torch.stack(batch, dim=1) for batch in EdgeSampler(GRAPH).one_pass(3)])
    assert sorted(edges.tolist()) == [[1, 2], [3, 0], [3, 1], [3, 3]]
    with asks("every user has every item"):
        EdgeSampler(GRAPH.select(torch.tensor([0])))


def test_by_user_and_by_edge():
    sampler = EdgeSampler(GRAPH)
    assert (sampler.by_user(60_000)[1].bincount() / 10_000).tolist() == pytest.approx(
        [1, 1, 3, 1], rel=0.04
    )
    assert (sampler.by_edge(40_000)[1].bincount() / 10_000).tolist() == pytest.approx(
        [1, 1, 1, 1], rel=0.04
    )
