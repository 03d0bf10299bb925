"""New events for a run: read as its own data was, and added to that data."""

import collections
import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa  # type: ignore[import-untyped]

from disen_ops.common.errors import DataError, Option
from disen_ops.data.growing import NewEvents, pooled_domain, with_events
from disen_ops.data.loading import locate, read_source
from disen_ops.data.options import EVENT_OPTIONS
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.read.columns import BOTH_IDS
from disen_ops.data.read.decisions import Decisions, ReadOptions
from disen_ops.data.read.events import ZERO_LABEL, to_events
from disen_ops.data.read.folders import part_files
from disen_ops.data.read.numbering import rules_of
from disen_ops.data.read.sources import read_files
from disen_ops.data.read.values import DISLIKE
from disen_ops.data.split import Split, edges_of
from disen_ops.graph import Graph


class Added(TypedDict):
    """What a batch held, as JSON can."""

    interactions: int
    rejected: int
    new_users: int
    new_items: int
    dropped: dict[str, int]
    """Rows, by reason."""
    fingerprints: list[str | None]
    """Of each domain's events: the same in any order, and another for those of another day."""


@dataclasses.dataclass(frozen=True)
class _Batch:
    """One domain's."""

    events: NewEvents
    dropped: dict[str, int]
    occasions: str = ""
    is_by_place: bool = False
    """Whether nothing but their order told the users from the items."""

    def require_order_of(self, domain: Split) -> None:
        """A run that recorded no layout may have had its items first. Their ids then show it."""
        users, items = set(self.events.user_ids), set(self.events.item_ids)
        straight = len(users & set(domain.user_ids)) + len(items & set(domain.item_ids))
        swapped = len(items & set(domain.user_ids)) + len(users & set(domain.item_ids))
        if swapped > 2 * straight:
            raise DataError(
                "the events have no header, and their users look like the run's items; give the"
                " positions, from 1, of ",
                *BOTH_IDS,
            )

    def item_ids(self) -> set[str]:
        return {*self.events.item_ids, *self.events.rejected.item_ids}

    def fingerprint(self) -> str:
        events, rejected = self.events, self.events.rejected
        ids = rejected.user_ids, rejected.item_ids
        named = [events.user_ids, events.item_ids, *ids, self.occasions]
        digest = hashlib.sha256(json.dumps(named).encode())
        for graph in (events.graph, rejected.among(*ids)):
            for part in (graph.offsets, graph.cols, graph.weight):
                digest.update(part.numpy().data)
        if events.rows:
            digest.update(events.rows[2].sort().values.numpy().data)
        return digest.hexdigest()[:16]


def with_batch(
    data: Data,
    batch: Any,
    recorded: Mapping[str, Any],
    given: Mapping[str, Any] | None = None,
    side: int | None = None,
) -> tuple[Data, Added]:
    """A run's data with a batch of new events, and what that added.

    A batch with interactions pools the held-out parts into training. One with none leaves the
    graphs alone, and its rejected pairs are still remembered.

    Args:
        batch: any source of one table; or a tuple of them, one for each domain.
        recorded: the options that the run's data was read with.
        given: options for this batch, which come before those.
        side: the domain of a single source. By default its items tell.
    """
    given, domains = given or {}, domains_of(data)
    if refused := sorted(set(given) - set(EVENT_OPTIONS)):
        raise DataError(
            "an update takes options for reading events, and ", Option(refused[0]), " is not one"
        )
    sources = batch if isinstance(batch, tuple) else (batch,)
    if len(sources) not in (1, len(domains)) or (sources[1:] and side is not None):
        raise DataError("give one source of events, or one for each of a run's two domains")
    options = [_options(domain, recorded, given) for domain in domains]
    if len(sources) == len(domains):
        read = dict(enumerate(map(_read, sources, options)))
    elif side is not None:
        read = {side: _read(sources[0], options[side])}
    else:
        read = _read_for_either(sources[0], options, domains)

    for place, each in read.items():
        if each.is_by_place:
            each.require_order_of(domains[place])

    batches = [read.get(place) for place in range(len(domains))]
    events = [each.events if each else None for each in batches]
    grown = with_events(data, events, weights_add=options[0].weight_column is not None)
    pairs = list(zip(domains_of(grown), domains, strict=True))
    dropped = (collections.Counter(each.dropped) for each in read.values())
    return grown, Added(
        interactions=sum(each.graph.num_edges for each in events if each),
        rejected=sum(len(each.rejected) for each in events if each),
        new_users=sum(len(new.user_ids) - len(old.user_ids) for new, old in pairs),
        new_items=sum(len(new.item_ids) - len(old.item_ids) for new, old in pairs),
        dropped=dict(sum(dropped, collections.Counter[str]())),
        fingerprints=[each.fingerprint() if each else None for each in batches],
    )


