"""Recall, NDCG and hit rate in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.compat.interactions import ids_of, pattern_of
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.graph import Graph
from disen_ops.graph.arguments import as_tensor
from disen_ops.models.embeddings import Embeddings

_BLOCK_VALUES = 2**21


@torch.no_grad()
def ranking_metrics(
    users: Any,
    items: Any,
    held_out: Any,
    *,
    exclude: Any = None,
    candidates: Any = None,
    k: int | Sequence[int] = 20,
) -> dict[str, float]:
    """Ranks items by inner product, and averages over the users who have a held-out item.

    Equal scores are ranked in a fixed random order of the items.

    Args:
        users, items: [U, D] and [I, D] embeddings.
        held_out: [U, I], as a scipy matrix, a sparse or dense tensor, or a Graph; or [U] ids, one
            item for each user.
        exclude: [U, I], the items that are not ranked: usually the training matrix.
        candidates: [U, C] ids to rank for each user, with -1 for none; or [C], for all users.
            A held-out item that is not among them is a miss.
        k: one cut-off or several.

    Returns:
        "recall@k", "ndcg@k" and "hr@k" for each cut-off.
    """
    cutoffs = np.atleast_1d(k).tolist()
    if not cutoffs or not all(isinstance(n, int) and n > 0 for n in cutoffs):
        raise _error(f"k must be one or more whole numbers above 0, not {k!r}")
    tables = _tables(users, items)
    shape, device = (len(tables.users), len(tables.items)), tables.users.device
    if isinstance(held_out, list | tuple) or getattr(held_out, "ndim", None) == 1:
        ids = ids_of("ranking_metrics: held_out", held_out, shape[1]).to(device)
        if ids.shape != shape[:1]:
            raise _error(f"held_out must have {shape[0]} ids, one a user, not {list(ids.shape)}")
        held_out = Graph.from_edges(torch.arange(shape[0], device=device), ids, shape)
    else:
        held_out = _matrix("held_out", held_out, shape, device)
    if held_out.num_edges == 0:
        raise _error("held_out is empty")
    if exclude is None:
        exclude = Graph.from_edges([], [], shape).to(device)
    ranking = AllItemRanking(held_out, _matrix("exclude", exclude, shape, device), cutoffs)
    if candidates is not None:
        candidates = ids_of("ranking_metrics: candidates", candidates, shape[1], -1).to(device)
        if candidates.shape[:-1] not in ((), shape[:1]) or not candidates.numel():
            raise _error(f"candidates must be [C] or [{shape[0]}, C], not {list(candidates.shape)}")
        ranking = _AmongCandidates(ranking, candidates.expand(shape[0], -1))
    found = ranking(tables)
    found |= {f"hr@{n}": (found[f"recall@{n}"] > 0).double() for n in cutoffs}
    return {name: values.mean().item() for name, values in found.items()}


def _error(rule: str) -> ValueError:
    return ValueError(f"ranking_metrics: {rule}")


def _tables(users: Any, items: Any) -> Embeddings:
    users, items = as_tensor("users", users), as_tensor("items", items)
    if users.dim() != 2 or users.shape[1:] != items.shape[1:]:
        shapes = f"{list(users.shape)} and {list(items.shape)}"
        raise _error(f"users and items must be [U, D] and [I, D], not {shapes}")
    if not (users.isfinite().all() and items.isfinite().all()):
        raise _error("the embeddings hold NaN or infinity")
    dtype = torch.promote_types(torch.promote_types(users.dtype, items.dtype), torch.float32)
    return Embeddings(users.to(dtype), items.to(dtype))


def _matrix(name: str, matrix: Any, shape: tuple[int, int], device: torch.device) -> Graph:
    graph = pattern_of(f"ranking_metrics: {name}", matrix, device)
    if graph.shape != shape:
        raise _error(f"{name} must be [users, items] = {list(shape)}, not {list(graph.shape)}")
    return graph


class _AmongCandidates(AllItemRanking):
    """A repeated negative takes a place each time, as where they are drawn with replacement."""

    def __init__(self, ranking: AllItemRanking, candidates: Tensor) -> None:
        vars(self).update(vars(ranking))
        self.candidates = candidates

    def ranked(self, scorer: Any) -> Tensor:
        size = max(1, _BLOCK_VALUES // (self.candidates.shape[1] * scorer.items.shape[1]))
        return torch.cat([self._best(scorer, users) for users in self.users.split(size)])

    def _best(self, tables: Embeddings, users: Tensor) -> Tensor:
        ids = self.candidates[users]
        ids = ids.gather(1, self.places[ids].argsort(dim=1))  # the order among equal scores
        is_repeat = torch.nn.functional.pad(ids[:, 1:] == ids[:, :-1], (1, 0))
        is_out = (ids < 0) | _has(self.masked, users, ids)
        is_out |= is_repeat & _has(self.held_out, users, ids)
        rows = torch.nn.functional.embedding(ids.clamp(min=0), tables.items)
        scores = (rows @ tables.users[users, :, None])[:, :, 0].masked_fill_(is_out, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : max(self.cutoffs)]
        return ids.masked_fill_(is_out, -1).gather(1, best)


def _has(graph: Graph, users: Tensor, ids: Tensor) -> Tensor:
    rows, edges = graph.row_edges(users)
    starts = torch.arange(len(users), device=ids.device) * graph.shape[1]
    return torch.isin(starts[:, None] + ids, starts[rows] + graph.cols[edges])
