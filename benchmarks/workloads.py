"""Each op's workload: its inputs, its rivals and its goal."""

import functools
from importlib.util import find_spec

import torch
import torch.nn.functional as F

import disen_ops
from disen_ops import nn, reference
from disen_ops.backends.torch.csr import Csr
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import ItemTable, Terms, Walk
from disen_ops.ops.mixed_topk import mixed_topk
from disen_ops.ops.sparse_topk import sparse_topk

from . import graphs
from .race import OURS, Workload, with_gradients
from .rivals import expert, expert_routing, paper

WALK = {"steps": 4, "alpha": 0.5}
WALK_TEMPERATURE = 0.25  # on these inputs the walk's mean diagonal is below 0.5
SMALL = 1000  # rows, up to which the paper's way may be the fastest, and so always runs
GOWALLA = "lightgcn_gowalla"


def variables(device, *shapes, scale=1.0):
    torch.manual_seed(0)
    return [(scale * torch.randn(shape)).to(device).requires_grad_() for shape in shapes]


def contenders(op, inputs, *, graph=None, slow_rivals=True, backward=True, **settings):
    """Ours and expert torch on the same inputs; and the paper's way, eager and compiled."""
    lead = () if graph is None else (graph,)
    functions = {OURS: functools.partial(getattr(disen_ops, op), *lead)}
    edges = () if graph is None else (graph.edges(), graph.weight)[: 1 + (op != "masked_propagate")]
    if slow_rivals or len(inputs[0]) <= SMALL:
        functions["paper style"] = functools.partial(getattr(paper, op), *edges)
    if slow_rivals == "compiled":
        torch.compiler.reset()
        functions["compiled"] = functools.partial(
            torch.compile(getattr(paper, op), dynamic=False), *edges
        )
    calls = {name: timed(f, inputs, backward, **settings) for name, f in functions.items()}
    return calls | experts(op, calls[OURS], inputs[0].device.type)


def experts(op, ours, device):
    """Our own call, on the torch back end."""
    calls = {expert.EXPERT: expert.back_end()(ours)}
    if op not in ("info_nce", "logsumexp_scores", "softmax_loss", "inter_domain_loss", "topk"):
        calls[expert.CORNERS] = expert.cutting_corners(device)(ours)
    return calls


def timed(function, inputs, backward=True, **settings):
    if not backward:
        constants = [value.detach() for value in inputs]
        return lambda: [function(*constants, **settings)]
    learned = [value for value in inputs if value.requires_grad]
    return with_gradients(lambda *_: function(*inputs, **settings), *learned)


def adjacency(device, data=GOWALLA):
    return graphs.interactions(data).bipartite().normalized().to(device)


def _on(data):
    return "" if data == GOWALLA else f", {data} graph"


def propagate(device="cpu", dim=32, backward=True, data=GOWALLA, slow_rivals="compiled"):
    graph = adjacency(device, data)
    inputs = variables(device, (graph.shape[0], dim))
    calls = contenders("propagate", inputs, graph=graph, backward=backward, slow_rivals=slow_rivals)
    for name, product in expert.bare_products(graph).items():
        calls[name] = timed(product, inputs, backward)
    if backward and slow_rivals and find_spec("torch_geometric"):
        from torch_geometric.nn import LGConv

        index, layer = torch.stack(graph.edges()[::-1]), LGConv(normalize=False)
        calls["PyG"] = timed(lambda x: layer(x, index, graph.weight), inputs)
    name = f"propagate{'' if backward else ', forward'}, D {dim}{_on(data)}"
    streamed = (1 + backward) * (2 * inputs[0].nbytes + 8 * graph.num_edges)
    return Workload(name, calls, 1, None, device, streamed)


def propagate_intents(device="cpu", intents=4, width=8, data=GOWALLA):
    graph = adjacency(device, data)
    inputs = variables(device, (graph.shape[0], intents, width), (graph.num_edges, intents))
    ours = timed(functools.partial(disen_ops.propagate, graph), inputs)
    calls = {OURS: ours, **experts("propagate", ours, device)}
    calls[expert.BARE] = timed(expert.bare_intents(graph), inputs)
    name = f"propagate per intent, K {intents}, d {width}{_on(data)}"
    streamed = 5 * inputs[0].nbytes + 3 * inputs[1].nbytes + 12 * graph.num_edges
    return Workload(name, calls, 2, None, device, streamed)


