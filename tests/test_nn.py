import copy
import pickle

import pytest
import torch

from disen_ops import Graph, nn, reference
from tests.parity import random_graph, variable

GRAPH = random_graph("skewed", 20, 20)
LAYERS = {
    "LightConv": (lambda: nn.LightConv(GRAPH), lambda m, x: reference.propagate(GRAPH, x)),
    "IntentConv": (
        lambda: nn.IntentConv(GRAPH, 8, 3, 2),
        lambda m, x: reference.intent_aggregate(GRAPH, x, m.w1, m.w2),
    ),
    "MaskedPropagation": (
        lambda: nn.MaskedPropagation(GRAPH),
        lambda m, *xs: reference.masked_propagate(GRAPH, *xs),
    ),
    "IntentAttention": (
        lambda: nn.IntentAttention(8, 5),
        lambda m, x: reference.intent_attention(x, m.prototypes),
    ),
    "AffinityWalk": (
        lambda: nn.AffinityWalk(3, 1.0, 0.5),
        lambda m, z: reference.affinity_walk(z, steps=3, temperature=1.0, alpha=0.5),
    ),
    "InfoNCE": (
        lambda: nn.InfoNCE(0.5, "none"),
        lambda m, *xs: reference.info_nce(*xs, temperature=0.5, reduction="none"),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_its_op_and_survives_copying(name):
    make, expected = LAYERS[name]
    shape = (20, 2, 4) if name == "AffinityWalk" else (20, 8)
    layer, inputs = (
        make(),
        [variable(*shape) for _ in range(1 + (name in ("MaskedPropagation", "InfoNCE")))],
    )
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        torch.testing.assert_close(same(*inputs), expected(layer, *inputs))


def test_a_held_graph_moves_but_is_never_cast_or_saved():
    model = torch.nn.Sequential(nn.LightConv(GRAPH)).half().to("meta")
    assert (model[0].graph.device.type, model[0].graph.weight.dtype) == ("meta", torch.float32)
    assert not model.state_dict()


def test_edge_dropout():
    layer = nn.LightConv(Graph.from_edges(range(20_000), range(20_000), (20_000, 20_000)), 0.25)
    x = torch.ones(20_000, 1, requires_grad=True)
    out = layer(x)
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(layer(x), out)
    assert torch.equal(layer.eval()(x), x)
