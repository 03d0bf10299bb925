"""Two domains: the CDRIB layout, and the splits of any two with shared user ids."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import ALONE, Team
from disen_ops.data import by_time
from disen_ops.data.division import divided
from disen_ops.data.growing import pooled_domain
from disen_ops.data.holdout import described, has_enough_to_judge
from disen_ops.data.options import DataOptions
from disen_ops.data.read.columns import BOTH_IDS
from disen_ops.data.read.folders import part_files
from disen_ops.data.research import read_research
from disen_ops.data.split import PARTS, CrossSplit, Split, overlap_of
from disen_ops.data.timeline import window_of
from disen_ops.graph import Graph
from disen_ops.graph.share import gathered_rows

_JUDGED_USERS = 3000
_JUDGING_ALL = {
    "judges_warm_users": True,
    "overstates": f"the figures overstate those of cold users: fewer than {by_time.ENOUGH_USERS}"
    " cross over after a date, so the users who are known in both domains are judged too",
}
_SHARE = Option("cold_share")


def cdrib_sibling(folder: Path) -> Path | None:
    """`<b>_<a>` beside a folder `<a>_<b>`, if both exist."""
    folder = folder.resolve()
    first, _, second = folder.name.partition("_")
    sibling = folder.parent / f"{second}_{first}"
    is_pair = sibling != folder and all(
        f.is_dir() and "train" in part_files(f) for f in (folder, sibling)
    )
    return sibling if is_pair else None


def read_cdrib(folder: Path, team: Team = ALONE) -> CrossSplit:
    """Reads `<a>_<b>` as domain a, and its sibling `<b>_<a>` as domain b.

    Only ids up to the highest held-out one are the same people in both. Users above it get their
    domain's name as a prefix, so that equal numbers are never taken for one person.
    """
    if (sibling := cdrib_sibling(folder)) is None:
        raise DataError(
            f"DisCo needs two domains: give two files, or a folder <a>_<b> with <b>_<a> beside it;"
            f" {folder} is neither"
        )
    domains = [
        dataclasses.replace(read_research(f, None, team), name=f.name.partition("_")[0])
        for f in (folder.resolve(), sibling)
    ]
    held_out = [
        d.axis.joined(d.valid.degrees() + d.test.degrees()).nonzero()[:, 0] for d in domains
    ]
    if not all(map(len, held_out)):
        raise DataError(f"{folder} and {sibling} both need held-out users, which mark the overlap")
    count = int(torch.cat(held_out).max()) + 1

    def renamed(domain: Split, cold: Tensor) -> Split:
        ids, trained = domain.all_user_ids(), domain.axis.joined(domain.train.degrees()) > 0
        if count > len(ids) or ids[-1] != str(len(ids) - 1):
            raise DataError(f"{domain.name} does not number its users as the CDRIB layout does")
        if len(leaked := cold[trained[cold]]):
            raise DataError(f"user {leaked[0]} is held out of {domain.name} but trains in it too")
        ids = [*ids[:count], *(f"{domain.name}:{user}" for user in ids[count:])]
        return dataclasses.replace(domain, user_ids=domain.axis.cut_ids(ids))

    a, b = map(renamed, domains, held_out)
    return _together(a, b, torch.arange(count)[:, None].repeat(1, 2))


def _together(a: Split, b: Split, shared: Tensor) -> CrossSplit:
    """If ranks have read them, each person's two histories come to one rank."""
    return divided(CrossSplit((a, b), shared), b.team if a.team.is_alone else a.team)


def cross_split(a: Split, b: Split, options: DataOptions, seed: int) -> CrossSplit:
    """By date, if both domains have times and enough users return; else `cold_start_split`."""
    if options.split in ("latest", "leave-one-out"):
        options.refuse(["split"], "two domains, unless it is time or random")
    is_timed = bool(a.timeline and b.timeline)
    if options.split == "time" and not is_timed:
        raise DataError(Option("split", "time"), " needs a time column in both domains")
    if not is_timed and options.split != "random":
        options.refuse(["time_column", "time_format"], "two domains, unless both have times")
    linked = _linked(a, b)
    if is_timed:
        data = _by_date(linked, options.shares(), seed)
        if data and has_enough_to_judge(data, options.shares()):
            return data
        if data:
            first, second = (described(d, _JUDGING_ALL, seed) for d in data.domains)
            data = CrossSplit((first, second), data.shared)
            if options.split or has_enough_to_judge(data, options.shares()):
                return data
        if options.split:
            raise DataError(f"no user is in both {a.name} and {b.name} before validation begins")
        note = f"fewer than {by_time.ENOUGH_USERS} known users return for a split by date"
        b = described(linked.domains[1], {"overstates": by_time.OVERSTATES}, seed, [note])
        linked = CrossSplit((linked.domains[0], b), linked.shared)
    options.refuse(["valid_share", "test_share"], "users who are held out at random; see ", _SHARE)
    return _with_cold_users(linked, seed, options.cold_share)