def _edge_op(op, graph, inputs, name, device, **sizes):
    ours = timed(functools.partial(getattr(disen_ops, op), graph), inputs)
    literal = timed(functools.partial(getattr(paper, op), graph.edges()), inputs, **sizes)
    calls = {OURS: ours, "paper style": literal, **experts(op, ours, device)}
    return Workload(f"{op}, {name}", calls, 2, None, device)


def edge_dot(device="cpu", intents=4, width=16, data=GOWALLA):
    graph = adjacency(device, data)
    inputs = variables(device, *[(graph.shape[0], intents, width)] * 2)
    return _edge_op("edge_dot", graph, inputs, f"K {intents}, d {width}{_on(data)}", device)


def edge_sum(device="cpu", intents=4, data=GOWALLA, op="edge_sum"):
    graph = adjacency(device, data)
    inputs = variables(device, (graph.num_edges, intents))
    return _edge_op(op, graph, inputs, f"K {intents}{_on(data)}", device, rows=graph.shape[0])


def edge_softmax(device="cpu", intents=4, data=GOWALLA):
    return edge_sum(device, intents, data, "edge_softmax")


def intent_routing(device="cpu", intents=4, width=16, data=GOWALLA, slow_rivals=True):
    graph = adjacency(device, data)
    inputs, edges = variables(device, (graph.shape[0], intents, width)), graph.edges()
    ours = timed(nn.IntentRouting(graph, intents), inputs)
    calls = {OURS: ours, **experts("intent_routing", ours, device)}
    calls["torch by intent"] = timed(expert_routing.IntentRouting(graph, 2), inputs)
    if slow_rivals:
        calls["paper style"] = timed(lambda x: paper.intent_routing(edges, x)[0], inputs)
    return Workload(f"IntentRouting, K {intents}, d {width}{_on(data)}", calls, 3, None, device)


def softmax_loss(device="cpu", dim=128, negatives=512, present=None, data=GOWALLA):
    """With `present`, only that many users have edges. Every call draws the same shuffles."""
    graph = graphs.interactions(data)
    graph = (graph.filtered(graph.edges()[0] < present) if present else graph).to(device)
    inputs = variables(device, *((size, dim) for size in graph.shape), graph.shape[1:])
    settings = {"temperature": 0.15, "user_weight": graph.degrees() ** 0.8}
    generator = torch.Generator(device)
    mean_of = expert.bare_products(graph.normalized("row"), Csr)["embedding_bag"]

    def fused(users, items, bias):
        draws = {"negatives": negatives, "generator": generator.manual_seed(0)}
        return disen_ops.softmax_loss(graph, users, items, item_bias=bias, **draws, **settings)

    def by_group(*tables):
        users, items, count = reference.shuffles(graph, negatives, generator.manual_seed(0))
        users = users[graph.degrees()[users] > 0]
        groups = [(users[group::count], items[group::count]) for group in range(count)]
        return paper.softmax_loss(mean_of, groups, *tables, **settings)

    ours = timed(fused, inputs)
    calls = {OURS: ours, "paper style": timed(by_group, inputs)}
    calls |= experts("softmax_loss", ours, device)
    name = f"softmax_loss, D {dim}, {negatives} negatives{_on(data)}"
    name += f", {present} users" if present else ""
    flops = 6 * (present or graph.shape[0]) * negatives * dim
    return Workload(name, calls, 2.5, flops, device)


def masked_propagate(device="cpu", dim=32, data=GOWALLA, slow_rivals="compiled"):
    graph = adjacency(device, data)
    inputs = variables(device, *[(graph.shape[0], dim)] * 2)
    calls = contenders("masked_propagate", inputs, graph=graph, slow_rivals=slow_rivals)
    calls[expert.BARE] = timed(expert.bare_masked(graph), inputs)
    streamed = 8 * inputs[0].nbytes + 16 * graph.num_edges
    return Workload(f"masked_propagate, D {dim}{_on(data)}", calls, 2.5, None, device, streamed)


