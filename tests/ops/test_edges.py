import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, edge_dot, edge_softmax, edge_sum, reference
from tests.parity import (
    assert_parity,
    batches,
    hub_graph,
    patterns,
    random_graph,
    run,
    seeds,
    variable,
    widths,
)

COUNTS = [1, 2, 3, 4, 8, 16, 17, 40]
intent_axes = st.sampled_from([(), *((count,) for count in COUNTS)])


@given(seeds, patterns, batches, batches, intent_axes, widths, st.sampled_from(["a", "b", "ab"]))
def test_dot_parity(device, seed, pattern, height, columns, intents, width, learned):
    torch.manual_seed(seed)
    graph = random_graph(pattern, height, columns)
    tables = {
        name: torch.randn(size, *intents, width).requires_grad_(name in learned)
        for name, size in zip("ab", graph.shape, strict=True)
    }
    assert_parity("edge_dot", device, graph=graph, **tables, terms=width**0.5)


@given(seeds, patterns, batches, batches, intent_axes, st.sampled_from([1, 300]))
def test_sum_and_softmax_parity(device, seed, pattern, height, columns, intents, size):
    torch.manual_seed(seed)
    graph = random_graph(pattern, height, columns)
    values = (size * torch.randn(graph.num_edges, *intents)).requires_grad_()
    assert_parity("edge_sum", device, graph=graph, values=values, terms=size)
    assert_parity("edge_softmax", device, graph=graph, scores=values)


@pytest.mark.parametrize("intents", COUNTS)
@pytest.mark.parametrize("pattern", ["skewed", "symmetric", "no_edges"])
def test_routing_parity(device, pattern, intents):
    graph = random_graph(pattern, 37, 37)
    assert_parity("routing_weights", device, graph=graph, logits=variable(graph.num_edges, intents))


@pytest.mark.parametrize("intents", [2, 3])
def test_hubs(device, intents):
    graph = hub_graph()
    values = variable(graph.num_edges, intents)
    assert_parity("edge_sum", device, graph=graph, values=values)
    assert_parity("edge_softmax", device, graph=graph, scores=values)


def test_routing_on_threads(device, threads):
    graph = Graph.from_edges(*torch.randint(300, (2, 30_000)), (300, 300))
    assert_parity("routing_weights", device, graph=graph, logits=variable(graph.num_edges, 4))


def test_they_are_the_dense_formulas(backend):
    graph, a, b = random_graph("skewed", 30, 20), torch.randn(30, 7), torch.randn(20, 7)
    ends = graph.edges()
    scores, dense = edge_dot(graph, a, b), torch.full((30, 20), -torch.inf)
    dense[ends] = (a @ b.T)[ends]
    torch.testing.assert_close(scores, dense[ends])
    torch.testing.assert_close(edge_sum(graph, scores), dense.nan_to_num(neginf=0).sum(dim=1))
    torch.testing.assert_close(edge_softmax(graph, scores), dense.softmax(dim=1)[ends])


def test_masked_scores_get_nothing(device):
    graph = Graph.from_edges([0, 0, 0, 2, 2], [0, 1, 2, 0, 1], (3, 3))
    scores = torch.tensor([5, -torch.inf, 5, -torch.inf, -torch.inf], requires_grad=True)
    found = run("edge_softmax", device, graph=graph, scores=scores)
    assert found["out"].tolist() == reference.edge_softmax(graph, scores).tolist()
    assert found["out"].tolist() == [0.5, 0, 0.5, 0, 0]
    assert found["scores"][[1, 3, 4]].tolist() == [0, 0, 0]


def test_an_intent_that_no_edge_takes_stays_finite(device):
    graph = random_graph("symmetric", 20, 20)
    logits = torch.tensor([0.0, -200]).repeat(graph.num_edges, 1).requires_grad_()
    found = assert_parity("routing_weights", device, graph=graph, logits=logits)
    assert not found["out"][:, 1].any()
