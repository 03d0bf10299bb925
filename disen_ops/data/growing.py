"""Data that holds more to learn from: its own held-out parts, or new events."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.data.pairs import Pairs, extended, places_of
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS, CrossSplit, Split, edges_of, joined, no_edges
from disen_ops.data.timeline import TRAIN
from disen_ops.graph import Graph
from disen_ops.graph.share import placed


@dataclasses.dataclass(frozen=True)
class NewEvents:
    """One domain's, under their own numbering. There may be none."""

    graph: Graph
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    rejected: Pairs
    protocol: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the domain's protocol gains."""
    rows: tuple[Tensor, Tensor, Tensor, Tensor | None] | None = None
    """The users, items, times and weights that `graph` was made from, if there are times."""


def is_own_split(data: Data) -> bool:
    """Whether the library chose what to hold out, as it does for a plain table of events."""
    return all("seed" in domain.protocol for domain in domains_of(data))


def has_borrowed_validation(data: Data) -> bool:
    """Whether validation was taken out of a training part that was given, beside a test part."""
    return isinstance(data, Split) and "validation" in data.protocol


def is_by_date(data: Data) -> bool:
    """Whether validation and the test are what came after all training."""
    return all(domain.timeline and domain.timeline.is_by_date for domain in domains_of(data))


def pooled_domain(domain: Split, parts: Sequence[str] = PARTS[1:]) -> Split:
    """With those parts moved into training; the same object, if they are empty."""
    if timeline := domain.timeline:
        last = max(map(PARTS.index, parts), default=TRAIN)
        is_moved = (timeline.parts > TRAIN) & (timeline.parts <= last)
        return domain.divided_as(timeline.learned(last)) if domain.team.any(is_moved) else domain
    if not any(domain.part(part).total_edges for part in parts):
        return domain
    edges, shape = [edges_of(domain.part(p)) for p in ("train", *parts)], domain.train.shape
    emptied: dict[str, Any] = dict.fromkeys(parts, no_edges(domain.train))
    return dataclasses.replace(domain, train=placed(joined(edges, shape), domain.axis), **emptied)


def pooled(data: Data, parts: Sequence[str] = PARTS[1:]) -> Data:
    """`pooled_domain` for each domain; the same object, if nothing moves."""
    if isinstance(data, Split):
        return pooled_domain(data, parts)
    a, b = (pooled_domain(domain, parts) for domain in data.domains)
    is_same = a is data.domains[0] and b is data.domains[1]
    return data if is_same else CrossSplit((a, b), data.shared)


def _with_new(domain: Split, new: NewEvents, *, weights_add: bool) -> Split:
    domain = dataclasses.replace(
        domain,
        protocol=domain.protocol | new.protocol,
        rejected=domain.rejected.joined(new.rejected),
    )
    if not new.graph.num_edges:
        return domain
    user_ids = extended(domain.user_ids, new.user_ids)
    item_ids = extended(domain.item_ids, new.item_ids)
    users, items = places_of(new.user_ids, user_ids), places_of(new.item_ids, item_ids)
    domain = dataclasses.replace(domain, user_ids=user_ids, item_ids=item_ids)
    (rows, cols, weights), shape = edges_of(new.graph), (len(user_ids), len(item_ids))
    if timeline := domain.timeline:
        no_times = torch.full((len(rows),), torch.nan, dtype=torch.float64)
        rows, cols, times, given = new.rows or (
            rows,
            cols,
            no_times,
            weights if weights_add else None,
        )
        return domain.divided_as(
            timeline.with_events(users[rows], items[cols], times, given, shape)
        )
    parts = edges_of(domain.train), (users[rows], items[cols], weights)
    train, none = joined(parts, shape, add=weights_add), Graph.from_edges([], [], shape)
    return dataclasses.replace(domain, train=train, valid=none, test=none)


def with_events(data: Data, events: Sequence[NewEvents | None], *, weights_add: bool) -> Data:
    """All of the data and each domain's events, for training. Old ids keep their places.

    If the events hold no interaction, the graphs stay as they are, and are not pooled.
    """
    if any(new.graph.num_edges for new in events if new):
        data = pooled(data)
    domains = [
        _with_new(domain, new, weights_add=weights_add) if new else domain
        for domain, new in zip(domains_of(data), events, strict=True)
    ]
    if isinstance(data, Split):
        return domains[0]
    taken = [set(side) for side in data.shared.T.tolist()]
    sizes = [len(domain.user_ids) for domain in data.domains]
    numbers = {user: n for n, user in enumerate(domains[1].user_ids) if n not in taken[1]}
    pairs = [
        (a, b)
        for a, user in enumerate(domains[0].user_ids)
        if a not in taken[0] and (b := numbers.get(user)) is not None
        if a >= sizes[0] or b >= sizes[1]
    ]
    shared = torch.cat([data.shared, data.shared.new_tensor(pairs).view(-1, 2)])
    return CrossSplit((domains[0], domains[1]), shared)
