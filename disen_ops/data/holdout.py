"""From events to a `Split`: repeats merged, k-core filters, and the seeded splits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.errors import DataError, Option
from disen_ops.data import by_time
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import Data, problems_of
from disen_ops.data.read.events import Events
from disen_ops.data.split import PARTS, Split
from disen_ops.data.timeline import TEST, TRAIN, VALID, Timeline
from disen_ops.graph import Graph


def whole(name: str, events: Events, options: DataOptions) -> Split:
    """All the events as a training part. Their rows are used up, to free their memory."""
    count, shape = len(events.users), (len(events.user_ids), len(events.item_ids))
    if events.times is None:
        timeline, graph = None, Graph.from_edges(events.users, events.items, shape, events.weights)
        graph = graph.binary() if events.weights is None else graph
    else:
        earliest = events.times.nan_to_num(neginf=torch.inf).min().item()
        times = events.times.nan_to_num(neginf=earliest)  # for rows with no time
        timeline = Timeline.of(events.users, events.items, times, events.weights, shape)
        graph = timeline.graph(TRAIN)
    events.users = events.items = events.times = torch.zeros(0)
    _count(events.protocol["dropped"], "repeated", count - graph.num_edges)
    graph, keep = _core(graph, events, options, name)
    if keep is not None:
        _count(events.protocol["dropped"], "below the minimum interactions", int((~keep).sum()))
        timeline = timeline and timeline.narrowed(keep, graph)
    none, ids = Graph.from_edges([], [], graph.shape), (events.user_ids, events.item_ids)
    return Split(name, graph, none, none, *ids, events.protocol, True, events.rejected, timeline)


def held_out(data: Split, options: DataOptions, seed: int) -> Split:
    """Takes validation and the test out of a training part."""
    kind, timeline, shares = options.split, data.timeline, options.shares()
    generator, notes = torch.Generator().manual_seed(seed), []
    if timeline is None and kind in ("latest", "time"):
        raise DataError(Option("split", kind), " needs a table with a time column")
    if timeline and kind in (None, "time"):
        dates = by_time.dates_of(timeline.times, shares)
        split = data.divided_as(by_time.by_date(timeline, dates))
        if kind or has_enough_to_judge(split, shares):
            return described(split, {"split": "time", "dates": by_time.in_words(dates)}, seed)
        notes.append(f"fewer than {by_time.ENOUGH_USERS} known users return for a split by date")
    if timeline and kind in (None, "latest"):
        split = data.divided_as(by_time.latest(timeline, shares, generator))
        if kind or split.valid.num_edges or split.test.num_edges:
            facts = {"split": "latest", "overstates": by_time.OVERSTATES}
            return described(split, facts, seed, notes)
        notes = ["the times are not used, as too few users have events at different times"]

    if kind == "leave-one-out":
        given = [share for share in ("valid_share", "test_share") if getattr(options, share)]
        instead = ", unless it is 0; see "
        options.refuse(given, Option("split", kind), instead, Option("split", "latest"))
        part = _left_out(data.train, timeline, shares, generator)
        if timeline is None:
            notes.append("there is no time column, so what is left out is chosen at random")
    elif any(shares):
        part = _at_random(data.train, shares, generator)
    else:
        return described(dataclasses.replace(data, timeline=None), {"split": "random"}, seed, notes)
    train, valid, test = (data.train.filtered(part == which) for which in (TRAIN, VALID, TEST))
    split = dataclasses.replace(data, train=train, valid=valid, test=test, timeline=None)
    return described(split, {"split": kind or "random"}, seed, notes)


def has_enough_to_judge(data: Data, shares: by_time.Shares) -> bool:
    parts = [part for part, share in zip(("valid", "test"), shares, strict=True) if share]
    problems = problems_of(data, torch.device("cpu"))
    counts = (each.judged(part).degrees().count_nonzero() for each in problems for part in parts)
    return all(count >= by_time.ENOUGH_USERS for count in counts)


def described(split: Split, facts: dict[str, Any], seed: int, notes: Sequence[str] = ()) -> Split:
    """With how it was made in its protocol."""
    protocol: dict[str, Any] = split.protocol | facts | {"seed": seed}
    if notes:
        protocol["notes"] = [*protocol.get("notes", []), *notes]
    return dataclasses.replace(split, protocol=protocol)


def split_as_given(
    name: str, events: Events, parts: list[int], options: DataOptions, *, mask_valid: bool
) -> Split:
    """`parts` has each source's part. A pair that its ranking would skip is not held out."""
    sizes = torch.tensor(np.diff([0, *events.ends]))
    part = torch.tensor(parts, dtype=torch.int8).repeat_interleave(sizes)
    shape, dropped = (len(events.user_ids), len(events.item_ids)), events.protocol["dropped"]
    pairs, slots = Graph.with_slots(events.users, events.items, shape)
    is_in = torch.zeros(3, pairs.num_edges, dtype=torch.bool)
    is_in[part.long(), slots] = True
    _count(dropped, "repeated", len(slots) - int(is_in.sum()))
    for earlier, later in [(TRAIN, VALID), (TRAIN, TEST), *[(VALID, TEST)] * mask_valid]:
        _count(
            dropped,
            f"in {PARTS[later]} but also in {PARTS[earlier]}",
            int((is_in[earlier] & is_in[later]).sum()),
        )
        is_in[later] &= ~is_in[earlier]
    pairs, keep = _core(pairs, events, options, name)
    if keep is not None:
        _count(dropped, "below the minimum interactions", int(is_in[:, ~keep].sum()))

    def graph(which: int) -> Graph:
        weight = torch.ones(is_in.shape[1], dtype=torch.float32)
        if events.weights is not None:
            mine = part == which
            weight = torch.zeros_like(weight, dtype=torch.float64)
            weight.index_add_(0, slots[mine], events.weights[mine])
        kept = slice(None) if keep is None else keep
        return pairs.with_weight(weight[kept]).filtered(is_in[which, kept])

    train, valid, test = map(graph, (TRAIN, VALID, TEST))
    ids = events.user_ids, events.item_ids
    return Split(name, train, valid, test, *ids, events.protocol, mask_valid, events.rejected)


