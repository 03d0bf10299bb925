"""The before-and-after snippets of docs/migration.md, run from the page itself."""

import re
from pathlib import Path

import torch

from disen_ops.compat import accelerate

from .race import OURS, with_gradients
from .steps import torch_sparse_or_plain

PAGE = Path(__file__).parents[1] / "docs/migration.md"
TOPICS = "mask", "sslrec", "edge dropout", "edge dropout, unchanged code", "recbole", "evaluation"


def snippets():
    """The page's functions, by name."""
    names = {"torch_sparse": torch_sparse_or_plain()[0]}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if "def " in block:
            exec(block, names)
    return names


def pairs(interactions, rows):
    """For each topic, calls of the snippet before and after, on a graph and `rows` rows."""
    names, graph = snippets(), interactions.bipartite().normalized()
    torch.manual_seed(0)
    x, keys = (torch.randn(graph.shape[0], 32).requires_grad_() for _ in range(2))
    a, b = (torch.randn(rows, 32).requires_grad_() for _ in range(2))
    edges, coo, users = graph.edges(), graph.to_torch(torch.sparse_coo), torch.arange(rows // 2)
    tables, seen = x.detach().split(interactions.shape), interactions.select(users)
    seen_edges, held = seen.edges(), names["recbole_after"](coo)

    def with_dropout(side, matrix):
        def encode(embeddings):
            torch.manual_seed(0)
            return names["lightgcn"](names[f"dropout_{side}"](matrix, 0.5), embeddings, 3)

        return with_gradients(encode, x)

    dropped = with_dropout("before", coo)

    def accelerated():
        with accelerate():
            return dropped()

    calls = {
        "mask": (
            with_gradients(lambda *v: names["mask_before"](*edges, *v), keys, x),
            with_gradients(lambda *v: names["mask_after"](graph, *v), keys, x),
        ),
        "sslrec": [
            with_gradients(lambda *v, s=s: names[f"sslrec_{s}"](*v, v[1], 0.2), a, b)
            for s in ("before", "after")
        ],
        "edge dropout": (dropped, with_dropout("after", graph)),
        "edge dropout, unchanged code": (dropped, accelerated),
        "recbole": (
            with_gradients(lambda e: names["lightgcn"](coo, e, 3), x),
            with_gradients(lambda e: names["lightgcn"](held, e, 3), x),
        ),
        "evaluation": (
            lambda: [names["rank_before"](tables[0][users], tables[1], seen_edges, 20)[0]],
            lambda: [names["rank_after"](tables[0][users], tables[1], seen, 20)[0]],
        ),
    }
    return {topic: {OURS: after, "before": before} for topic, (before, after) in calls.items()}
