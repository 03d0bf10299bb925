"""From events to a `Split`: repeats merged, k-core filters, and the seeded splits."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.errors import DataError, Option
from disen_ops.data import by_time
from disen_ops.data.division import axis_of, dealt
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import Data, problems_of
from disen_ops.data.read.events import Events
from disen_ops.data.split import PARTS, Split, active_users, no_edges
from disen_ops.data.timeline import TEST, TRAIN, VALID, Timeline
from disen_ops.graph import Graph
from disen_ops.graph.csr import starts_of
from disen_ops.graph.share import placed


def whole(name: str, events: Events, options: DataOptions) -> Split:
    """All the events as a training part. Their rows are used up, to free their memory."""
    _deal(events)
    team, axis = events.team, events.axis
    count, shape = len(events.users), (len(events.user_ids), len(events.item_ids))
    if events.times is None:
        timeline, graph = None, Graph.from_edges(events.users, events.items, shape, events.weights)
        graph = placed(graph.binary() if events.weights is None else graph, axis)
    else:
        times = events.times.numpy()
        earliest = team.min(float(times.min(where=times > -np.inf, initial=np.inf)))
        columns = (
            events.users,
            events.items,
            events.times.clamp(min=earliest),
        )  # for those with none
        timeline = Timeline.of(*columns, events.weights, shape, axis=axis)
        del times, columns
        graph = timeline.graph(TRAIN)
    events.users = events.items = events.times = torch.zeros(0)
    _count(events.protocol["dropped"], "repeated", team.sum(count - graph.num_edges))
    graph, keep = _core(graph, events, options, name)
    if keep is not None:
        _count(events.protocol["dropped"], "below the minimum interactions", team.count(~keep))
        timeline = timeline and timeline.narrowed(keep, graph)
    none, ids = no_edges(graph), (events.user_ids, events.item_ids)
    return Split(name, graph, none, none, *ids, events.protocol, True, events.rejected, timeline)


def _deal(events: Events, *others: Tensor) -> list[Tensor]:
    """Gives each of a team some users, with all of their events, and their rows of `others`."""
    team = events.team
    if team.is_alone:
        return list(others)
    owners = dealt(team.sum(events.users.bincount(minlength=len(events.user_ids))), team)
    destinations = owners.short().numpy()[events.users.numpy()]
    order = torch.from_numpy(destinations.argsort(kind="stable"))
    counts = torch.from_numpy(np.bincount(destinations, minlength=team.size))
    for name in ("users", "items", "times", "weights"):
        if (column := getattr(events, name)) is not None:
            setattr(events, name, team.exchanged(column[order], counts))
    events.axis = axis = axis_of(owners, team)
    events.users, events.user_ids = axis.numbers(events.users), [*axis.cut_ids(events.user_ids)]
    return [team.exchanged(column[order], counts) for column in others]


def held_out(data: Split, options: DataOptions, seed: int) -> Split:
    """Takes validation and the test out of a training part."""
    kind, timeline, shares = options.split, data.timeline, options.shares()
    generator, notes = torch.Generator().manual_seed(seed), []
    if timeline is None and kind in ("latest", "time"):
        raise DataError(Option("split", kind), " needs a table with a time column")
    if timeline and kind in (None, "time"):
        dates = by_time.dates_of(timeline.times, shares, data.team)
        split = data.divided_as(by_time.by_date(timeline, dates))
        if kind or has_enough_to_judge(split, shares):
            return described(split, {"split": "time", "dates": by_time.in_words(dates)}, seed)
        notes.append(f"fewer than {by_time.ENOUGH_USERS} known users return for a split by date")
    if timeline and kind in (None, "latest"):
        split = data.divided_as(by_time.latest(timeline, shares, generator))
        if kind or split.valid.total_edges or split.test.total_edges:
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
    counts = (active_users(each.judged(part)) for each in problems for part in parts)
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
    (part,) = _deal(events, torch.tensor(parts, dtype=torch.int8).repeat_interleave(sizes))
    team, dropped = events.team, events.protocol["dropped"]
    shape = len(events.user_ids), len(events.item_ids)
    pairs, slots = Graph.with_slots(events.users, events.items, shape)
    is_in = torch.zeros(3, pairs.num_edges, dtype=torch.bool)
    is_in[part.long(), slots] = True
    _count(dropped, "repeated", team.sum(len(slots) - int(is_in.sum())))
    for earlier, later in [(TRAIN, VALID), (TRAIN, TEST), *[(VALID, TEST)] * mask_valid]:
        _count(
            dropped,
            f"in {PARTS[later]} but also in {PARTS[earlier]}",
            team.count(is_in[earlier] & is_in[later]),
        )
        is_in[later] &= ~is_in[earlier]
    pairs, keep = _core(placed(pairs, events.axis), events, options, name)
    if keep is not None:
        _count(dropped, "below the minimum interactions", team.count(is_in[:, ~keep]))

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
    (rows, cols), team = graph.edges(), events.team
    alive = torch.arange(len(rows))
    while True:
        by_user = rows.bincount(minlength=graph.shape[0])
        by_item = team.sum(cols.bincount(minlength=graph.shape[1]))
        keep = by_user[rows] >= options.min_user_interactions
        keep &= by_item[cols] >= options.min_item_interactions
        if not team.any(~keep):
            break
        rows, cols, alive = rows[keep], cols[keep], alive[keep]
    if not by_item.any():
        raise DataError(f"the minimum numbers of interactions leave nothing of {name}; lower them")
    users, items = by_user > 0, by_item > 0
    events.user_ids = list(itertools.compress(events.user_ids, users.tolist()))
    events.item_ids = list(itertools.compress(events.item_ids, items.tolist()))
    rows, cols = (users.cumsum(0) - 1)[rows], (items.cumsum(0) - 1)[cols]
    shape, events.axis = (len(events.user_ids), len(events.item_ids)), events.axis.narrowed(users)
    core = placed(Graph.from_edges(rows, cols, shape, graph.weight[alive]), events.axis)
    return core, torch.zeros(graph.num_edges, dtype=torch.bool).index_fill_(0, alive, True)


def _left_out(
    graph: Graph, timeline: Timeline | None, shares: by_time.Shares, generator: torch.Generator
) -> Tensor:
    """Each edge's part: a user's last two are held out. Equal or missing times fall at random."""
    users, order = graph.axes[0], torch.randperm(graph.total_edges, generator=generator)
    if not users.team.is_alone:  # this rank's edges, as they come in that order
        order = users.cut(order.argsort(), users.joined(graph.degrees())).argsort()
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
    users, degrees = graph.axes[0], graph.degrees()
    draw = functools.partial(torch.rand, generator=generator, dtype=torch.float32)
    draws = users.drawn(draw, graph.num_edges, degrees)
    part = torch.zeros(graph.num_edges, dtype=torch.int8)
    part[draws < sum(shares)] = VALID
    part[draws < shares[1]] = TEST
    trained = starts_of(part == TRAIN)[graph.offsets].diff()
    lost = (trained == 0) & (degrees > 0)
    picks = users.drawn(
        lambda count: torch.randint(2**62, (count,), generator=generator),
        int(lost.sum()),
        lost.int(),
    )
    part[graph.offsets[:-1][lost] + picks % degrees[lost]] = TRAIN
    return part
