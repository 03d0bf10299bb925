"""The stand-ins and layers, against what they replace."""

import pytest
import torch
from torch_geometric.nn import LGConv as RealLGConv

from disen_ops import Graph, nn
from disen_ops.compat import LGConv, torch_sparse

from . import graphs, migration, steps
from .race import OURS, Workload
from .rivals import paper
from .workloads import adjacency, timed, variables

pytestmark = pytest.mark.long


def small_graph():
    generator = torch.Generator().manual_seed(0)
    return (
        Graph.from_edges(*torch.randint(100, (2, 500), generator=generator), (100, 100))
        .bipartite()
        .normalized()
    )


def stand_in(kind, graph):
    """Ours, the real one's name, and the real one."""
    (rows, cols), (n, _), weight = graph.edges(), graph.shape, graph.weight
    if kind == "spmm":  # with a fresh index for each call
        real, name = steps.torch_sparse_or_plain()
        ours, theirs = (
            lambda x, m=m: m.spmm(torch.stack([rows, cols]), weight, n, n, x)
            for m in (torch_sparse, real)
        )
        return ours, name, theirs
    if kind == "LGConv":
        index = torch.stack([cols, rows])
        ours, theirs = (
            lambda x, layer=layer: layer(x, index) for layer in (LGConv(), RealLGConv())
        )
        return ours, "PyG", theirs
    return graph.__matmul__, "torch CSR", graph.to_torch().__matmul__


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize(("kind", "goal"), [("spmm", 10), ("LGConv", 10), ("graph @ x", 2.5)])
def test_stand_in(race, kind, goal, small):
    graph = small_graph() if small else adjacency("cpu")
    (ours, name, theirs), x = stand_in(kind, graph), variables("cpu", (graph.shape[0], 32))
    calls = {OURS: timed(ours, x), name: timed(theirs, x)}
    race(Workload(f"{kind}, {graph.num_edges:,} edges", calls, None if small else goal))


@pytest.mark.parametrize(
    "name",
    ["LightConv", "IntentConv", "MaskedPropagation", "IntentAttention", "AffinityWalk", "InfoNCE"],
)
def test_layer_on_a_small_graph(race, name):
    graph = small_graph()
    edges, (x, y, z) = graph.edges(), variables("cpu", (200, 32), (200, 32), (200, 4, 8))
    conv, attention = nn.IntentConv(graph, 32, 8, 4), nn.IntentAttention(32, 128)
    ours, plain, inputs = {
        "LightConv": (nn.LightConv(graph), lambda x: paper.propagate(edges, graph.weight, x), [x]),
        "IntentConv": (
            conv,
            lambda x: paper.intent_aggregate(edges, graph.weight, x, conv.w1, conv.w2),
            [x],
        ),
        "MaskedPropagation": (
            nn.MaskedPropagation(graph),
            lambda *v: paper.masked_propagate(edges, *v),
            [x, y],
        ),
        "IntentAttention": (
            attention,
            lambda x: paper.intent_attention(x, attention.prototypes),
            [x],
        ),
        "AffinityWalk": (
            nn.AffinityWalk(4, 1.0, 0.5),
            lambda z: paper.affinity_walk(z, steps=4, temperature=1.0, alpha=0.5),
            [z],
        ),
        "InfoNCE": (nn.InfoNCE(0.2), lambda *v: paper.info_nce(*v, temperature=0.2), [x, y]),
    }[name]
    backward = name != "AffinityWalk"  # a training target
    count, learned = len(inputs), [*inputs, *ours.parameters()]
    calls = {
        who: timed(lambda *values, layer=layer: layer(*values[:count]), learned, backward)
        for who, layer in ((OURS, ours), ("plain torch", plain))
    }
    race(
        Workload(f"{name}{'' if backward else ', forward'}, {graph.num_edges:,} edges", calls, None)
    )


@pytest.mark.parametrize("topic", migration.TOPICS)
def test_migration(race, topic):
    race(
        Workload(
            f"migration: {topic}",
            migration.pairs(graphs.interactions("lightgcn_gowalla"), 4096)[topic],
            None,
        )
    )
