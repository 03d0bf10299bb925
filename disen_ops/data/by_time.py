"""Which events of a log with times are held out: those after a date, or each user's latest.

Neither divides a session: events of one user that follow each other within half an hour.
"""

import math

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.team import Team
from disen_ops.data.read.values import Floats
from disen_ops.data.timeline import TEST, TRAIN, VALID, Timeline, as_date, quantile

ENOUGH_USERS = 50
"""With fewer users to judge after a date, the default split is not by date."""
OVERSTATES = (
    "the figures overstate what the lists will score next: the split is not by date, so the model"
    " learns from events that are later than some that it is judged on"
)

_PAUSE, _LONGEST_SESSION = 1800.0, 48  # in seconds; in pauses
_LEEWAY = 0.1  # of a share, by which its date may move to a quiet moment

Shares = tuple[float, float]
"""Of the events, for validation and for the test."""


def _pause(timeline: Timeline) -> float:
    """The longest gap within a session. It is shorter where the times only count the events."""
    start, end = (quantile(timeline.times, share, timeline.axis.team) for share in (0.01, 0.99))
    return min(_PAUSE, (end - start) / 10_000)


def _sessions(users: Tensor, times: Tensor, pause: float) -> tuple[Tensor, Tensor]:
    """The events in order of user and time; and in that order, which of them begin a session."""
    order = torch.from_numpy(times.numpy().argsort())
    order = order[users[order].argsort(stable=True)]
    begins = torch.ones(len(order), dtype=torch.bool)
    begins[1:] = (users[order].diff() != 0) | (times[order].diff() > pause)
    return order, begins


def dates_of(times: Tensor, shares: Shares, team: Team) -> list[float]:
    """When validation and the test begin. A part with no share begins where the next does."""
    return [_date(times, share, team) if share else np.inf for share in (sum(shares), shares[1])]


def _date(times: Tensor, share: float, team: Team) -> float:
    """The end of the longest gap that leaves about this share of the events after it."""
    total = team.sum(len(times))
    wanted, leeway = share * total, _LEEWAY * share * total
    ends = math.floor(total - wanted - leeway) - 1, math.ceil(total - wanted + leeway)
    low, high = (team.nth(times.numpy(), min(max(end, 0), total - 1)) for end in ends)
    distinct, later = _moments(times.numpy(), low, high, team)
    if not len(gaps := np.diff(distinct)):
        return np.inf
    misses = np.abs(later[:-1] - wanted)
    near = np.flatnonzero(misses <= max(leeway, misses.min()))
    quietest = near[np.lexsort((misses[near], -gaps[near]))[0]]
    return float(distinct[quietest + 1])


def _moments(times: Floats, low: float, high: float, team: Team) -> tuple[Floats, Floats]:
    """The team's distinct times within bounds, and the next on each side; and the events after."""
    low = team.max(float(times.max(where=times < low, initial=-np.inf)))
    high = team.min(float(times.min(where=times > high, initial=np.inf)))
    own = np.unique(times[(times >= low) & (times <= high)], return_counts=True)
    moments, counts = map(np.concatenate, zip(*team.gathered(own), strict=True))
    distinct, places = np.unique(moments, return_inverse=True)
    return distinct, team.count(times >= low) - np.bincount(places, counts).cumsum()


def by_date(timeline: Timeline, dates: list[float]) -> Timeline:
    """A session that is under way at a date stays with what came before."""
    users, times = timeline.users, timeline.times
    parts, pause = torch.full_like(timeline.parts, TRAIN), _pause(timeline)
    for part, date in zip((VALID, TEST), dates, strict=True):
        is_later = times >= date
        near = ((times >= date - pause) & (times < date + _LONGEST_SESSION * pause)).nonzero()[:, 0]
        order, begins = _sessions(users[near], times[near], pause)
        is_later[near[order]] = is_later[near[order][begins]][begins.cumsum(0) - 1]
        parts[is_later] = part
    return timeline.divided(parts)


def in_words(dates: list[float]) -> str:
    named = zip(("validation", "the test"), dates, [dates[1], np.inf], strict=True)
    return ", ".join(f"{part} from {as_date(start)}" for part, start, end in named if start < end)


def latest(timeline: Timeline, shares: Shares, generator: torch.Generator) -> Timeline:
    """Each user's last sessions. Where few users have two, only equal times stay together."""
    order, begins = _sessions(timeline.users, timeline.times, _pause(timeline))
    users, events = timeline.users[order], timeline.lengths()
    axis, has_two = timeline.axis, users[begins].bincount() > 1
    if axis.team.count(has_two) < min(ENOUGH_USERS, axis.length(len(events)) / 2):
        order, begins = _sessions(timeline.users, timeline.times, 0)
    starts = begins.nonzero()[:, 0]
    sizes, owners = starts.diff(append=torch.tensor([len(order)])), users[starts]
    earlier = starts - (events.cumsum(0) - events)[owners]
    # A session goes where a random event of it would, so the shares hold for short histories too.
    rounding = axis.cut(
        torch.rand(axis.length(len(events)), generator=generator, dtype=torch.float64)
    )
    left = 1 - (earlier + rounding[owners] * sizes) / events[owners]
    of_session = torch.full_like(starts, TRAIN, dtype=torch.int8)
    for part, share in ((VALID, sum(shares)), (TEST, shares[1])):
        of_session[(left < share) & (earlier > 0)] = part
    parts = torch.empty_like(timeline.parts)
    parts[order] = of_session.repeat_interleave(sizes)
    return timeline.divided(parts, is_by_date=False)
