"""From events to a `Split`: repeats merged, k-core filters, and the seeded splits."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.errors import DataError, Option
from disen_ops.data.options import DataOptions
from disen_ops.data.read.events import Events
from disen_ops.data.read.rows import in_parallel
from disen_ops.data.split import Split
from disen_ops.graph import Graph, sorted_edges

_TRAIN, _VALID, _TEST = range(3)
_CHUNK = 1 << 16


def split_events(name: str, events: Events, options: DataOptions, seed: int) -> Split:
    graph, times = _merged(events, options, name)
    kind = options.split or ("random" if times is None else "latest")
    if times is None and kind in ("latest", "time"):
        raise DataError(Option("split", kind), " needs a table with a time column")
    if kind == "leave-one-out":
        shares = [share for share in ("valid_share", "test_share") if getattr(options, share)]
        instead = ", unless it is 0; see ", Option("split", "latest")
        options.refuse(shares, Option("split", kind), *instead)
        if times is None:
            events.protocol.setdefault("notes", []).append(
                "there is no time column, so what is left out is chosen at random"
            )
    protocol = {"split": kind, "seed": seed} | events.protocol
    if any(options.shares()):
        part = _assign(graph, times, kind, options, torch.Generator().manual_seed(seed))
        del times
        train, valid, test = (graph.filtered(part == which) for which in (_TRAIN, _VALID, _TEST))
    else:
        train, valid, test = graph, *[Graph.from_edges([], [], graph.shape)] * 2
    ids = events.user_ids, events.item_ids
    return Split(name, train, valid, test, *ids, protocol, True, events.rejected)


def split_as_given(
    name: str, events: Events, parts: list[int], options: DataOptions, *, mask_valid: bool
) -> Split:
    """`parts` has each source's part. A pair that its ranking would skip is not held out."""
    sizes = torch.tensor(np.diff([0, *events.ends]))
    part = torch.tensor(parts, dtype=torch.int8).repeat_interleave(sizes)
    shape, dropped = (len(events.user_ids), len(events.item_ids)), events.protocol["dropped"]
    whole, slots = Graph.with_slots(events.users, events.items, shape)
    is_in = torch.zeros(3, whole.num_edges, dtype=torch.bool)
    is_in[part.long(), slots] = True
    _count(dropped, "repeated", len(slots) - int(is_in.sum()))
    for earlier, later in [(_TRAIN, _VALID), (_TRAIN, _TEST), *[(_VALID, _TEST)] * mask_valid]:
        names = "train", "valid", "test"
        _count(
            dropped,
            f"in {names[later]} but also in {names[earlier]}",
            int((is_in[earlier] & is_in[later]).sum()),
        )
        is_in[later] &= ~is_in[earlier]
    whole, keep = _core(whole, events, options, name)
    if keep is not None:
        _count(dropped, "below the minimum interactions", int(is_in[:, ~keep].sum()))

    def graph(which: int) -> Graph:
        weight = torch.ones(is_in.shape[1], dtype=torch.float32)
        if events.weights is not None:
            mine = part == which
            weight = torch.zeros_like(weight, dtype=torch.float64)
            weight.index_add_(0, slots[mine], events.weights[mine])
        kept = slice(None) if keep is None else keep
        return whole.with_weight(weight[kept]).filtered(is_in[which, kept])

    train, valid, test = map(graph, (_TRAIN, _VALID, _TEST))
    ids = events.user_ids, events.item_ids
    return Split(name, train, valid, test, *ids, events.protocol, mask_valid, events.rejected)


def _count(dropped: dict[str, int], reason: str, count: int) -> None:
    if count:
        dropped[reason] = count


