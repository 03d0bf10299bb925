import itertools

import pytest
import torch
import torch.nn.functional as F

import disen_ops
from benchmarks.rivals import expert_routing, paper
from disen_ops import Graph, nn
from disen_ops.backends.selfcheck import converted, gap, outcome
from disen_ops.models import DGCF, DGCFConfig
from disen_ops.models.dgcf import distance_correlation
from tests.parity import random_graph, variable
from tests.samples import FILMS


@pytest.fixture
def graph():
    return random_graph("skewed", 30, 20).bipartite()


@pytest.mark.parametrize(("intents", "iterations"), [(1, 2), (3, 1), (4, 2), (4, 3)])
def test_routing_matches_the_literal_version(device, graph, intents, iterations):
    def literal(x):
        return paper.intent_routing(graph.edges(), x, iterations=iterations)[0]

    arguments = {"x": variable(50, intents, 6)}
    layer = nn.IntentRouting(graph, intents, iterations).to(device)
    expected = outcome(literal, converted(arguments, "cpu", torch.float64))
    assert gap(outcome(layer, converted(arguments, device)), expected) < 1e-5


def test_the_expert_rival_matches_too(graph):
    arguments, rival = {"x": variable(50, 4, 6)}, expert_routing.IntentRouting(graph, 3)
    assert gap(outcome(rival, arguments), outcome(nn.IntentRouting(graph, 4, 3), arguments)) < 1e-5


def test_the_paper_s_equations_on_dense_matrices(graph):
    x = torch.randn(2, 50, 3, dtype=torch.float64)
    linked = graph.binary().to_torch(torch.sparse_coo).to_dense()
    logits = torch.zeros(2, 50, 50, dtype=torch.float64)
    for _ in range(2):
        shares = logits.softmax(dim=0) * linked
        root = shares.sum(dim=2, keepdim=True).rsqrt().nan_to_num(posinf=0)
        out = (root * shares * root.mT) @ x
        logits = logits + out @ x.tanh().mT
    found = nn.IntentRouting(graph, 2, normalize=False).route(x.transpose(0, 1).flatten(1))
    expected = out.transpose(0, 1).flatten(1), logits.permute(1, 2, 0)[graph.edges()]
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


def test_routing_keeps_nothing_wider_than_the_logits(backend):
    graph, sizes = Graph.from_edges(*torch.randint(99, (2, 5000)), (99, 99)).bipartite(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: 0):
        nn.IntentRouting(graph, 4, 3)(variable(198, 64))
    assert max(sizes) == 4 * graph.num_edges


def test_routing_compiles(backend, graph):
    torch.compiler.reset()
    layer, arguments = nn.IntentRouting(graph, 4, 3), {"x": variable(50, 8)}
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, arguments), outcome(layer, arguments))


def test_bad_arguments(graph):
    layer = nn.IntentRouting(graph)
    for call, rule in (
        (lambda: nn.IntentRouting(random_graph("uniform", 9, 9)), "graph must be symmetric"),
        (lambda: nn.IntentRouting(graph, iterations=0), "iterations must be 1 or more"),
        (lambda: layer(torch.ones(50, 6)), r"x must be \[N, 4 d\]"),
        (lambda: layer(torch.ones(50, 8), torch.ones(3, 4)), "logits must be"),
        (lambda: DGCFConfig(dim=10), "dim must be a multiple of intents"),
    ):
        with pytest.raises(ValueError, match=rule):
            call()


def test_layers_hand_their_logits_on():
    model = DGCF(random_graph("uniform", 30, 20), DGCFConfig(dim=8, layers=3))
    layers, logits = [model.embedding.view(50, 4, 2)], None
    for _ in range(3):
        out, logits = paper.intent_routing(model.routing.graph.edges(), layers[-1], logits, True)
        layers.append(out)
    torch.testing.assert_close(model.encode(), torch.stack(layers).mean(dim=0).flatten(1))


def test_distance_correlation():
    z = torch.randn(40, 3, 5, dtype=torch.float64)
    centring = torch.eye(40, dtype=torch.float64) - 1 / 40
    centred = [(centring @ torch.cdist(x, x) @ centring).flatten() for x in z.unbind(1)]
    pairs = [F.cosine_similarity(a, b, dim=0).sqrt() for a, b in itertools.combinations(centred, 2)]
    assert distance_correlation(z).item() == pytest.approx(sum(pairs).item() / 3, rel=1e-4)
    assert distance_correlation(torch.stack([z[:, 0], 1 - 3 * z[:, 0]], dim=1)) > 0.9999
    assert distance_correlation(z[:, :1]) == 0


def test_it_trains_and_reopens(tmp_path):
    run = disen_ops.fit(FILMS, model="dgcf", dim=16, epochs=12, patience=0, out=tmp_path)
    first, last = (epoch["loss"] for epoch in (run.history[0], run.history[-1]))
    assert set(last) == {"bpr", "embedding", "independence"}
    assert last["bpr"] < first["bpr"]
    assert disen_ops.load(tmp_path).model.encode().equal(run.model.encode())
