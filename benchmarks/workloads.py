"""Each op's workload: its inputs, its rivals and its goal."""

import functools
from importlib.util import find_spec

import torch
import torch.nn.functional as F

import disen_ops
from disen_ops import reference

from . import graphs
from .race import OURS, Workload, with_gradients
from .rivals import expert_dense, expert_sparse, paper

WALK = {"steps": 4, "alpha": 0.5}
WALK_TEMPERATURE = 0.25  # on these inputs the walk's mean diagonal is below 0.5


def variables(device, *shapes, scale=1.0):
    torch.manual_seed(0)
    return [(scale * torch.randn(shape)).to(device).requires_grad_() for shape in shapes]


def contenders(op, inputs, *, graph=None, expert=None, compiled=True, backward=True, **settings):
    """Ours, the paper's way eager and compiled, and expert torch, on the same inputs."""
    lead = () if graph is None else (graph,)
    edges = () if graph is None else (graph.edges(), graph.weight)[: 1 + (op != "masked_propagate")]
    experts = expert_dense if graph is None else expert_sparse
    functions = {
        OURS: functools.partial(getattr(disen_ops, op), *lead),
        "paper style": functools.partial(getattr(paper, op), *edges),
        "expert torch": functools.partial(expert or getattr(experts, op), *lead),
    }
    if compiled:
        torch.compiler.reset()
        functions["compiled"] = functools.partial(
            torch.compile(getattr(paper, op), dynamic=False), *edges
        )
    return {
        name: timed(function, inputs, backward, **settings) for name, function in functions.items()
    }


def timed(function, inputs, backward=True, **settings):
    if not backward:
        constants = [value.detach() for value in inputs]
        return lambda: [function(*constants, **settings)]
    learned = [value for value in inputs if value.requires_grad]
    return with_gradients(lambda *_: function(*inputs, **settings), *learned)


def adjacency(device):
    return graphs.interactions("lightgcn_gowalla").bipartite().normalized().to(device)


def propagate(device="cpu", dim=32, backward=True, compiled=True):
    graph = adjacency(device)
    inputs = variables(device, (graph.shape[0], dim))
    calls = contenders("propagate", inputs, graph=graph, backward=backward, compiled=compiled)
    calls["torch CSR"] = timed(
        functools.partial(expert_sparse.propagate_csr, graph), inputs, backward
    )
    if backward and find_spec("torch_geometric"):
        from torch_geometric.nn import LGConv

        index, layer = torch.stack(graph.edges()[::-1]), LGConv(normalize=False)
        calls["PyG"] = timed(lambda x: layer(x, index, graph.weight), inputs)
    name = f"propagate{'' if backward else ', forward'}, D {dim}"
    return Workload(name, calls, 1, device=device)


def propagate_intents(device="cpu", intents=4, width=8):
    graph = adjacency(device)
    inputs = variables(device, (graph.shape[0], intents, width), (graph.num_edges, intents))
    calls = {
        OURS: timed(functools.partial(disen_ops.propagate, graph), inputs),
        "expert torch": timed(functools.partial(expert_sparse.propagate_intents, graph), inputs),
    }
    return Workload(f"propagate per intent, K {intents}, d {width}", calls, 2, device=device)


def masked_propagate(device="cpu", dim=32, compiled=True):
    graph = adjacency(device)
    inputs = variables(device, *[(graph.shape[0], dim)] * 2)
    calls = contenders("masked_propagate", inputs, graph=graph, compiled=compiled)
    return Workload(f"masked_propagate, D {dim}", calls, 2.5, device=device)


