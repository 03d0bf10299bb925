"""Each row's `logsumexp(a @ b.T)`, in as few sweeps over the scores as a line's past allows.

A loss that ends in a mean gives every row the same gradient. The forward sweep can then form the
factors' gradients too, which saves a quarter of the time. Only the backward pass shows whether
that guess was right, and checking it would make a GPU wait, so it is made on a CPU alone.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from disen_ops.backends import choice
from disen_ops.compat import report
from disen_ops.compat.lines import Line
from disen_ops.ops.info_nce import info_nce
from disen_ops.ops.logsumexp_scores import logsumexp_scores
from disen_ops.ops.registry import wants_grad

ROUNDING = 2e-6
"""Gradients that differ by this share of their size are equal but for float32's rounding."""


@dataclass
class Habits:
    """What a line of the script has shown."""

    uneven: set[bool] = field(default_factory=set)
    """The values of `off_diagonal` with which the rows' gradients differed."""
    has_heavy_diagonal: bool = False

    @property
    def wants_diagonal_apart(self) -> bool:
        return self.has_heavy_diagonal or self.uneven == {False}


by_line: defaultdict[Line | None, Habits] = defaultdict(Habits)


def habits() -> Habits:
    return by_line[report.current_line()]


def log_sums(a: Tensor, b: Tensor, *, off_diagonal: bool = False) -> Tensor:
    """[B]. `off_diagonal` leaves out `a[i] @ b[i]`."""
    report.note_fused("logsumexp_scores")
    known = habits()
    can_form = (
        a.is_cpu and wants_grad(a, b) and choice.choose("info_nce", a.dtype, a, b) == "native"
    )
    if not can_form or off_diagonal in known.uneven:
        return _in_two_sweeps(a, b, off_diagonal)
    out: Tensor = _InOneSweep.apply(a, b, off_diagonal, known)  # type: ignore[no-untyped-call]
    return out


def _in_two_sweeps(a: Tensor, b: Tensor, off_diagonal: bool) -> Tensor:
    if not off_diagonal:
        return logsumexp_scores(a, b)
    losses = info_nce(a, b, temperature=1, reduction="none", normalize=False, exclude_positive=True)
    return losses + (a * b).sum(dim=1)


class _InOneSweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, off_diagonal: bool, known: Habits) -> Tensor:
        # InfoNCE is the log-sum less the positive's score. That is added back, or it is 0.
        positives, negatives = (b, None) if off_diagonal else (torch.zeros_like(a), b)
        settings = 1.0, "none", False, True, ctx.needs_input_grad[1], None, False, off_diagonal
        out, grad_a, grad_p, grad_b = torch.ops.disen.info_nce(a, positives, negatives, *settings)
        if off_diagonal:
            out, grad_a, grad_b = out + (a * b).sum(dim=1), grad_a + b, grad_p + a
        ctx.off_diagonal, ctx.known = off_diagonal, known
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, b, grad_a, grad_b)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        a, b, grad_a, grad_b = ctx.saved_tensors
        lowest, highest = (end.item() for end in grad.aminmax())
        if not ctx.needs_input_grad[1]:
            grad_b = None
        elif highest - lowest <= ROUNDING * abs(highest):
            grad_b = grad_b * grad.mean()
        else:
            ctx.known.uneven.add(ctx.off_diagonal)
            with torch.enable_grad():
                b = b.detach().requires_grad_()
                out = _in_two_sweeps(a.detach(), b, ctx.off_diagonal)
            (grad_b,) = torch.autograd.grad(out, b, grad)
        return grad_a * grad[:, None], grad_b, None, None
