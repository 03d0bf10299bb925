"""Which of torchrun's ranks owns each user, and how a user's rows come to that rank."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from disen_ops.common.team import Team
from disen_ops.data.pairs import Pairs
from disen_ops.data.problem import Data, domains_of
from disen_ops.data.split import PARTS, CrossSplit, Split, overlap_of
from disen_ops.data.timeline import Timeline
from disen_ops.graph.axes import WHOLE, Axis, SharedAxis
from disen_ops.graph.csr import edge_rows, starts_of
from disen_ops.graph.share import moved
from disen_ops.graph.spread import whole_of

AnyData = TypeVar("AnyData", bound=Data)

_IMBALANCE = 1.03  # in edges: the busiest rank's over the mean, up to which no user is moved


def dealt(loads: Tensor, team: Team) -> Tensor:
    """Each user's rank. Dealing the busiest first, back and forth, evens out users and edges."""
    owners, turns = torch.empty_like(loads), torch.arange(len(loads)) % (2 * team.size)
    owners[loads.argsort(descending=True, stable=True)] = turns.minimum(2 * team.size - 1 - turns)
    return owners


def axis_of(owners: Tensor, team: Team) -> SharedAxis:
    return SharedAxis((owners == team.rank).nonzero()[:, 0], len(owners), 0)


def axes_for(degrees: Sequence[Tensor], shared: Tensor | None, team: Team) -> list[Axis]:
    """Each domain's, from the job's training degrees. With too few users, every rank has all."""
    if team.is_alone:
        return [WHOLE] * len(degrees)
    owners, fewest = [dealt(each, team) for each in degrees], int(degrees[0].count_nonzero())
    if shared is not None:  # a user of both domains lives on one rank
        a, b = overlap_of(shared, degrees).T
        owners[0][a], fewest = dealt(degrees[0][a] + degrees[1][b], team), len(a)
        owners[1][shared[:, 1]] = owners[0][shared[:, 0]]
    return [axis_of(each, team) if fewest >= team.size else WHOLE for each in owners]


def divided(data: AnyData, team: Team) -> AnyData:
    """This member's share, from the whole or from any other share. A team of one gets the whole."""
    domains = domains_of(data)
    if all(domain.team == team for domain in domains) and (team.is_alone or _is_even(data, team)):
        return data
    degrees = [domain.axis.joined(domain.train.degrees()) for domain in domains]
    shared = data.shared if isinstance(data, CrossSplit) else None
    first, *others = map(_moved, domains, axes_for(degrees, shared, team))
    return cast(AnyData, first if shared is None else CrossSplit((first, others[0]), shared))


def _is_even(data: Data, team: Team) -> bool:
    """Whether every rank can train on the share that it has, and in about the same time."""
    if isinstance(data, CrossSplit):
        a, b = (d.axis.numbers(ids) for d, ids in zip(data.domains, data.shared.T, strict=True))
        if team.any((a < 0) != (b < 0)) or not team.min(len(data.overlap())):
            return False
    edges = team.gathered(sum(domain.train.num_edges for domain in domains_of(data)))
    return min(edges) > 0 and max(edges) * team.size <= _IMBALANCE * sum(edges)


def _moved(domain: Split, users: Axis) -> Split:
    parts: dict[str, Any] = {part: moved(domain.part(part), users) for part in PARTS}
    rejected = domain.rejected
    if users is WHOLE:
        pairs: Any = map(whole_of, rejected.columns())
        rejected = Pairs(rejected.user_ids, rejected.item_ids, *pairs)
    return dataclasses.replace(
        domain,
        **parts,
        user_ids=users.cut_ids(domain.all_user_ids()),
        rejected=rejected,
        timeline=domain.timeline and _moved_events(domain.timeline, users),
    )


def _moved_events(timeline: Timeline, users: Axis) -> Timeline:
    before, own = timeline.axis, timeline.lengths()
    lengths = before.joined(own)
    columns: dict[str, Any] = {
        name: users.cut(before.spread(column, own), lengths)
        for name in ("items", "times", "weights", "parts")
        if (column := getattr(timeline, name)) is not None
    }
    own = users.cut(lengths)
    rows, shape = edge_rows(starts_of(own)), (len(own), timeline.shape[1])
    return dataclasses.replace(timeline, users=rows, shape=shape, axis=users, **columns)