def intent_aggregate(device="cpu", dim=128, intents=4, compiled=True):
    graph = adjacency(device)
    nodes, weights = graph.shape[0], (intents, dim, dim // intents)
    inputs = variables(device, (nodes, dim), weights, weights, scale=0.1)
    calls = contenders("intent_aggregate", inputs, graph=graph, compiled=compiled)
    flops = 12 * nodes * inputs[1].numel()
    return Workload(f"intent_aggregate, D {dim}, K {intents}", calls, 2.5, flops, device)


def intent_attention(device="cpu", nodes=70_839, dim=32, intents=128, compiled=True):
    inputs = variables(device, (nodes, dim), (dim, intents), scale=0.5)
    calls = contenders("intent_attention", inputs, compiled=compiled)
    calls["SDPA"] = timed(expert_dense.intent_attention_sdpa, inputs)
    name = f"intent_attention, N {nodes}, D {dim}, K {intents}"
    return Workload(name, calls, 3, 14 * nodes * dim * intents, device)


def info_nce(device="cpu", rows=8192, dim=32, compiled=True):
    inputs = variables(device, (rows, dim), (rows, dim))
    calls = contenders("info_nce", inputs, compiled=compiled, temperature=0.2)
    return Workload(f"info_nce, B {rows}, D {dim}", calls, 3, 6 * rows * rows * dim, device)


def affinity_walk(device="cpu", rows=1024, intents=4, compiled=True):
    inputs = [reference.unit(*variables(device, (rows, intents, 32)))]
    settings = {"temperature": WALK_TEMPERATURE, **WALK}
    calls = contenders("affinity_walk", inputs, backward=False, compiled=compiled, **settings)
    flops = intents * rows * rows * (2 * rows + 32)  # half of two squarings and of the distances
    return Workload(f"affinity_walk, forward, B {rows}, K {intents}", calls, 3, flops, device)


def intra_domain_loss(device="cpu", rows=1024, intents=4, compiled=True):
    online, target = variables(device, *[(rows, intents, 32)] * 2)
    settings = {"temperature": 0.2, "affinity_temperature": WALK_TEMPERATURE, **WALK}
    calls = contenders(
        "intra_domain_loss", [online, target.detach()], compiled=compiled, **settings
    )
    flops = 13 * intents * rows * rows * 32  # six products, and half of the distances
    return Workload(f"intra_domain_loss, B {rows}, K {intents}", calls, 2.5, flops, device)


def inter_domain_loss(device="cpu", rows=1024, intents=4, compiled=True):
    decoded, target, prior, walk = variables(
        device, *[(rows, intents, 32)] * 2, (rows, intents), (rows, rows)
    )
    log_prior = F.log_softmax(prior.detach(), dim=1).requires_grad_()
    inputs = [decoded, target.detach(), log_prior, walk.detach().softmax(dim=1)]
    calls = contenders("inter_domain_loss", inputs, compiled=compiled, temperature=0.2)
    flops = 4 * intents * rows * rows * 32
    return Workload(f"inter_domain_loss, B {rows}, K {intents}", calls, 2.5, flops, device)


def topk(device="cpu", queries=4096, items=40_981, dim=32, k=40):
    tables = [table.detach() for table in variables(device, (queries, dim), (items, dim))]
    functions = {OURS: disen_ops.topk, "paper style": paper.topk, "expert torch": expert_dense.topk}
    calls = {name: lambda f=function: [f(*tables, k)[0]] for name, function in functions.items()}
    if device == "cpu" and find_spec("faiss") and find_spec("implicit"):
        import faiss
        from implicit.cpu.topk import topk as implicit_topk
        from threadpoolctl import ThreadpoolController

        query, item = (table.numpy() for table in tables)
        calls["faiss"] = lambda: [
            torch.from_numpy(faiss.knn(query, item, k, faiss.METRIC_INNER_PRODUCT)[0])
        ]
        blas = ThreadpoolController().select(internal_api="openblas")

        def with_implicit():
            with blas.limit(limits=1):  # as its documentation asks: it has threads of its own
                return [torch.from_numpy(implicit_topk(item, query, k)[1])]

        calls["implicit"] = with_implicit
    name = f"topk, {queries} x {items}, D {dim}, k {k}"
    return Workload(name, calls, 3, 2 * queries * items * dim, device)
