"""Inputs for the rankings that begin with a pass in small integers."""

import torch

CASES = [
    *("plain", "close scores", "uneven norms", "one large column", "repeated items"),
    *("rising scores", "tiny", "huge", "not finite"),
]


def spoiled(case, queries, items):
    """Tables that a first pass in small integers finds hard."""
    if case == "close scores":
        items = items // 30 + 200 * queries[0].sign()
    elif case == "uneven norms":
        items = items * 2.0 ** torch.randint(-20, 3, (len(items), 1))
    elif case == "one large column":
        queries, items = queries // 100, items // 100
        queries[:, 0], items[:, 1] = 3_000, 3_000
    elif case == "repeated items":
        items = items[torch.randint(60, (len(items),))]
    elif case == "rising scores":
        items = items[(items @ queries[0]).argsort()]
    elif case in ("tiny", "huge"):
        queries, items = (t * 2.0 ** (-60 if case == "tiny" else 45) for t in (queries, items))
    elif case == "not finite":
        items[[70, 2_000], 3], items[900, 0] = torch.nan, torch.inf
        queries[5, 1], queries[100] = torch.nan, 0
    return {"queries": queries, "items": items}
