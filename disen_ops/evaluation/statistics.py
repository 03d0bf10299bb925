"""Means and their uncertainty."""

import torch
from torch import Tensor


def means(values: dict[str, Tensor]) -> dict[str, float]:
    return {name: value.mean().item() for name, value in values.items()}


def intervals(
    values: dict[str, Tensor], users: Tensor, draws: int = 1000
) -> dict[str, list[float]]:
    """95% bootstrap intervals of the means. Users are resampled, with all of their rows."""
    distinct, owner = users.cpu().unique(return_inverse=True)
    rows = torch.stack([v.cpu().float() for v in (torch.ones_like(owner), *values.values())], 1)
    totals = rows.new_zeros(len(distinct), rows.shape[1]).index_add_(0, owner, rows)
    generator, count = torch.Generator().manual_seed(0), len(distinct)
    resampled = torch.stack(
        [
            torch.randint(count, (count,), generator=generator).bincount(minlength=count).float()
            @ totals
            for _ in range(draws)
        ]
    )
    bounds = (resampled[:, 1:] / resampled[:, :1]).quantile(rows.new_tensor([0.025, 0.975]), dim=0)
    return dict(zip(values, bounds.T.tolist(), strict=True))