def intent_aggregate(device="cpu", dim=128, intents=4, data=GOWALLA, slow_rivals="compiled"):
    graph = adjacency(device, data)
    nodes, weights = graph.shape[0], (intents, dim, dim // intents)
    inputs = variables(device, (nodes, dim), weights, weights, scale=0.1)
    calls = contenders("intent_aggregate", inputs, graph=graph, slow_rivals=slow_rivals)
    flops = 12 * nodes * inputs[1].numel()
    return Workload(f"intent_aggregate, D {dim}, K {intents}{_on(data)}", calls, 2.5, flops, device)


def intent_attention(device="cpu", nodes=70_839, dim=32, intents=128, slow_rivals="compiled"):
    inputs = variables(device, (nodes, dim), (dim, intents), scale=0.5)
    calls = contenders("intent_attention", inputs, slow_rivals=slow_rivals)
    calls["SDPA"] = timed(expert.intent_attention_sdpa, inputs)
    name = f"intent_attention, N {nodes}, D {dim}, K {intents}"
    return Workload(name, calls, 3, 14 * nodes * dim * intents, device)


def info_nce(device="cpu", rows=8192, dim=32, slow_rivals="compiled"):
    inputs = variables(device, (rows, dim), (rows, dim))
    calls = contenders("info_nce", inputs, slow_rivals=slow_rivals, temperature=0.2)
    calls["SDPA"] = timed(expert.info_nce_sdpa, inputs, temperature=0.2)
    return Workload(f"info_nce, B {rows}, D {dim}", calls, 3, 6 * rows * rows * dim, device)


def logsumexp_scores(device="cpu", rows=2048, others=40_981, dim=64, slow_rivals=True):
    inputs = variables(device, (rows, dim), (others, dim), scale=dim**-0.5)
    calls = contenders("logsumexp_scores", inputs, slow_rivals=slow_rivals, temperature=0.2)
    name = f"logsumexp_scores, {rows} x {others}, D {dim}"
    return Workload(name, calls, 2, 8 * rows * others * dim, device)


def info_nce_bf16(rows=8192, dim=32):
    inputs = variables("cpu", (rows, dim), (rows, dim))
    functions = {
        OURS: torch.autocast("cpu", torch.bfloat16)(disen_ops.info_nce),
        "our float32": disen_ops.info_nce,
        "expert torch in bfloat16": expert.info_nce_bf16,
    }
    calls = {name: timed(f, inputs, temperature=0.2) for name, f in functions.items()}
    return Workload(f"info_nce under autocast, B {rows}, D {dim}", calls, 1.5, tolerance=0.01)


def info_nce_moments(rows=8192, dim=32):
    inputs = variables("cpu", (rows, dim), (rows, dim))
    functions = {
        OURS: functools.partial(disen_ops.info_nce, method="moments"),
        "our exact": disen_ops.info_nce,
        "plain torch": functools.partial(reference.info_nce, method="moments"),
    }
    calls = {name: timed(f, inputs, temperature=1.0) for name, f in functions.items()}
    return Workload(f"info_nce by moments, B {rows}, D {dim}", calls, None, tolerance=0.01)


def affinity_walk(device="cpu", rows=1024, intents=4, width=32, slow_rivals="compiled"):
    inputs = [reference.unit(*variables(device, (rows, intents, width)))]
    settings = {"temperature": WALK_TEMPERATURE, **WALK}
    calls = contenders("affinity_walk", inputs, backward=False, slow_rivals=slow_rivals, **settings)
    flops = intents * rows * rows * (2 * rows + width)  # half of two squarings and of the distances
    return Workload(
        f"affinity_walk, forward, B {rows}, K {intents}, d {width}", calls, 3, flops, device
    )


def intra_domain_loss(device="cpu", rows=1024, intents=4, width=32, slow_rivals="compiled"):
    online, target = variables(device, *[(rows, intents, width)] * 2)
    settings = {"temperature": 0.2, "affinity_temperature": WALK_TEMPERATURE, **WALK}
    calls = contenders(
        "intra_domain_loss", [online, target.detach()], slow_rivals=slow_rivals, **settings
    )
    flops = 13 * intents * rows * rows * width  # six products, and half of the distances
    return Workload(
        f"intra_domain_loss, B {rows}, K {intents}, d {width}", calls, 2.5, flops, device
    )


def inter_domain_loss(device="cpu", rows=1024, intents=4, width=32, slow_rivals="compiled"):
    decoded, target, prior, walk = variables(
        device, *[(rows, intents, width)] * 2, (rows, intents), (rows, rows)
    )
    log_prior = F.log_softmax(prior.detach(), dim=1).requires_grad_()
    inputs = [decoded, target.detach(), log_prior, walk.detach().softmax(dim=1)]
    calls = contenders("inter_domain_loss", inputs, slow_rivals=slow_rivals, temperature=0.2)
    flops = 4 * intents * rows * rows * width
    return Workload(
        f"inter_domain_loss, B {rows}, K {intents}, d {width}", calls, 2.5, flops, device
    )


def topk(device="cpu", queries=4096, items=40_981, dim=32, k=40, slow_rivals=True):
    tables = [table.detach() for table in variables(device, (queries, dim), (items, dim))]
    functions = {OURS: disen_ops.topk, expert.CORNERS: expert.bare_topk}
    if slow_rivals or queries <= SMALL:
        functions["paper style"] = paper.topk
    calls = {name: lambda f=function: [f(*tables, k)[0]] for name, function in functions.items()}
    calls |= experts("topk", calls[OURS], device)
    if device == "cpu" and find_spec("faiss") and find_spec("implicit"):
        import faiss
        from implicit.cpu.topk import topk as implicit_topk
        from threadpoolctl import ThreadpoolController

        faiss.omp_set_num_threads(threads := torch.get_num_threads())
        query, item = (table.numpy() for table in tables)
        calls["faiss"] = lambda: [
            torch.from_numpy(faiss.knn(query, item, k, faiss.METRIC_INNER_PRODUCT)[0])
        ]
        blas = ThreadpoolController().select(internal_api="openblas")

        def with_implicit():
            with blas.limit(limits=1):  # as its documentation asks: it has threads of its own
                return [torch.from_numpy(implicit_topk(item, query, k, num_threads=threads)[1])]

        calls["implicit"] = with_implicit
    name = f"topk, {queries} x {items}, D {dim}, k {k}"
    return Workload(name, calls, 3, 2 * queries * items * dim, device)


def _nearest_items(graph, k):
    """By shared users. The scales leave no ties."""
    by_user, by_item = (v.detach().exp() for v in variables(graph.device, *zip(graph.shape)))
    pair = Sparse.pattern(graph.T), Sparse.pattern(graph)
    return lambda: sparse_topk(*pair, k, inner=by_user, columns=by_item, skip_diagonal=True)


def neighbours(device="cpu", k=200, data="rlmrec_amazon"):
    nearest = _nearest_items(graphs.interactions(data).to(device), k)

    def ours():  # a row's entries have no order, so the rows' sums are compared
        found = nearest()
        return [torch.segment_reduce(found.values, "sum", offsets=found.offsets)]

    calls = {OURS: ours, expert.EXPERT: expert.back_end()(ours)}
    return Workload(f"sparse_topk, k {k}{_on(data)}", calls, 2, None, device)


def blend(device="cpu", users=2048, dim=192, k=40, data=GOWALLA):
    graph = graphs.interactions(data).to(device)
    height, width = graph.shape
    tables = variables(device, (width,), (height, dim), (height,), (width, dim), scale=0.3)
    bias, queries, scale, items = (table.detach() for table in tables)
    walk = Walk(Sparse.pattern(graph), _nearest_items(graph, 200)(), 9.0)
    terms = Terms(bias, queries, scale, ItemTable(items), walk)
    ids = torch.arange(users, device=device)

    def ours():
        return mixed_topk(terms, ids, k, graph, ids)[:1]

    calls = {OURS: ours, expert.EXPERT: expert.back_end()(ours)}
    name = f"mixed_topk, {users} x {width}, D {dim}, k {k}{_on(data)}"
    return Workload(name, calls, 2, 2 * users * width * dim, device)