def _count(dropped: dict[str, int], reason: str, count: int) -> None:
    if count:
        dropped[reason] = count


def _core(
    graph: Graph, events: Events, options: DataOptions, name: str
) -> tuple[Graph, Tensor | None]:
    """The largest subgraph in which every user and item has its minimum, and the edges it keeps.

    The events' ids are narrowed to it.
    """
    if max(options.min_user_interactions, options.min_item_interactions) <= 1:
        return graph, None
    rows, cols = graph.edges()
    alive = torch.arange(len(rows))
    while True:
        keep = rows.bincount()[rows] >= options.min_user_interactions
        keep &= cols.bincount()[cols] >= options.min_item_interactions
        if keep.all():
            break
        rows, cols, alive = rows[keep], cols[keep], alive[keep]
    if len(rows) == 0:
        raise DataError(f"the minimum numbers of interactions leave nothing of {name}; lower them")
    (users, rows), (items, cols) = (ids.unique(return_inverse=True) for ids in (rows, cols))
    events.user_ids = [events.user_ids[i] for i in users.tolist()]
    events.item_ids = [events.item_ids[i] for i in items.tolist()]
    core = Graph.from_edges(rows, cols, (len(users), len(items)), graph.weight[alive])
    return core, torch.zeros(graph.num_edges, dtype=torch.bool).index_fill_(0, alive, True)


def _left_out(
    graph: Graph, timeline: Timeline | None, shares: by_time.Shares, generator: torch.Generator
) -> Tensor:
    """Each edge's part: a user's last two are held out. Equal or missing times fall at random."""
    order = torch.randperm(graph.num_edges, generator=generator)
    if timeline:
        order = order[timeline.first_times()[order].argsort(stable=True)]
    order = order[graph.edges()[0][order].argsort(stable=True)]
    wanted = [TEST] * bool(shares[1]) + [VALID] * bool(shares[0])
    part = torch.zeros(graph.num_edges, dtype=torch.int8)
    for back, which in enumerate(wanted, 1):
        part[order[graph.offsets[1:][graph.degrees() > len(wanted)] - back]] = which
    return part


def _at_random(graph: Graph, shares: by_time.Shares, generator: torch.Generator) -> Tensor:
    """Each edge's part. Everyone keeps something to train on."""
    draws = torch.rand(graph.num_edges, generator=generator, dtype=torch.float32)
    part, degrees = torch.zeros(graph.num_edges, dtype=torch.int8), graph.degrees()
    part[draws < sum(shares)] = VALID
    part[draws < shares[1]] = TEST
    is_all_held = torch.segment_reduce(draws, "max", offsets=graph.offsets) < sum(shares)
    lost = is_all_held & (degrees > 0)
    picks = torch.randint(2**62, (int(lost.sum()),), generator=generator) % degrees[lost]
    part[graph.offsets[:-1][lost] + picks] = TRAIN
    return part
