"""From events to a `Split`: repeats merged, k-core filters, and the seeded splits."""

import torch
from torch import Tensor

from disen_ops.data.options import DataOptions
from disen_ops.data.split import DataError, Split, subset
from disen_ops.data.tables import Events
from disen_ops.graph import Graph

_TRAIN, _VALID, _TEST = range(3)


def split_events(name: str, events: Events, options: DataOptions, seed: int) -> Split:
    user_ids, item_ids = events.user_ids, events.item_ids
    edges, times = (events.users, events.items, (len(user_ids), len(item_ids))), events.times
    if times is None:
        graph = Graph.from_edges(*edges)
    else:  # an interaction happens when it first does
        graph, slots = Graph.with_slots(*edges)
        times = times.new_full((graph.num_edges,), torch.inf).scatter_reduce_(
            0, slots, times, "amin"
        )
        del slots
    dropped = events.dropped | {"repeated": len(events.users) - graph.num_edges}

    if max(options.min_user_interactions, options.min_item_interactions) > 1:
        keep = _core(graph, options)
        dropped["below the minimum interactions"] = int((~keep).sum())
        (users, rows), (items, cols) = (
            ids[keep].unique(return_inverse=True) for ids in graph.edges()
        )
        if len(rows) == 0:
            raise DataError(
                f"the minimum numbers of interactions leave nothing of {name}; lower them"
            )
        graph, times = (
            Graph.from_edges(rows, cols, (len(users), len(items))),
            None if times is None else times[keep],
        )
        user_ids, item_ids = (
            [user_ids[i] for i in users.tolist()],
            [item_ids[i] for i in items.tolist()],
        )

    graph = graph.binary()
    part = _assign(graph, times, options, torch.Generator().manual_seed(seed))
    protocol = {
        "split": options.split or "random",
        "seed": seed,
        "columns": events.columns,
        "dropped": {reason: count for reason, count in dropped.items() if count},
    }
    train, valid, test = (subset(graph, part == which) for which in (_TRAIN, _VALID, _TEST))
    return Split(name, train, valid, test, user_ids, item_ids, protocol, mask_valid=True)


def _core(graph: Graph, options: DataOptions) -> Tensor:
    """The edges of the largest subgraph in which every user and item has its minimum."""
    rows, cols = graph.edges()
    alive = torch.arange(len(rows))
    while True:
        keep = rows.bincount()[rows] >= options.min_user_interactions
        keep &= cols.bincount()[cols] >= options.min_item_interactions
        if keep.all():
            return torch.zeros(graph.num_edges, dtype=torch.bool).index_fill_(0, alive, True)
        rows, cols, alive = rows[keep], cols[keep], alive[keep]


def _assign(
    graph: Graph, times: Tensor | None, options: DataOptions, generator: torch.Generator
) -> Tensor:
    """Each edge's part."""
    edges, degrees = graph.num_edges, graph.degrees()
    part = torch.zeros(edges, dtype=torch.int8)
    held = {_VALID: sum(options.shares()), _TEST: options.shares()[1]}
    if options.split == "leave-one-out":
        # A user's last interaction, and the one before. Equal or missing times fall at random.
        order = torch.randperm(edges, generator=generator)
        order = order if times is None else order[times[order].argsort(stable=True)]
        order = order[graph.edges()[0][order].argsort(stable=True)]
        ends = graph.offsets[1:][degrees >= 3]
        part[order[ends - 2]], part[order[ends - 1]] = _VALID, _TEST
    elif options.split == "time":
        if times is None:
            raise DataError("a split by time needs a table with a time column")
        for which, share in held.items():
            part[times > times.kthvalue(max(1, edges - round(share * edges))).values] = which
    else:
        draws = torch.rand(edges, generator=generator)
        for which, share in held.items():
            part[draws < share] = which
        # Everyone keeps something to train on.
        lost = (torch.segment_reduce(draws, "max", offsets=graph.offsets) < held[_VALID]) & (
            degrees > 0
        )
        picks = torch.randint(2**62, (int(lost.sum()),), generator=generator) % degrees[lost]
        part[graph.offsets[:-1][lost] + picks] = _TRAIN
    return part