def _decisions_of(domain: Split) -> Decisions:
    """As recorded; or, for generated data and runs of formats 1 and 2, what the data shows."""
    protocol = domain.protocol
    if "reading" in protocol:
        return Decisions.from_json(protocol["reading"])
    ids = {"user": domain.user_ids, "item": domain.item_ids}
    events = [event for counts in protocol.get("events", {}).values() for event in counts]
    columns = protocol.get("columns", {})
    return Decisions(
        encoding=protocol.get("encoding"),
        columns={role: name for role, name in columns.items() if role != "weight"},
        ids={role: rules_of(pa.array(names, pa.large_string())) for role, names in ids.items()},
        zero_is_dislike=True if ZERO_LABEL in protocol.get("dropped", {}) else None,
        counted_events=list(filter(DISLIKE.fullmatch, events)),
    )


def _options(domain: Split, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> ReadOptions:
    earlier = _decisions_of(domain)
    names = set(EVENT_OPTIONS) - set(given)
    if earlier.names:  # which show whether a first row is the header
        names.discard("header")
    inherited = {name: value for name, value in recorded.items() if name in names}
    written_as = earlier.date_formats.get(earlier.columns.get("time", ""))
    if written_as and "time_format" in names:
        inherited.setdefault("time_format", written_as)
    return ReadOptions(
        **inherited,
        **given,
        split=None if domain.timeline else "random",  # with which no time is parsed
        earlier=earlier,
        is_update=True,
        inherited=frozenset(inherited),
    )


def _read_for_either(
    source: Any, options: list[ReadOptions], domains: tuple[Split, ...]
) -> dict[int, _Batch]:
    """A batch as read for the one of two domains that knows most of its items."""
    question = DataError(
        "the items do not tell whose events these are; say so with ", Option("domain")
    )
    if options[0] == options[1]:
        read = dict.fromkeys(range(2), _read(source, options[0]))
    elif isinstance(source, str | os.PathLike) and _is_stream(Path(source)):
        raise question
    else:
        read, errors = {}, []
        for side in range(2):
            try:
                read[side] = _read(source, options[side])
            except DataError as error:
                errors.append(error)
        if errors and not any(b.item_ids() & set(domains[s].item_ids) for s, b in read.items()):
            raise errors[0]
    known = [
        len(read[side].item_ids() & set(domain.item_ids)) if side in read else 0
        for side, domain in enumerate(domains)
    ]
    if min(known) * 2 >= max(known) and any(each.item_ids() for each in read.values()):
        raise question
    side = known.index(max(known))
    return {side: read[side]}


def _is_stream(path: Path) -> bool:
    """Whether it can be read only once."""
    return str(path) == "-" or path.is_fifo() or path.is_char_device()


def _read(source: Any, options: ReadOptions) -> _Batch:
    if isinstance(source, Split):
        options.refuse(EVENT_OPTIONS, "a Split, which is already read and split")
        return _of_split(source)
    path = locate(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir() and "train" in (parts := part_files(path)):
        files = [file for files in parts.values() for file in files]
        sources, where = read_files(files, options), str(path)
    else:
        sources, where = read_source(source, options)
    events = to_events(sources, options, where)
    ids, dropped = (events.user_ids, events.item_ids), events.protocol["dropped"]
    graph = Graph.from_edges(events.users, events.items, list(map(len, ids)), events.weights)
    if repeated := len(events.users) - graph.num_edges:
        dropped["repeated"] = repeated
    graph = graph.binary() if events.weights is None else graph
    # The run's first ratings may come in a batch, and then they set the scale.
    scale = Decisions(zero_is_dislike=events.protocol["reading"].get("zero_is_dislike"))
    protocol = {"reading": options.earlier.completed_by(scale).to_json()}
    new = NewEvents(graph, *ids, events.rejected, protocol)
    if events.times is not None:
        rows = events.users, events.items, events.times, events.weights
        new = dataclasses.replace(new, rows=rows)
    is_told = options.earlier.names or options.user_column
    is_by_place = not is_told and events.protocol["columns"].get("user") == "column 1"
    return _Batch(new, dropped, events.occasions, is_by_place)


def _of_split(split: Split) -> _Batch:
    """Without the ids that have no interaction."""
    rows, cols, weights = edges_of(pooled_domain(split).train)
    (users, rows), (items, cols) = (ids.unique(return_inverse=True) for ids in (rows, cols))
    events = NewEvents(
        Graph.from_edges(rows, cols, (len(users), len(items)), weights),
        [split.user_ids[user] for user in users.tolist()],
        [split.item_ids[item] for item in items.tolist()],
        split.rejected,
    )
    return _Batch(events, split.protocol.get("dropped", {}))
