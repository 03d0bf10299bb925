"""Seeded calls of every op, on which its back ends are checked and timed."""

import dataclasses
import functools
from typing import Any, Literal

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import ItemTable, Terms, Walk

Arguments = dict[str, Any]
Size = Literal["small", "hubs", "large"]


def normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def all_samples(scale: Size = "small") -> dict[str, Arguments]:
    """Keyword arguments for every op. The differentiable tensors require gradients.

    "small" has awkward sizes. "hubs" has the default recipe's widths, and rows and columns so long
    that a GPU cuts them. "large" has both too, and keeps a GPU busy.
    """
    generator = torch.Generator().manual_seed(0)

    def constant(*shape: int) -> Tensor:
        return normal(shape, generator)

    def variable(*shape: int) -> Tensor:
        return constant(*shape).requires_grad_()

    def size(small: int, hubs: int, large: int) -> int:
        return {"small": small, "hubs": hubs, "large": large}[scale]

    nodes, batch, pairs = size(53, 600, 20_000), size(53, 20, 512), size(70, 20, 4096)
    wide, narrow, contrast = size(33, 192, 192), size(12, 192, 192), size(33, 32, 32)
    layer, intent, part = size(20, 20, 64), size(7, 32, 32), size(5, 16, 16)
    askers, ids = size(53, 600, 2048), torch.arange(nodes, device="cpu")
    ends = torch.randint(nodes - 3, (2, size(300, 900, 250_000)), generator=generator, device="cpu")
    if scale != "small":  # node 1 is linked with nearly all the others
        spokes = torch.stack([ids[:-60], torch.ones_like(ids[:-60])])
        ends = torch.cat([ends, spokes, spokes.flip(0)], dim=1)
    graph = Graph.from_edges(ends[0], ends[1], (nodes, nodes)).normalized()
    seen = graph.select(ids[:batch])
    walk = {"steps": 3, "alpha": 0.4}
    found: dict[str, Arguments] = {
        "propagate": {
            "graph": graph,
            "x": variable(nodes, wide),
            "weight": variable(graph.num_edges),
        },
        "masked_propagate": {
            "graph": graph,
            "keys": variable(nodes, size(9, 192, 192)),
            "x": variable(nodes, wide),
        },
        "intent_aggregate": {
            "graph": graph,
            "x": variable(nodes, layer),
            "w1": variable(3, layer, intent),
            "w2": variable(3, layer, intent),
        },
        "intent_attention": {
            "x": variable(nodes, narrow),
            "prototypes": (constant(narrow, size(70, 64, 64)) / size(1, 8, 8)).requires_grad_(),
        },
        "info_nce": {
            "anchor": variable(pairs, contrast),
            "positive": variable(pairs, contrast),
            "temperature": 0.2,
        },
        "logsumexp_scores": {
            "a": variable(pairs, contrast),
            "b": variable(size(53, 53, 4096), contrast),
            "temperature": 2.0,
        },
        "affinity_walk": {
            "z": variable(batch, 3, intent),
            "temperature": size(1, 1, 4) * 1.0,
            **walk,
        },
        "intra_domain_loss": {
            "online": variable(batch, 3, intent),
            "target": constant(batch, 3, intent),
            "temperature": 0.2,
            "affinity_temperature": 0.5,
            **walk,
        },
        "inter_domain_loss": {
            "decoded": variable(batch, 3, intent),
            "target": constant(batch, 3, intent),
            "log_prior": variable(batch, 3),
            "walk": constant(batch, batch).softmax(dim=-1),
            "temperature": 0.2,
        },
        "topk": {
            "queries": variable(batch, narrow),
            "items": variable(nodes, narrow),
            "k": size(5, 40, 40),
            "exclude": seen,
        },
        "unit": {"v": variable(nodes, wide)},
        "softmax_loss": {
            "interactions": graph.select(ids[:askers]),
            "users": variable(askers, wide),
            "items": variable(nodes, wide),
            "temperature": 0.2,
            "user_weight": constant(askers).abs().requires_grad_(),
            "item_bias": variable(nodes),
        },
        "edge_dot": {"graph": graph, "a": variable(nodes, 4, part), "b": variable(nodes, 4, part)},
        "edge_sum": {"graph": graph, "values": variable(graph.num_edges, 4)},
        "edge_softmax": {"graph": graph, "scores": variable(graph.num_edges, size(3, 4, 4))},
        "routing_weights": {"graph": graph, "logits": variable(graph.num_edges, 4)},
    }
    found["masked_encoder"] = {
        "graph": seen.binary().bipartite().normalized(),
        "tables": (variable(batch, wide), variable(nodes, wide)),
        "prototypes": tuple((constant(wide, 64) / wide).requires_grad_() for _ in range(2)),
        "layers": size(2, 1, 1),
        "rows": ids[:batch] * 2,
    }
    links = dataclasses.replace(Sparse.pattern(graph), weight=constant(graph.num_edges).abs())
    found["sparse_topk"] = {
        "a": links.select(ids[:batch]),
        "b": links,
        "k": size(5, 200, 200),
        "rows": constant(batch).abs(),
        "inner": constant(nodes).abs(),
        "columns": constant(nodes).abs(),
        "skip_diagonal": True,
    }
    model = constant(nodes, wide), constant(nodes) / wide**0.5, ItemTable(constant(nodes, wide))
    found["mixed_topk"] = {
        "terms": Terms(constant(nodes), *model, Walk(links, links, 9.0, scale == "hubs"), links),
        "users": ids[:batch].flip(0),
        "k": size(5, 40, 40),
        "exclude": seen,
        "rows": ids[:batch] - 1,
        "order": ids.roll(7),
    }
    if scale != "small":  # as in training, the items are dealt into groups
        found["softmax_loss"] |= {"negatives": size(0, 60, 2048), "generator": generator}
    if scale == "large":  # their backward passes are torch's on every back end
        for op, name in (("affinity_walk", "z"), ("topk", "queries"), ("topk", "items")):
            found[op][name].requires_grad_(False)
    return found


_kept_samples = functools.cache(all_samples)


def variants(op: str) -> list[Arguments]:
    """Changes to an op's small sample that take its kernels another way. The last has hubs."""
    rows, count = (torch.tensor(value, device="cpu") for value in ([3, 1, 3, 52], 37))
    cold, generator = {"temperature": 0.03}, torch.Generator().manual_seed(3)

    def tables(width: int, *names: str) -> Arguments:
        return {name: normal((53, width), generator).requires_grad_() for name in names}

    changes: dict[str, list[Arguments]] = {
        "propagate": [{"weight": None}, {"rows": rows}],
        "intent_aggregate": [{"rows": rows}],
        "info_nce": [
            {"count": count},
            {"count": count, "reduction": "none", **cold},
            {"count": count, "normalize": False, "exclude_positive": True, "temperature": 4.0},
        ],
        "softmax_loss": [
            {"negatives": 10, "generator": torch.Generator().manual_seed(2)},
            {"user_weight": None, "item_bias": None, **cold},
            tables(16, "users", "items"),
        ],
        "inter_domain_loss": [cold],
        "topk": [tables(33, "queries", "items")],
    }
    return [*changes.get(op, []), _kept_samples("hubs")[op] | smooth(op)]


def smooth(op: str) -> Arguments:
    """Changes to an op's small sample after which no rounding can flip a rectifier."""
    return {"negative_slope": 1.0} if op == "intent_aggregate" else {}
