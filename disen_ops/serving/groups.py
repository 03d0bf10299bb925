"""The intents that a user sees: groups of a model's finished items. See docs/intents.md."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from disen_ops.reference import unit

MOST_INTENTS = 24
_FITTED_ITEMS, _BLOCK_ROWS = 10_000, 2**14
_STARTS, _ROUNDS = 4, 25


class Groups(NamedTuple):
    """On the CPU. The intents are numbered from the largest share down."""

    labels: Tensor
    """[items]: each one's intent, or -1 if it was never trained on."""
    shares: Tensor
    """[intents]: of all interactions."""
    members: list[Tensor]
    """Each intent's items, most telling first."""

    def spread(self, items: Tensor, weights: Tensor) -> Tensor:
        """[intents]: the share of these items' weight that is in each; all 0 if there is none."""
        totals = self.shares.new_zeros(len(self.shares) + 1)
        totals.index_add_(0, self.labels[items] + 1, weights.double())
        return totals[1:] / totals.sum().clamp(min=1e-30)


def grouped(vectors: Tensor, counts: Tensor) -> Groups:
    """Spherical k-means, in which an item weighs as many users as it has had.

    It is seeded and in float64, so that a run has the same intents wherever it is loaded.
    """
    vectors, counts = vectors.cpu(), counts.cpu().double()
    trained = int(counts.count_nonzero())
    popular = counts.argsort(descending=True, stable=True)[: min(trained, _FITTED_ITEMS)]
    tastes, weights = _tastes(vectors[popular], counts[popular]), counts[popular]
    count = min(MOST_INTENTS, max(1, round(math.sqrt(trained / 2))))
    centres = _best_centres(tastes(vectors[popular], weights), weights, count)

    blocks = map(tastes, vectors.split(_BLOCK_ROWS), counts.split(_BLOCK_ROWS))
    nearest = [(block @ centres.T).max(dim=1) for block in blocks]
    closeness, labels = map(torch.cat, zip(*nearest, strict=True))
    totals = labels.bincount(counts)
    ranked = totals.argsort(descending=True, stable=True)
    labels = ranked.argsort()[labels].masked_fill(counts == 0, -1)
    shares = totals[ranked][: int(totals.count_nonzero())] / totals.sum()

    # By closeness alone, the first would be items that hardly anyone knows.
    telling = (closeness * counts.sqrt()).argsort(descending=True, stable=True)
    in_order = labels[telling]
    return Groups(labels, shares, [telling[in_order == intent] for intent in range(len(shares))])


def _tastes(vectors: Tensor, counts: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """From items and their counts to unit vectors, without what a count alone predicts of one.

    That is the weighted regression of these vectors on their log counts.
    """
    points, weights = unit(vectors.double()), counts / counts.sum()
    common, usual = weights @ points, weights @ counts.log()
    excess = counts.log() - usual
    slope = (weights * excess) @ (points - common) / (weights @ excess.square()).clamp(min=1e-6)

    def tastes(rows: Tensor, their_counts: Tensor) -> Tensor:
        predicted = common + (their_counts.clamp(min=1).log() - usual).outer(slope)
        return unit(unit(rows.double()) - predicted)

    return tastes


def _best_centres(points: Tensor, weights: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    starts = (_far_apart(points, weights, count, generator) for _ in range(_STARTS))
    fits = (_settled(points, weights, centres) for centres in starts)
    return max(fits, key=lambda centres: float(weights @ (points @ centres.T).amax(dim=1)))


def _far_apart(points: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The starting centres of k-means++."""
    centres, distances = [], torch.full_like(weights, 2)
    for _ in range(count):
        chances = weights * distances.clamp(min=1e-12)
        centres.append(points[torch.multinomial(chances, 1, generator=generator)[0]])
        distances = distances.minimum(1 - points @ centres[-1])
    return torch.stack(centres)


def _settled(points: Tensor, weights: Tensor, centres: Tensor) -> Tensor:
    weighted = points * weights[:, None]
    for _ in range(_ROUNDS):
        labels = (points @ centres.T).argmax(dim=1)
        centres, before = unit(torch.zeros_like(centres).index_add_(0, labels, weighted)), centres
        if centres.equal(before):
            break
    return centres
