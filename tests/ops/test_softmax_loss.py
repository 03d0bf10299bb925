import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, native, randomness, reference, softmax_loss
from disen_ops.backends.selfcheck import converted, norm_gap, outcome, truth
from tests.conftest import on_backend
from tests.parity import (
    assert_parity,
    batches,
    hub_graph,
    patterns,
    random_graph,
    run,
    samples,
    seeds,
    variable,
    widths,
)


def problem(graph, width=16, **settings):
    users, items = (variable(size, width) for size in graph.shape)
    seeded = {"temperature": 0.2, "generator": torch.Generator().manual_seed(3)}
    return {"interactions": graph, "users": users, "items": items, **seeded, **settings}


def extras(graph):
    weight = (torch.rand(graph.shape[0]) + 0.1).requires_grad_()
    return {"user_weight": weight, "item_bias": variable(graph.shape[1])}


@given(
    seeds,
    patterns,
    batches,
    batches,
    widths,
    st.sampled_from([None, 1, 7, 70]),
    st.sampled_from([0.02, 0.2]),
    st.booleans(),
)
def test_parity(device, seed, pattern, users, items, width, negatives, temperature, weighted):
    torch.manual_seed(seed)
    graph = random_graph(pattern, users, items)
    arguments = problem(graph, width, negatives=negatives, temperature=temperature)
    arguments |= extras(graph) if weighted else {}
    shortest = min(arguments[name].norm(dim=1).min().item() for name in ("users", "items"))
    assert_parity("softmax_loss", device, terms=1 / temperature / min(shortest, 1), **arguments)


@pytest.mark.parametrize("negatives", [None, 45])
def test_groups_that_threads_share(device, threads, negatives):
    graph = random_graph("skewed", 700, 140)
    arguments = problem(graph, 40, negatives=negatives, **extras(graph))
    assert_parity("softmax_loss", device, **arguments)


def test_hubs(device):
    graph = hub_graph().select(torch.tensor([0, 1, 700, 5]))
    for each in (graph, graph.T):
        arguments = problem(each, 8, negatives=2000, **extras(each))
        assert_parity("softmax_loss", device, **arguments)


def test_it_is_the_cross_entropy(backend):
    graph = random_graph("skewed", 30, 20)
    arguments = problem(graph, **extras(graph))
    _, users, items, temperature, _, weight, bias = arguments.values()
    logits = F.normalize(users) @ F.normalize(items).T / temperature + bias
    counts, present = graph.to_torch().to_dense(), graph.degrees() > 0
    losses = F.cross_entropy(logits, F.normalize(counts, p=1), reduction="none")[present]
    assert not present.all()
    expected = losses @ weight[present] / weight[present].sum()
    torch.testing.assert_close(softmax_loss(**arguments), expected)


def test_users_without_weight_are_left_out(device):
    graph = Graph.from_edges([0, 0, 2, 3, 3], [0, 1, 1, 0, 2], (5, 3), [1, -1, 2, 1, 3])
    arguments = problem(graph)
    arguments["users"].detach()[[1, 4]] = torch.nan
    found = run("softmax_loss", device, **arguments)
    kept = {"interactions": graph.select(torch.tensor([2, 3])), "users": arguments["users"][2:4]}
    expected = run("softmax_loss", device, **arguments | kept)
    expected["users"] = F.pad(expected["users"], (0, 0, 2, 1))
    torch.testing.assert_close(found, expected)


def test_a_few_users_among_many_get_a_group_each(device):
    """With all scores equal, an item's bias is pushed by the share of its group's users."""
    graph = Graph.from_edges(torch.arange(8) * 50, torch.zeros(8, dtype=torch.long), (400, 80))
    zeros = {"users": torch.zeros(400, 4), "item_bias": torch.zeros(80, requires_grad=True)}
    found = run("softmax_loss", device, **problem(graph, 4, negatives=10, **zeros))
    assert found["out"].item() == pytest.approx(math.log(10))
    torch.testing.assert_close(found["item_bias"][1:], found["item_bias"][0].expand(79) / -79)


@pytest.mark.parametrize("temperature", [0.001, 0.04])
def test_biases_far_apart(device, temperature):
    graph = random_graph("uniform", 60, 150)
    bias = (torch.randn(150) * 100).requires_grad_()
    arguments = problem(graph, item_bias=bias, negatives=70, temperature=temperature)
    assert_parity("softmax_loss", device, terms=1 / temperature, **arguments)


def test_the_shuffles_come_from_the_run_s_generator(backend):
    arguments = problem(random_graph("uniform", 50, 50), negatives=5, generator=None)
    state, stream = torch.get_rng_state(), randomness.Stream(torch.device("cpu"), own=True)
    with stream.seeded(1):
        first, second = softmax_loss(**arguments), softmax_loss(**arguments)
    with stream.seeded(1):
        assert softmax_loss(**arguments) == first != second
    assert torch.get_rng_state().equal(state)


def test_groups_compile(backend):
    torch.compiler.reset()
    arguments = problem(random_graph("uniform", 50, 50), negatives=5, generator=None)
    compiled = torch.compile(softmax_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    results = []
    for function in (compiled, softmax_loss, reference.softmax_loss):
        torch.manual_seed(1)
        results.append(outcome(function, arguments))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("width", [7, 128])
def test_products_in_16_bits(device, width):
    graph = random_graph("uniform", 150, 201)
    arguments = problem(graph, width, negatives=70, **extras(graph))
    with torch.autocast(device, torch.bfloat16):
        found = run("softmax_loss", device, **arguments)
    assert norm_gap(found, truth("softmax_loss", arguments)) < (1 + 1 / 0.2) / 256


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("width", [64, 192])
def test_neighbours_in_16_bits(isa, width):
    is_edge = torch.rand(90, 5_000) < 0.12
    is_edge[0], is_edge[1] = True, False
    graph = Graph.from_torch(is_edge.float())
    for each in (graph, graph.T):  # a hub on either side
        arguments = problem(each, width, negatives=45, **extras(each))
        with on_backend(isa), torch.autocast("cpu", torch.bfloat16):
            found = run("softmax_loss", "cpu", **arguments)
        assert norm_gap(found, truth("softmax_loss", arguments)) < 1 / 256


@pytest.mark.parametrize("factor", [1, 3])
def test_a_kept_graph_keeps_its_gradients(backend, factor):
    arguments = converted(samples()["softmax_loss"], "cpu")
    loss = softmax_loss(**arguments) * factor
    loss.backward(retain_graph=True)
    once = arguments["users"].grad.clone()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(arguments["users"].grad, 3 * once)


@pytest.mark.parametrize(
    ("name", "value"), [("negatives", 0), ("negatives", 2.5), ("generator", 7)]
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^softmax_loss: {name}"):
        softmax_loss(**samples()["softmax_loss"] | {name: value})


@pytest.mark.parametrize("name", ["native", "torch", "torch_as_gpu"])
def test_the_bias_of_an_item_that_a_million_users_have(name):
    users = torch.arange(10**6)
    graph = Graph.from_edges(users, torch.zeros_like(users), (len(users), 4))
    arguments = problem(graph, 2, item_bias=variable(4))
    with on_backend(name):
        found = run("softmax_loss", "cpu", **arguments)["item_bias"]
    expected = truth("softmax_loss", arguments)["item_bias"]
    assert (found - expected).norm() < 1e-4 * expected.norm()