def _merged(events: Events, options: DataOptions, name: str) -> tuple[Graph, Tensor | None]:
    """The distinct pairs and their times. The events' rows are used up, to free their memory."""
    count, shape = len(events.users), (len(events.user_ids), len(events.item_ids))
    if events.times is None:
        graph, times = Graph.from_edges(events.users, events.items, shape, events.weights), None
    else:  # an interaction happens when it first does
        graph, order, is_first = sorted_edges(events.users, events.items, shape, events.weights)
        events.users = events.items = torch.zeros(0)
        times = events.times if order is None else events.times.index_select(0, order)
        events.times = None
        del order
        again = np.flatnonzero(~is_first.numpy())
        later, times = times[again], torch.from_numpy(times.numpy()[is_first.numpy()])
        times.scatter_reduce_(0, torch.from_numpy(again - np.arange(len(again)) - 1), later, "amin")
    events.users = events.items = torch.zeros(0)
    graph = graph.binary() if events.weights is None else graph
    _count(events.protocol["dropped"], "repeated", count - graph.num_edges)
    graph, keep = _core(graph, events, options, name)
    if keep is not None:
        _count(events.protocol["dropped"], "below the minimum interactions", int((~keep).sum()))
        times = None if times is None else times[keep]
    return graph, times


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


def _assign(
    graph: Graph, times: Tensor | None, kind: str, options: DataOptions, generator: torch.Generator
) -> Tensor:
    """Each edge's part."""
    edges, degrees = graph.num_edges, graph.degrees()
    held = {_VALID: options.valid_share + options.test_share, _TEST: options.test_share}
    if times is not None and kind == "latest":
        return _latest(graph, times, held, generator)
    part = torch.zeros(edges, dtype=torch.int8)
    if kind == "leave-one-out":
        # A user's last interaction, and the one before. Equal or missing times fall at random.
        order = torch.randperm(edges, generator=generator)
        order = order if times is None else order[times[order].argsort(stable=True)]
        order = order[graph.edges()[0][order].argsort(stable=True)]
        wanted = [_TEST] * bool(options.test_share) + [_VALID] * bool(options.valid_share)
        for back, which in enumerate(wanted, 1):
            part[order[graph.offsets[1:][degrees > len(wanted)] - back]] = which
    elif times is not None and kind == "time":
        for which, share in held.items():
            part[times > times.kthvalue(max(1, edges - round(share * edges))).values] = which
    else:
        draws = torch.rand(edges, generator=generator, dtype=torch.float32)
        for which, share in held.items():
            part[draws < share] = which
        # Everyone keeps something to train on.
        lost = (torch.segment_reduce(draws, "max", offsets=graph.offsets) < held[_VALID]) & (
            degrees > 0
        )
        picks = torch.randint(2**62, (int(lost.sum()),), generator=generator) % degrees[lost]
        part[graph.offsets[:-1][lost] + picks] = _TRAIN
    return part


def _latest(
    graph: Graph, times: Tensor, held: dict[int, float], generator: torch.Generator
) -> Tensor:
    """Each user's last shares, rounded at random so that they hold for short histories too."""
    offsets, degrees = graph.offsets.numpy(), graph.degrees().numpy()
    rounding = torch.rand(len(degrees), generator=generator, dtype=torch.float64).numpy()
    later, test = (
        np.minimum(degrees * share + rounding, degrees - 1).astype(int) for share in held.values()
    )
    sizes = np.stack([degrees - later, later - test, test], 1)
    part = np.empty(graph.num_edges, np.int8)

    def assign(job: tuple[int, int, Any]) -> None:
        """A few users at a time, so that user, time and a shuffled place fit in one number."""
        first, last, shuffle = job
        start, count = offsets[first], len(shuffle)
        ranks = np.unique(times.numpy()[start : start + count], return_inverse=True)[1]
        users = np.repeat(np.arange(last - first), degrees[first:last])
        keys = (users * count + ranks)[shuffle] * count + np.arange(count)
        keys.sort()
        labels = np.tile(np.array([_TRAIN, _VALID, _TEST], np.int8), last - first)
        part[start + shuffle[keys % count]] = labels.repeat(sizes[first:last].ravel())

    cuts = np.searchsorted(offsets, np.arange(_CHUNK, graph.num_edges, _CHUNK))
    bounds = itertools.pairwise(np.unique([0, *cuts - 1, *cuts, len(degrees)]).tolist())
    jobs = (
        (a, b, torch.randperm(offsets[b] - offsets[a], generator=generator).numpy())
        for a, b in bounds
    )
    list(in_parallel(assign, jobs))
    return torch.from_numpy(part)
