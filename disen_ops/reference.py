"""Every op in plain torch: the specification, the tests' oracle, and the back end for float64
and for `torch.func`.

Each function has the signature of its twin in `disen_ops`, which documents it and checks its
arguments. These are written to be read, and do keep [E, D] tensors and whole score matrices.
"""

from collections.abc import Callable, Sequence
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops import randomness
from disen_ops.common import transforms
from disen_ops.common.precision import full_precision, summing_dtype
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import Terms

Reduction = Literal["mean", "sum", "none"]
Method = Literal["exact", "moments"]
Views = dict[str, Tensor]


def unit(v: Tensor) -> Tensor:
    """`v / |v|` over the last axis. Below a norm of 1e-12, its value and its gradient are 0."""
    v = v.to(summing_dtype(v.dtype))
    square = v.square().sum(dim=-1, keepdim=True)
    tiny = square < 1e-24
    return v * square.masked_fill(tiny, 1).rsqrt().masked_fill(tiny, 0)


def _mean(terms: Tensor) -> Tensor:
    return terms.sum() / max(terms.numel(), 1)


def _distances(z: Tensor) -> Tensor:
    """[K, B, B] from [K, B, d]. At a distance of 0 the derivative is 0."""
    if transforms.in_forward_mode():  # which cdist lacks
        return cast(Tensor, torch.linalg.vector_norm(z[:, :, None] - z[:, None], dim=-1))
    return torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist")


