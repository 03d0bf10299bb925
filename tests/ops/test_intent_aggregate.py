import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, intent_aggregate, native
from tests.conftest import on_backend, rounds_products
from tests.parity import (
    assert_parity,
    batches,
    hub_graph,
    outcome,
    patterns,
    random_graph,
    seeds,
    variable,
    widths,
)


def weights(intents, dim, channel):
    shape = intents, dim, channel
    return {name: (torch.randn(shape) / dim**0.5).requires_grad_() for name in ("w1", "w2")}


def test_is_the_sum_of_messages():
    graph, x, w = random_graph("uniform", 9, 9), torch.randn(9, 4), weights(2, 4, 3)
    expected = x @ w["w1"]
    for u, v, c in zip(*graph.edges(), graph.weight, strict=True):
        expected[:, u] += c * (x[v] @ w["w1"] + (x[v] * x[u]) @ w["w2"])
    expected = F.leaky_relu(expected, 0.05).transpose(0, 1)
    torch.testing.assert_close(intent_aggregate(graph, x, **w), expected)


@given(
    seeds, patterns, batches, widths, st.integers(1, 6), widths, st.sampled_from([0.05, 0, 1, -1])
)
def test_parity(device, seed, pattern, nodes, dim, intents, channel, slope):
    torch.manual_seed(seed)
    assert_parity(
        "intent_aggregate",
        device,
        graph=random_graph(pattern, nodes, nodes),
        x=variable(nodes, dim),
        **weights(intents, dim, min(channel, 42)),
        negative_slope=slope,
        rows=torch.randint(nodes, (seed % 150,)) if seed % 2 else None,
    )


@pytest.mark.parametrize("rows", [None, torch.tensor([700, 5, 0, 0, 12_999, 1])])
def test_hubs(device, threads, rows):
    graph, x = hub_graph(symmetric=True), variable(13_000, 10)
    assert_parity("intent_aggregate", device, graph=graph, x=x, **weights(2, 10, 3), rows=rows)


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize(("dim", "intents", "channel"), [(1, 1, 1), (37, 3, 7), (128, 4, 32)])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_products_in_16_bits(isa, dim, intents, channel, size):
    arguments = {"graph": random_graph("skewed", 211, 211), "negative_slope": 1.0}
    arguments |= {"x": (size * torch.randn(211, dim)).requires_grad_()}
    arguments |= weights(intents, dim, channel)
    with on_backend(isa):
        exact = outcome(intent_aggregate, arguments)
        rough = outcome(torch.autocast("cpu", torch.bfloat16)(intent_aggregate), arguments)
        is_rounded = rounds_products()
    for name, value in exact.items():
        assert torch.equal(rough[name], value) != is_rounded, name
        assert (rough[name] - value).double().norm() < 2**-10 * value.double().norm(), name


def test_16_bits_keep_a_nan_in_its_rows(backend):
    graph, x = Graph.from_edges([0], [1], (200, 200)), torch.randn(200, 8)
    x[1, 3] = torch.nan
    with torch.autocast("cpu", torch.bfloat16):
        out = intent_aggregate(graph, x, **weights(2, 8, 4))
    assert out[:2].isnan().all()
    assert out[2:].isfinite().all()
