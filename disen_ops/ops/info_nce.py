from typing import Any

import torch.distributed as dist
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import losses
from disen_ops.common import ranks
from disen_ops.common.precision import loss_dtype
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from disen_ops.ops.unit import unit

_check = Checks("info_nce", anchor="B D", positive="B D", negatives="M D")


@kernels.register
def info_nce(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float,
    reduction: reference.Reduction = "mean",
    method: reference.Method = "exact",
    count: Tensor | None = None,
    normalize: bool = True,
    exclude_positive: bool = False,
) -> Tensor:
    """The InfoNCE loss on cosines (DCCF, Eq. 14).

    Computes this for each row, with no [B, M] matrix::

        logsumexp_j(cos(anchor[i], negatives[j]) / t) - cos(anchor[i], positive[i]) / t

    Args:
        anchor, positive: [B, D]. They need not be normalised.
        negatives: [M, D], the whole denominator. Defaults to `positive`.
        reduction: "mean", "sum" or "none". The first two are faster, because their gradients are
            formed in the forward sweep. The mean of no rows is 0.
        method: "exact"; or "moments", an approximation in O((B + M) D^2) for temperatures of 1
            or more. With the unit negatives' mean and covariance, it takes the log-sum to be
            `log M + a @ mean / t + a @ cov @ a / (2 t^2)`.
        count: a 0-d int64 tensor, from 0 to B. Only that many rows of `anchor` and `positive`
            exist: the others may hold anything, and get a loss and a gradient of 0. It is read on
            the device, so a batch of varying size needs no wait.
        normalize: False takes inner products in place of cosines.
        exclude_positive: leaves `positive[i]` out of row i's denominator, and so cannot go with
            `negatives`. A batch of one row then has a loss of 0.
    """
    dtype = _check.tensors(anchor, positive, *(() if negatives is None else (negatives,)))
    _check.temperature("temperature", temperature)
    if reduction not in ("mean", "sum", "none"):
        raise _check.error(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if negatives is not None and negatives.shape[0] == 0 and anchor.shape[0] > 0:
        raise _check.error("negatives needs at least one row, but has 0")
    if method not in ("exact", "moments"):
        raise _check.error(f"method must be 'exact' or 'moments', not {method!r}")
    if method == "moments" and temperature < 1:
        raise _check.error(f"method 'moments' needs a temperature of 1 or more, not {temperature}")
    _check.flag("normalize", normalize)
    _check.flag("exclude_positive", exclude_positive)
    if method == "moments" and (exclude_positive or not normalize):
        raise _check.error("method 'moments' needs normalize=True and exclude_positive=False")
    if exclude_positive and negatives is not None:
        raise _check.error("exclude_positive cannot go with negatives, which has no pair i")
    _check.device_count(count, anchor)
    if ranks.are_together() and negatives is None and reduction == "mean" and not exclude_positive:
        # The ranks' rows are one batch. This is a rank's part of the mean over it.
        anchor, positive = anchor[:count], positive[:count]
        everyone = ranks.joined(positive)
        part: float = dist.get_world_size() * len(anchor) / max(len(everyone), 1)
        return part * info_nce(
            anchor, positive, everyone, temperature=temperature, method=method, normalize=normalize
        )
    backend = choice.choose("info_nce", dtype, anchor, positive, negatives)
    if backend == "reference" or method == "moments":
        scale = reference.unit if backend == "reference" else unit
        settings = temperature, reduction, method, count, exclude_positive
        return reference.info_nce_with(
            scale if normalize else Tensor.clone, anchor, positive, negatives, *settings
        )
    loss: Tensor = _forward(
        backend,
        anchor.float(),
        positive.float(),
        None if negatives is None else negatives.float(),
        temperature,
        reduction,
        kernels.reduces_precision(anchor),
        reduction != "none" and registry.wants_grad(anchor, positive, negatives),
        registry.wants_grad(positive if negatives is None else negatives),
        count,
        normalize,
        exclude_positive,
    )[0]
    return loss.to(loss_dtype(anchor, dtype))


def _fake_gradients(
    anchor: Tensor, negatives: Tensor | None, want_grad: bool, want_negative: bool
) -> tuple[Tensor, ...]:
    wanted = (want_grad, anchor), (want_grad, anchor), (want_grad and want_negative, negatives)
    return tuple(registry.empty_if(want, like, anchor) for want, like in wanted)


def _fake(
    anchor: Tensor,
    positive: Tensor,
    negatives: Any,
    temperature: float,
    reduction: str,
    bf16: bool,
    want_grad: bool,
    want_negative: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    loss = anchor.new_empty(anchor.shape[:1] if reduction == "none" else ())
    return loss, *_fake_gradients(anchor, negatives, want_grad, want_negative)


def _fake_backward(
    grad: Tensor, anchor: Tensor, positive: Tensor, negatives: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    _, want_negative, *_ = rest
    return _fake_gradients(anchor, negatives, True, want_negative)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.temperature, ctx.reduction, _, has_grad, has_negative, count = inputs[:-2]
    ctx.options = inputs[-2:]
    ctx.want_negative = ctx.needs_input_grad[1 if tensors[2] is None else 2]
    ctx.formed = has_grad and ctx.reduction != "none" and (has_negative or not ctx.want_negative)
    ctx.save_for_backward(*(output[1:] if ctx.formed else (*tensors, count)))


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    if ctx.formed:
        return registry.formed_gradients(ctx, grad)
    *views, count = ctx.saved_tensors
    rows = views[0].shape[0]
    if ctx.reduction == "mean":
        grad = grad / (rows if count is None else count.clamp(min=1))
    settings = ctx.temperature, ctx.want_negative, count, *ctx.options
    grads = _backward(ctx, grad.expand(rows), *views, *settings)
    return tuple(g if want else None for g, want in zip(grads, ctx.needs_input_grad, strict=False))


_forward = registry.forward_pass(losses.info_nce, _fake, _save, _gradients)
_backward = registry.backward_pass(losses.info_nce_backward, _fake_backward)