def _intent_log_softmax(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """[K, B, B]: each intent's log softmax over the keys."""
    cosines = torch.einsum("ikd,jkd->kij", unit(queries), unit(keys))
    return (cosines / temperature).log_softmax(dim=-1)


@full_precision()
def propagate(
    graph: Graph, x: Tensor, weight: Tensor | None = None, *, rows: Tensor | None = None
) -> Tensor:
    heads, tails = graph.edges()
    weight = graph.weight.to(x.dtype) if weight is None else weight
    weight = weight.reshape(*weight.shape, *[1] * (x.dim() - weight.dim()))
    messages = weight * x.index_select(0, tails)
    out = x.new_zeros(graph.shape[0], *x.shape[1:]).index_add(0, heads, messages)
    return out if rows is None else out.index_select(0, rows)


@full_precision()
def edge_dot(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    heads, tails = graph.edges()
    return (a.index_select(0, heads) * b.index_select(0, tails)).sum(dim=-1)


@full_precision()
def edge_sum(graph: Graph, values: Tensor) -> Tensor:
    zeros = values.new_zeros((graph.shape[0], *values.shape[1:]))
    return zeros.index_add(0, graph.edges()[0], values)


@full_precision()
def edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    heads = graph.edges()[0]
    places = heads.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    tops = scores.new_full((graph.shape[0], *scores.shape[1:]), torch.finfo(scores.dtype).min)
    terms = (scores - tops.detach().scatter_reduce(0, places, scores.detach(), "amax")[heads]).exp()
    totals = edge_sum(graph, terms)
    return terms / totals.masked_fill(totals == 0, 1).index_select(0, heads)


@full_precision()
def routing_weights(graph: Graph, logits: Tensor) -> Tensor:
    """Each edge's softmax over its [E, K] logits, divided by the roots of its ends' degrees."""
    shares = logits.softmax(dim=1)
    return divided_by_roots(graph, shares, edge_sum(graph, shares))


def divided_by_roots(graph: Graph, shares: Tensor, degree: Tensor) -> Tensor:
    """`routing_weights`, from the edges' shares and each node's sum of those."""
    heads, tails = graph.edges()
    tiny = degree < 1e-12
    root = degree.masked_fill(tiny, 1).rsqrt().masked_fill(tiny, 0)
    return root.index_select(0, heads) * shares * root.index_select(0, tails)


@full_precision()
def intent_aggregate(
    graph: Graph,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    negative_slope: float = 0.05,
    *,
    rows: Tensor | None = None,
) -> Tensor:
    m = propagate(graph, x, rows=rows)
    return channels(x if rows is None else x.index_select(0, rows), m, w1, w2, negative_slope)


def channels(x: Tensor, m: Tensor, w1: Tensor, w2: Tensor, negative_slope: float) -> Tensor:
    """`intent_aggregate`, from some rows and their messages."""
    linear = torch.einsum("ni,kio->nko", x + m, w1) + torch.einsum("ni,kio->nko", x * m, w2)
    return F.leaky_relu(linear, negative_slope).contiguous()


@full_precision()
def masked_propagate(graph: Graph, keys: Tensor, x: Tensor) -> Tensor:
    heads, tails = graph.edges()
    units = unit(keys)
    cosines = (units.index_select(0, heads) * units.index_select(0, tails)).sum(dim=-1)
    mask = ((1 + cosines) / 2).relu()
    total = mask.new_zeros(graph.shape[0]).index_add(0, heads, mask)
    return propagate(graph, x, mask) / total.clamp(min=1e-6)[:, None]


@full_precision()
def intent_attention(x: Tensor, prototypes: Tensor) -> Tensor:
    return (x @ prototypes).softmax(dim=-1) @ prototypes.T


def masked_encoder(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    *,
    local_mask: bool = True,
    intent_mask: bool = True,
    rows: Tensor | None = None,
) -> tuple[Tensor, list[Views]]:
    settings = layers, local_mask, intent_mask, rows
    return masked_encoder_with(
        propagate, masked_propagate, intent_attention, graph, tables, prototypes, *settings
    )


def masked_encoder_with(
    propagate: Callable[..., Tensor],
    masked_propagate: Callable[..., Tensor],
    intent_attention: Callable[..., Tensor],
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    local_mask: bool,
    intent_mask: bool,
    rows: Tensor | None,
) -> tuple[Tensor, list[Views]]:
    """`masked_encoder` from its three parts on any back end."""
    total = e = torch.cat(list(tables))
    sizes, picked = [table.shape[0] for table in tables], []
    for _ in range(layers):
        views = {"z": propagate(graph, e)}
        if local_mask:
            views["h_z"] = masked_propagate(graph, views["z"], e)
        if prototypes:
            views["r"] = torch.cat([*map(intent_attention, e.split(sizes), prototypes)])
        if prototypes and intent_mask:
            views["h_r"] = masked_propagate(graph, views["r"], e)
        first, *others = views.values()
        e = e + first
        for view in others:
            e += view
        total = total + e
        if rows is not None:
            picked.append({name: view.index_select(0, rows) for name, view in views.items()})
    return total, picked


@full_precision(loss=True)
def info_nce(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float,
    reduction: Reduction = "mean",
    method: Method = "exact",
    count: Tensor | None = None,
    normalize: bool = True,
    exclude_positive: bool = False,
) -> Tensor:
    settings = temperature, reduction, method, count, exclude_positive
    return info_nce_with(unit if normalize else torch.clone, anchor, positive, negatives, *settings)


@full_precision(loss=True)
def info_nce_with(
    unit: Callable[[Tensor], Tensor],
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None,
    temperature: float,
    reduction: Reduction,
    method: Method,
    count: Tensor | None,
    exclude_positive: bool = False,
) -> Tensor:
    """`info_nce` on any back end's `unit`, which is all that "moments" needs of one."""
    rows, absent = anchor.new_full((), max(anchor.shape[0], 1)), None
    if count is not None:
        absent = torch.arange(anchor.shape[0], device=anchor.device) >= count
        anchor, positive = (view.masked_fill(absent[:, None], 0) for view in (anchor, positive))
        rows = rows.minimum(count.clamp(min=1))
    if exclude_positive:  # a lone row has no denominator
        absent = (rows < 2).expand(anchor.shape[0]) | (False if absent is None else absent)
    anchor, positive = unit(anchor), unit(positive)
    keys = positive if negatives is None else unit(negatives)
    if method == "exact":
        logits = anchor @ keys.T / temperature
        if absent is not None and negatives is None:
            own = torch.eye(anchor.shape[0], dtype=torch.bool, device=anchor.device)
            skipped = absent | own if exclude_positive else absent
            logits = logits.masked_fill(skipped & ~absent[:, None], -torch.inf)
        losses = logits.logsumexp(dim=-1) - (anchor * positive).sum(dim=-1) / temperature
    else:
        size = rows if negatives is None else keys.new_full((), max(keys.shape[0], 1))
        mean = keys.sum(dim=0) / size
        covariance = keys.T @ keys / size - mean.outer(mean)
        slope = torch.addmm(mean, anchor, covariance / (2 * temperature))
        losses = size.log() + (anchor * (slope - positive)).sum(dim=-1) / temperature
    if absent is not None:
        losses = losses.masked_fill(absent, 0)
    if reduction == "none":
        return losses
    return losses.sum() / rows if reduction == "mean" else losses.sum()


@full_precision(loss=True)
def logsumexp_scores(a: Tensor, b: Tensor, *, temperature: float = 1.0) -> Tensor:
    # The copy lets a caller edit the result, which the backward pass of logsumexp reads.
    return (a @ b.T / temperature).logsumexp(dim=1).clone()


def shuffles(
    interactions: Graph, negatives: int | None, generator: torch.Generator | None
) -> tuple[Tensor | None, Tensor | None, int]:
    """The orders in which `softmax_loss` deals users and items, and the number of its groups."""
    device, items = interactions.device, interactions.shape[1]
    groups = 1 if negatives is None else int((2 * items + negatives) // (2 * negatives))
    if groups <= 1:
        return None, None, 1
    generator = generator or randomness.generator(device)
    user_order, item_order = (
        torch.randperm(size, device=device)
        if generator is None
        else torch.randperm(size, generator=generator, device=generator.device).to(device)
        for size in interactions.shape
    )
    return user_order, item_order, groups


@full_precision(loss=True)
def softmax_loss(
    interactions: Graph,
    users: Tensor,
    items: Tensor,
    *,
    temperature: float,
    user_weight: Tensor | None = None,
    item_bias: Tensor | None = None,
    negatives: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    (heads, tails), weight = interactions.edges(), interactions.weight.to(users.dtype)
    totals = weight.new_zeros(users.shape[0]).index_add(0, heads, weight)
    absent = totals == 0
    scores = unit(users.masked_fill(absent[:, None], 0)) @ unit(items).T / temperature
    scores = scores if item_bias is None else scores + item_bias
    gains = torch.zeros_like(totals).index_add(0, heads, weight * scores[heads, tails])
    user_order, item_order, groups = shuffles(interactions, negatives, generator)
    if user_order is not None and item_order is not None:
        user_place = ((~absent)[user_order].cumsum(dim=0) - 1)[user_order.argsort()]
        apart = user_place[:, None] % groups != item_order.argsort() % groups
        scores = scores.masked_fill(apart, -torch.inf)
    losses = scores.logsumexp(dim=1) - gains / totals.masked_fill(absent, 1)
    share = (torch.ones_like(totals) if user_weight is None else user_weight).masked_fill(absent, 0)
    whole = share.sum()
    total = (share * losses.masked_fill(absent, 0)).sum()
    return total / whole.masked_fill(whole == 0, torch.inf)


@full_precision()
def affinity_walk(
    z: Tensor, *, steps: int, temperature: float, alpha: float, squared: bool = False
) -> Tensor:
    identity = torch.eye(z.shape[0], dtype=z.dtype, device=z.device)
    if steps == 0:  # the empty sum links the result to z, for a gradient of 0
        return identity.expand(z.shape[1], -1, -1) + z[:0].sum()
    distance = _distances(z.transpose(0, 1))
    transition = (-(distance.square() if squared else distance) / temperature).softmax(dim=-1)
    return alpha * identity + (1 - alpha) * transition.matrix_power(steps)


@full_precision(loss=True)
def intra_domain_loss(
    online: Tensor,
    target: Tensor,
    *,
    temperature: float,
    steps: int,
    affinity_temperature: float,
    alpha: float,
) -> Tensor:
    target = target.detach()
    walk = affinity_walk(unit(target), steps=steps, temperature=affinity_temperature, alpha=alpha)
    return _mean(-(walk * _intent_log_softmax(online, target, temperature)).sum(dim=-1))


@full_precision(loss=True)
def inter_domain_loss(
    decoded: Tensor, target: Tensor, log_prior: Tensor, walk: Tensor, *, temperature: float
) -> Tensor:
    joint = log_prior.T[:, :, None] + _intent_log_softmax(decoded, target.detach(), temperature)
    return _mean(-(walk.detach() * joint.logsumexp(dim=0)).sum(dim=-1))


@full_precision()
def topk(
    queries: Tensor, items: Tensor, k: int, exclude: Graph | None = None
) -> tuple[Tensor, Tensor]:
    if len(queries) > (batch := max(1, 2**24 // max(len(items), 1))):  # it must still fit
        blocks = torch.arange(len(queries), device=queries.device).split(batch)
        parts = [topk(queries[b], items, k, exclude and exclude.select(b)) for b in blocks]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
    scores = queries @ items.T
    skipped = torch.zeros_like(scores, dtype=torch.bool)
    if exclude is not None:
        skipped[exclude.edges()] = True
    return _best(scores, skipped, k)


def _best(scores: Tensor, skipped: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ids = scores.argsort(dim=-1, descending=True, stable=True)
    ids = ids.gather(1, skipped.gather(1, ids).byte().argsort(dim=-1, stable=True)[:, :k])
    missing, short = skipped.gather(1, ids), (0, k - ids.shape[1])
    return (
        F.pad(scores.gather(1, ids).masked_fill(missing, -torch.inf), short, value=-torch.inf),
        F.pad(ids.masked_fill(missing, -1), short, value=-1),
    )


def mixed_topk(
    terms: Terms,
    users: Tensor,
    k: int,
    exclude: Graph | None = None,
    rows: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = terms.scores_without_walk(users)
    if walk := terms.walk:
        histories, neighbours = walk.histories.select(users).dense(), walk.neighbours.dense()
        scores += walk.scores_of(histories.to(scores) @ neighbours.to(scores))
    scores = scores if order is None else scores[:, order]
    skipped = ~(scores > -torch.inf)
    if exclude is not None:
        rows = torch.arange(len(users), device=users.device) if rows is None else rows
        skipped |= Sparse.pattern(exclude).select(rows).dense() > 0
    return _best(scores, skipped, k)


def sparse_topk(
    a: Sparse,
    b: Sparse,
    k: int,
    *,
    rows: Tensor | None = None,
    inner: Tensor | None = None,
    columns: Tensor | None = None,
    skip_diagonal: bool = False,
) -> Sparse:
    left = a.dense() if inner is None else a.dense() * inner
    product = left @ b.dense().to(left)
    product = product if columns is None else product * columns
    product = product if rows is None else product * rows[:, None]
    if skip_diagonal:
        product.diagonal().zero_()
    values, cols = _best(product, ~(product > 0), min(k, b.columns))
    is_kept = cols >= 0
    offsets = F.pad(is_kept.sum(dim=1).cumsum(dim=0), (1, 0))
    return Sparse(offsets, cols[is_kept].int(), values[is_kept], b.columns)