def _linked(a: Split, b: Split) -> CrossSplit:
    """Both domains whole, with the users who have the same id in each."""
    if a.name == b.name:
        a, b = (dataclasses.replace(d, name=f"{d.name}_{s}") for d, s in ((a, "a"), (b, "b")))
    a, b = pooled_domain(a), pooled_domain(b)
    ids_a, ids_b = a.all_user_ids(), b.all_user_ids()
    numbers = {user: number for number, user in enumerate(ids_b)}
    pairs = [(number, numbers[user]) for number, user in enumerate(ids_a) if user in numbers]
    shared = torch.tensor(pairs, dtype=torch.int64).view(-1, 2)
    active = overlap_of(shared, [d.axis.joined(d.train.degrees()) for d in (a, b)])
    if len(active) < 3:
        raise DataError(
            f"{a.name} and {b.name} have {len(active) or 'no'} users in common (their ids look like"
            f" {ids_a[0]!r} and {ids_b[0]!r}), and at least 3 are needed; if the user and"
            " item columns are swapped, give ",
            *BOTH_IDS,
        )
    judged = active[:: -(-len(active) // _JUDGED_USERS)]
    if _agreement(*map(gathered_rows, (a.train, b.train), judged.T)) < 3:
        note = (
            f"the shared users' tastes in {a.name} tell nothing of those in {b.name}; check that"
            " equal ids are the same people"
        )
        told = b.protocol | {"notes": [*b.protocol.get("notes", []), note]}
        b = dataclasses.replace(b, protocol=told)
    return _together(a, b, shared)


def _by_date(data: CrossSplit, shares: by_time.Shares, seed: int) -> CrossSplit | None:
    """Both domains at the same dates. None if, before those, they have no user in common."""
    timelines = [domain.timeline for domain in data.domains if domain.timeline]
    times = torch.cat([timeline.times for timeline in timelines])
    team = data.domains[0].team
    dates, window = by_time.dates_of(times, shares, team), window_of(times, team)
    facts, domains = {"split": "time", "dates": by_time.in_words(dates)}, []
    with contextlib.suppress(DataError):
        for domain, timeline in zip(data.domains, timelines, strict=True):
            timeline = by_time.by_date(dataclasses.replace(timeline, window=window), dates)
            domains.append(described(domain.divided_as(timeline), facts, seed))
        return CrossSplit((domains[0], domains[1]), data.shared)
    return None


def cold_start_split(a: Split, b: Split, *, seed: int, cold_share: float = 0.2) -> CrossSplit:
    """Holds out a share of the users who are in both domains, half of them from each.

    All parts of `a` and `b` are pooled first. A cold user's interactions in the domain where it is
    cold are divided evenly between validation and test.
    """
    return _with_cold_users(_linked(a, b), seed, cold_share)


def _with_cold_users(data: CrossSplit, seed: int, cold_share: float) -> CrossSplit:
    if not 0 < cold_share < 1:
        raise DataError(f"the share of cold users must be between 0 and 1, not {cold_share}")
    active, generator = data.whole_overlap(), torch.Generator().manual_seed(seed)
    each = min(max(1, round(cold_share * len(active) / 2)), (len(active) - 1) // 2)
    cold = active[torch.randperm(len(active), generator=generator)[: 2 * each]].view(2, each, 2)
    facts = {"split": f"cold start: {cold_share:.0%} of shared users, seed {seed}"}

    def held_out(side: int) -> Split:
        domain = data.domains[side]
        users, degrees = domain.axis, domain.axis.joined(domain.train.degrees())
        lengths = degrees * torch.isin(torch.arange(len(degrees)), cold[side, :, side])
        is_cold = (users.cut(lengths) > 0).repeat_interleave(domain.train.degrees())
        halves = torch.randperm(int(lengths.sum()), generator=generator) % 2 == 0
        is_test = is_cold.masked_scatter(is_cold, users.cut(halves, lengths))
        kept = ~is_cold, is_cold & ~is_test, is_test
        parts: dict[str, Any] = dict(zip(PARTS, map(domain.train.filtered, kept), strict=True))
        protocol = domain.protocol | facts
        return dataclasses.replace(
            domain, **parts, protocol=protocol, mask_valid=False, timeline=None
        )

    return CrossSplit((held_out(0), held_out(1)), data.shared)


def _agreement(a: Graph, b: Graph) -> float:
    """Whether users who are alike in one domain are alike in the other, in standard errors.

    It is Mantel's statistic on their cosines, less what their activity and popular items explain.
    """

    def likeness(graph: Graph) -> Any:
        rows = graph.binary().to_scipy()
        common = (rows @ rows.T).toarray()
        norms = np.sqrt(common.diagonal())
        cosines = common / norms / norms[:, None]
        np.fill_diagonal(cosines, 0)
        means = cosines.sum(1) / (len(cosines) - 1)
        cosines += means.mean() - means - means[:, None]
        np.fill_diagonal(cosines, 0)
        return cosines

    one, other = likeness(a), likeness(b)
    spread = np.sqrt(2 * (one**2).mean() * (other**2).sum())
    return float((one * other).sum() / spread) if spread > 1e-6 else 0.0
