"""Two domains: the CDRIB layout, and a cold-start split of any two with shared user ids."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.data.growing import pooled_domain
from disen_ops.data.read.columns import BOTH_IDS
from disen_ops.data.read.folders import part_files
from disen_ops.data.research import read_research
from disen_ops.data.split import CrossSplit, Split
from disen_ops.graph import Graph

_JUDGED_USERS = 3000


def cdrib_sibling(folder: Path) -> Path | None:
    """`<b>_<a>` beside a folder `<a>_<b>`, if both exist."""
    folder = folder.resolve()
    first, _, second = folder.name.partition("_")
    sibling = folder.parent / f"{second}_{first}"
    is_pair = sibling != folder and all(
        f.is_dir() and "train" in part_files(f) for f in (folder, sibling)
    )
    return sibling if is_pair else None


def read_cdrib(folder: Path) -> CrossSplit:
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
        dataclasses.replace(read_research(f), name=f.name.partition("_")[0])
        for f in (folder.resolve(), sibling)
    ]
    held_out = [(d.valid.degrees() + d.test.degrees()).nonzero()[:, 0] for d in domains]
    if not all(map(len, held_out)):
        raise DataError(f"{folder} and {sibling} both need held-out users, which mark the overlap")
    count = int(torch.cat(held_out).max()) + 1
    for domain, cold in zip(domains, held_out, strict=True):
        if count > len(domain.user_ids) or domain.user_ids[-1] != str(len(domain.user_ids) - 1):
            raise DataError(f"{domain.name} does not number its users as the CDRIB layout does")
        if len(leaked := cold[domain.train.degrees()[cold] > 0]):
            raise DataError(f"user {leaked[0]} is held out of {domain.name} but trains in it too")
    a, b = (
        dataclasses.replace(
            d, user_ids=[*d.user_ids[:count], *(f"{d.name}:{user}" for user in d.user_ids[count:])]
        )
        for d in domains
    )
    return CrossSplit((a, b), torch.arange(count)[:, None].repeat(1, 2))


def cold_start_split(a: Split, b: Split, *, seed: int, cold_share: float = 0.2) -> CrossSplit:
    """Holds out a share of the users who are in both domains, half of them from each.

    All parts of `a` and `b` are pooled first. A cold user's interactions in the domain where it is
    cold are divided evenly between validation and test.
    """
    if not 0 < cold_share < 1:
        raise DataError(f"the share of cold users must be between 0 and 1, not {cold_share}")
    if a.name == b.name:
        a, b = (dataclasses.replace(d, name=f"{d.name}_{s}") for d, s in ((a, "a"), (b, "b")))
    graphs = pooled_domain(a).train, pooled_domain(b).train
    numbers = {user: number for number, user in enumerate(b.user_ids)}
    pairs = [(number, numbers[user]) for number, user in enumerate(a.user_ids) if user in numbers]
    shared = torch.tensor(pairs, dtype=torch.int64).view(-1, 2)
    active = shared[
        (graphs[0].degrees()[shared[:, 0]] > 0) & (graphs[1].degrees()[shared[:, 1]] > 0)
    ]
    if len(active) < 3:
        raise DataError(
            f"{a.name} and {b.name} have {len(active) or 'no'} users in common (their ids look like"
            f" {a.user_ids[0]!r} and {b.user_ids[0]!r}), and at least 3 are needed; if the user and"
            " item columns are swapped, give ",
            *BOTH_IDS,
        )
    generator = torch.Generator().manual_seed(seed)
    each = min(max(1, round(cold_share * len(active) / 2)), (len(active) - 1) // 2)
    cold = active[torch.randperm(len(active), generator=generator)[: 2 * each]].view(2, each, 2)
    protocol = {"split": f"cold start: {cold_share:.0%} of shared users, seed {seed}"}
    notes, judged = [], active[:: -(-len(active) // _JUDGED_USERS)]
    if _agreement(*(graph.select(judged[:, side]) for side, graph in enumerate(graphs))) < 3:
        notes.append(
            f"the shared users' tastes in {a.name} tell nothing of those in {b.name}; check that"
            " equal ids are the same people"
        )

    def held_out(side: int, domain: Split) -> Split:
        graph = graphs[side]
        is_cold = torch.isin(graph.edges()[0], cold[side, :, side])
        is_test = _random_half(is_cold, generator)
        train, valid, test = (
            graph.filtered(keep) for keep in (~is_cold, is_cold & ~is_test, is_test)
        )
        told = domain.protocol | protocol
        if side and notes:
            told["notes"] = [*told.get("notes", []), *notes]
        return dataclasses.replace(
            domain, train=train, valid=valid, test=test, protocol=told, mask_valid=False
        )

    return CrossSplit((held_out(0, a), held_out(1, b)), shared)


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


def _random_half(among: Tensor, generator: torch.Generator) -> Tensor:
    count = int(among.sum())
    return among.masked_scatter(among, torch.randperm(count, generator=generator) % 2 == 0)
