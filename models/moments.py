"""Checks InfoNCE's linear-time form against the exact one, on a model's own embeddings."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops import info_nce
from disen_ops.data.sampling import shuffled
from disen_ops.reference import Method

ROWS, TOLERANCE = 256, 0.25


def moments_errors(pairs: Sequence[tuple[Any, ...]], temperature: float) -> dict[str, float]:
    """The relative errors of the loss and its gradient, for some (anchors, view, count of rows)."""
    samples = []
    for anchor, view, count in pairs:
        view = view[:count]
        rows = shuffled(len(view), view.device)[:ROWS]
        samples.append([t.detach().requires_grad_() for t in (anchor[rows], view[rows], view)])
    if not samples:
        return {}
    exact, rough = (_outcome(samples, temperature, method) for method in ("exact", "moments"))
    errors = {
        name: ((rough[name] - true).norm() / true.norm().clamp(min=1e-12)).item()
        for name, true in exact.items()
    }
    if errors["gradient"] > TOLERANCE:
        warnings.warn(
            f"the moments' gradient is more than {TOLERANCE:.0%} off InfoNCE's on these"
            " embeddings; train with contrast_method=exact",
            RuntimeWarning,
            stacklevel=1,
        )
    return errors


@torch.enable_grad()
def _outcome(samples: list[list[Tensor]], temperature: float, method: Method) -> dict[str, Tensor]:
    losses = torch.cat(
        [info_nce(*s, temperature=temperature, reduction="none", method=method) for s in samples]
    )
    grads = torch.autograd.grad(losses.sum(), [tensor for each in samples for tensor in each])
    return {"loss": losses.detach(), "gradient": torch.cat(grads)}
