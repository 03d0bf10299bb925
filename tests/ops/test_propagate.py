import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, propagate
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


def test_is_the_dense_product():
    graph = Graph.from_edges([1, 0, 1, 1], [2, 1, 0, 2], (3, 3), [1.0, 2.0, 3.0, 4.0])
    dense = torch.tensor([[0.0, 2, 0], [3, 0, 5], [0, 0, 0]])
    x = torch.arange(6.0).view(3, 2)
    assert torch.equal(propagate(graph, x), dense @ x)
    assert torch.equal(propagate(graph.T, x), dense.T @ x)


@given(seeds, patterns, batches, batches, widths, st.booleans(), st.booleans())
def test_parity(device, seed, pattern, height, width, dim, learned, some_rows):
    torch.manual_seed(seed)
    graph = random_graph(pattern, height, width)
    weight = variable(graph.num_edges) if learned else None
    rows = torch.randint(height, (seed % 40,)) if some_rows else None
    assert_parity(
        "propagate", device, graph=graph, x=variable(width, dim), weight=weight, rows=rows
    )


@given(seeds, patterns, batches, st.integers(1, 9), widths, st.booleans(), st.booleans())
def test_parity_per_intent(device, seed, pattern, nodes, intents, dim, shared, some_rows):
    torch.manual_seed(seed)
    graph = random_graph(pattern, nodes, nodes)
    weight = variable(graph.num_edges) if shared else variable(graph.num_edges, intents)
    rows = torch.randint(nodes, (seed % 40,)) if some_rows else None
    x = variable(nodes, intents, dim)
    assert_parity("propagate", device, graph=graph, x=x, weight=weight, rows=rows)


@pytest.mark.parametrize("rows", [None, torch.tensor([700, 5, 0, 0, 12_999, 1])])
@pytest.mark.parametrize("transposed", [False, True])
def test_hubs(device, threads, rows, transposed):
    graph = hub_graph().T if transposed else hub_graph()
    x, weight = variable(13_000, 2, 9), variable(graph.num_edges, 2)
    assert_parity("propagate", device, graph=graph, x=x, weight=weight, rows=rows)


def test_a_hub_gives_the_same_bits_twenty_times(device):
    arguments = {"graph": hub_graph(symmetric=True), "x": variable(13_000, 32)}
    first = run("propagate", device, **arguments)
    for _ in range(19):
        torch.testing.assert_close(run("propagate", device, **arguments), first, rtol=0, atol=0)


def test_only_the_weight_needs_a_gradient(device):
    graph = random_graph("skewed", 30, 20)
    weight = variable(graph.num_edges)
    assert_parity("propagate", device, graph=graph, x=torch.randn(20, 5), weight=weight)


def test_expanded_weight():
    graph, x = random_graph("uniform", 30, 20), torch.randn(20, 5)
    ones = torch.ones(1).expand(graph.num_edges)
    assert torch.equal(propagate(graph, x, ones), propagate(graph.binary(), x))


@pytest.mark.parametrize("row", [-1, 30])
def test_rows_out_of_range(backend, row):
    with pytest.raises(
        ValueError, match=rf"propagate: rows must lie in \[0, 30\), but one is {row}"
    ):
        propagate(random_graph("uniform", 30, 20), torch.randn(20, 5), rows=torch.tensor([3, row]))


@pytest.mark.slow
def test_table_of_more_than_2_31_elements():
    nodes, dim = 2**21 + 1, 1024
    x = torch.empty(nodes, dim)
    x[-1] = torch.arange(dim)
    assert torch.equal(propagate(Graph.from_edges([0], [nodes - 1], (1, nodes)), x)[0], x[-1])
