import pytest
import torch
from hypothesis import given

from disen_ops import Graph, masked_propagate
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


def test_known_masks():
    graph = Graph.from_edges([0, 0, 0], [1, 2, 3], (4, 4), [5.0, 6.0, 7.0])
    keys = torch.tensor([[1.0, 0], [2, 0], [0, 3], [-1, 0]])  # masks 1, 1/2 and 0
    out = masked_propagate(graph, keys, torch.tensor([[0.0], [3], [6], [100]]))
    torch.testing.assert_close(out, torch.tensor([[4.0], [0], [0], [0]]))


@given(seeds, patterns, batches, widths, widths)
def test_parity(device, seed, pattern, nodes, key_width, width):
    torch.manual_seed(seed)
    graph = random_graph(pattern, nodes, nodes)
    # Shifted away from opposite directions, where a row's masks could all vanish.
    keys = (torch.randn(nodes, key_width) + (4 if key_width < 7 else 0)).requires_grad_()
    assert_parity("masked_propagate", device, graph=graph, keys=keys, x=variable(nodes, width))


@pytest.mark.parametrize("symmetric", [False, True])
def test_hubs(device, threads, symmetric):
    keys, x = variable(13_000, 12), variable(13_000, 9)
    assert_parity("masked_propagate", device, graph=hub_graph(symmetric), keys=keys, x=x)


def test_zero_keys_and_isolated_nodes_get_no_gradient(device):
    graph = Graph.from_edges([0, 0, 1], [0, 1, 1], (3, 3)).bipartite()
    keys = torch.randn(6, 8)
    keys[0] = 0
    found = assert_parity(
        "masked_propagate", device, graph=graph, keys=keys.requires_grad_(), x=variable(6, 8)
    )
    assert not found["keys"][[0, 2, 5]].any()
    assert not found["out"][[2, 5]].any()


def test_opposite_keys_stay_finite(device):
    graph = Graph.from_edges(range(50), range(50), (50, 50)).bipartite()
    keys = torch.randn(50, 8)
    keys = torch.cat([keys, -keys]).requires_grad_()
    found = run("masked_propagate", device, graph=graph, keys=keys, x=variable(100, 8))
    assert all(value.isfinite().all() for value in found.values())
