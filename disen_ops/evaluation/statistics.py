"""Means and their uncertainty."""

import torch
from torch import Tensor

FEWEST_USERS = 30
"""With fewer held-out users than this, figures get no interval and decide nothing."""
_MOST_GROUPS = 1024


def means(values: dict[str, Tensor]) -> dict[str, float]:
    return {name: value.mean().item() for name, value in values.items()}


def intervals(
    values: dict[str, Tensor], users: Tensor, draws: int = 1000
) -> dict[str, list[float] | None]:
    """95% bootstrap intervals of the means; None if the users are too few to tell.

    Users are resampled with all of their rows. Many users are first dealt into random groups, whose
    totals vary as theirs do, so the cost does not grow with them.
    """
    distinct, owner = users.cpu().unique(return_inverse=True)
    if (count := len(distinct)) < FEWEST_USERS:
        return dict.fromkeys(values)
    generator, groups = torch.Generator().manual_seed(0), min(count, _MOST_GROUPS)
    group = (torch.randperm(count, generator=generator) % groups)[owner]
    rows = torch.stack([v.cpu().double() for v in (torch.ones_like(owner), *values.values())], 1)
    totals = rows.new_zeros(groups, rows.shape[1]).index_add_(0, group, rows)
    picks = torch.randint(groups, (draws, groups), generator=generator)
    counts = totals.new_zeros(draws, groups).scatter_add_(1, picks, totals.new_ones(draws, groups))
    resampled = counts @ totals
    bounds = (resampled[:, 1:] / resampled[:, :1]).quantile(rows.new_tensor([0.025, 0.975]), dim=0)
    # If every user has the same figure, up to 3 in `count` others might still differ.
    unseen = 3 / count
    return {
        name: [low, high] if high - low > 1e-12 else [low * (1 - unseen), low + (1 - low) * unseen]
        for name, (low, high) in zip(values, bounds.T.tolist(), strict=True)
    }
