"""Data that holds more to learn from: its own held-out parts, or new events."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.data.loading import load_split
from disen_ops.data.options import SPLIT_OPTIONS, DataOptions
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS, CrossSplit, Split
from disen_ops.graph import Graph

_NOT_FOR_EVENTS = *SPLIT_OPTIONS, "cold_share", "min_user_interactions", "min_item_interactions"
Edges = tuple[Tensor, Tensor, Tensor]


def is_own_split(data: Data) -> bool:
    """Whether the library chose what to hold out, as it does for a plain table of events."""
    return all("seed" in domain.protocol for domain in domains_of(data))


def has_borrowed_validation(data: Data) -> bool:
    """Whether validation was taken out of a training part that was given, beside a test part."""
    return isinstance(data, Split) and "validation" in data.protocol


def _joined(parts: Sequence[Edges], shape: tuple[int, int], *, weights_add: bool) -> Graph:
    rows, cols, weights = map(torch.cat, zip(*parts, strict=True))
    if weights_add:
        return Graph.from_edges(rows, cols, shape, weights)
    if (weights == 1).all():
        return Graph.from_edges(rows, cols, shape).binary()
    graph, slots = Graph.with_slots(rows, cols, shape)
    return graph.with_weight(
        torch.zeros_like(graph.weight).scatter_reduce(0, slots, weights, "amax")
    )


def _edges(graph: Graph) -> Edges:
    return graph.edges()[0].int(), graph.cols, graph.weight


def _with(data: Data, domains: list[Split], shared: Tensor | None = None) -> Data:
    if isinstance(data, Split):
        return domains[0]
    return CrossSplit((domains[0], domains[1]), data.shared if shared is None else shared)


def pooled(data: Data, parts: Sequence[str] = PARTS[1:]) -> Data:
    """With those parts moved into training; the same object, if they are empty."""

    def moved(domain: Split) -> Split:
        edges, shape = [_edges(domain.part(p)) for p in ("train", *parts)], domain.train.shape
        emptied: dict[str, Any] = dict.fromkeys(parts, Graph.from_edges([], [], shape))
        return dataclasses.replace(
            domain, train=_joined(edges, shape, weights_add=False), **emptied
        )

    domains = domains_of(data)
    if not any(domain.part(part).num_edges for domain in domains for part in parts):
        return data
    return _with(data, [moved(domain) for domain in domains])


def read_events(source: Any, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> Split:
    """Reads new events as the run's were read, but for options that this source has no use for."""
    known = {field.name for field in dataclasses.fields(DataOptions)} - set(_NOT_FOR_EVENTS)
    if refused := sorted(set(given) - known):
        raise DataError(f"an update takes options for reading events, and {refused[0]} is not one")
    if isinstance(source, Split):
        return domains_of(pooled(load_split(source, DataOptions(**given))))[0]
    inherited = {name: value for name, value in recorded.items() if name in known - set(given)}
    inherited |= {"split": "random", "valid_share": 0, "test_share": 0}
    while True:
        try:
            return domains_of(pooled(load_split(source, DataOptions(**inherited, **given))))[0]
        except DataError as error:
            unusable = re.match(r"--(\S+) does not apply", str(error))
            if not unusable or inherited.pop(unusable[1].replace("-", "_"), None) is None:
                raise


def _renumbered(known: Sequence[str], ids: Sequence[str], used: Tensor) -> tuple[list[str], Tensor]:
    """The known ids and then the new ones in use; and the place of each of `ids` among them."""
    numbers = {name: number for number, name in enumerate(known)}
    places = [
        numbers.setdefault(name, len(numbers)) if is_used else -1
        for name, is_used in zip(ids, used.tolist(), strict=True)
    ]
    return list(numbers), torch.tensor(places, dtype=torch.int32)


def _extended(domain: Split, events: Split, *, weights_add: bool) -> Split:
    user_ids, users = _renumbered(domain.user_ids, events.user_ids, events.train.degrees() > 0)
    item_ids, items = _renumbered(domain.item_ids, events.item_ids, events.train.T.degrees() > 0)
    (rows, cols, weights), shape = _edges(events.train), (len(user_ids), len(item_ids))
    parts = _edges(domain.train), (users[rows], items[cols], weights)
    train, none = _joined(parts, shape, weights_add=weights_add), Graph.from_edges([], [], shape)
    return Split(domain.name, train, none, none, user_ids, item_ids, domain.protocol)


def with_events(data: Data, events: Sequence[Split | None], *, weights_add: bool) -> Data:
    """All of the data and each domain's events, for training. Old ids keep their places."""
    before = domains_of(pooled(data))
    domains = [
        domain if new is None else _extended(domain, new, weights_add=weights_add)
        for domain, new in zip(before, events, strict=True)
    ]
    if isinstance(data, Split):
        return domains[0]
    taken, sizes = [set(side) for side in data.shared.T.tolist()], [len(d.user_ids) for d in before]
    numbers = {user: n for n, user in enumerate(domains[1].user_ids) if n not in taken[1]}
    pairs = [
        (a, b)
        for a, user in enumerate(domains[0].user_ids)
        if a not in taken[0] and (b := numbers.get(user)) is not None
        if a >= sizes[0] or b >= sizes[1]
    ]
    return _with(data, domains, torch.cat([data.shared, data.shared.new_tensor(pairs).view(-1, 2)]))
