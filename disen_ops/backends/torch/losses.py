"""The passes of the losses, which form their gradients in the sweep that finds their value."""

import torch
from torch import Tensor

from disen_ops.backends.torch import blocks, dense
from disen_ops.backends.torch.dense import unit, unit_backward

_MILD = 0.036
"""From this temperature on, exp(cosine / t) and the ratios of such terms fit float32."""


def _exponentiate(logits: Tensor, temperature: float) -> Tensor | float:
    """Replaces the logits by `exp(logits - shift)`, and returns the shift."""
    if temperature >= _MILD:
        logits.exp_()
        return 0.0
    shift = logits.amax(dim=-1, keepdim=True)
    logits.sub_(shift).exp_()
    return shift


def _softmax_sweep(
    anchor: Tensor,
    keys: Tensor,
    temperature: float,
    weight: Tensor | None = None,
    *,
    want_keys: bool = False,
    absent_keys: Tensor | None = None,
    cosines: bool = False,
    exclude: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's log-sum [B, 1] and expected key; each key's sum of weighted anchors.

    Without a `weight` [B, 1], only the log-sums are formed.
    """
    log_sum = anchor.new_empty(len(anchor), 1)
    expected, pulled = torch.empty_like(anchor), anchor.new_zeros(keys.shape if want_keys else 0)
    queries = anchor / temperature
    parts = blocks.of_rows(anchor, len(anchor), len(keys), max(200, 2**19 // max(len(keys), 1)))
    scores = keys.new_empty(parts[0].stop if parts else 0, len(keys))
    for b in parts:
        terms = torch.mm(queries[b], keys.T, out=scores[: blocks.length(b)])
        if absent_keys is not None:
            terms.masked_fill_(absent_keys, -torch.inf)
        if exclude:
            terms.diagonal(b.start).fill_(-torch.inf)
        shift = _exponentiate(terms, temperature if cosines else 0)
        total = terms.sum(dim=1, keepdim=True)
        torch.add(total.log(), shift, out=log_sum[b])
        if weight is None:
            continue
        torch.div(terms @ keys, total, out=expected[b])
        if want_keys:
            pulled.addmm_(terms.T, anchor[b] * (weight[b] / total))
    return log_sum, expected, pulled


def _contrast(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None,
    temperature: float,
    weight: Tensor,
    want_grad: bool,
    want_negative: bool,
    count: Tensor | None,
    normalize: bool,
    exclude: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum under `weight` [B]."""
    rows, absent, absent_keys = len(anchor), None, None
    weight, want_negative = weight[:, None] / temperature, want_negative and want_grad
    present, least = rows, 1 + exclude  # with fewer rows, one would have no keys and give NaN
    if count is not None and blocks.on_cpu(anchor):
        if not 0 <= (present := int(count)) <= rows:
            raise ValueError("info_nce: count must lie between 0 and anchor's rows")
    elif count is not None and rows >= least:
        places = torch.arange(rows, device=anchor.device)
        absent = ((places >= count) | (count < least))[:, None]
        anchor, positive, weight = (t.masked_fill(absent, 0) for t in (anchor, positive, weight))
        if negatives is None:
            absent_keys = places >= count.clamp(min=least)
    anchor, positive, weight = (
        t[: present * (present >= least)] for t in (anchor, positive, weight)
    )
    scaled = unit if normalize else lambda v: (v, v)
    back = unit_backward if normalize else lambda grad, *_: grad
    a, p = scaled(anchor), scaled(positive)
    n = p if negatives is None else scaled(negatives)
    log_sum, expected, pulled = _softmax_sweep(
        a[0],
        n[0],
        temperature,
        weight if want_grad else None,
        want_keys=want_negative,
        absent_keys=absent_keys,
        cosines=normalize,
        exclude=exclude,
    )
    losses = log_sum.sub_((a[0] * p[0]).sum(dim=1, keepdim=True), alpha=1 / temperature)
    if absent is not None:
        losses.masked_fill_(absent, 0)
    grad_a, grad_p, grad_n = (anchor.new_empty(0) for _ in range(3))
    if want_grad:
        grad_a = _padded(back(expected.sub_(p[0]).mul_(weight), *a), rows)
        grad_p = a[0] * -weight
        if want_negative and negatives is None:
            grad_p += pulled
        elif want_negative:
            grad_n = back(pulled, *n)
        grad_p = _padded(back(grad_p, *p), rows)
    return _padded(losses, rows)[:, 0], grad_a, grad_p, grad_n


def _padded(matrix: Tensor, rows: int) -> Tensor:
    if len(matrix) == rows:
        return matrix
    return torch.nn.functional.pad(matrix, (0, 0, 0, rows - len(matrix)))


def info_nce(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None,
    temperature: float,
    reduction: str,
    bf16: bool,
    want_grad: bool,
    want_negative: bool,
    count: Tensor | None,
    normalize: bool,
    exclude_positive: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = max(len(anchor), 1)
    terms = 1 if reduction != "mean" else rows if count is None else count.clamp(1, rows)
    weight = anchor.new_ones(len(anchor)).div_(terms)
    settings = temperature, weight, want_grad, want_negative, count, normalize, exclude_positive
    losses, grad_a, grad_p, grad_n = _contrast(anchor, positive, negatives, *settings)
    return losses if reduction == "none" else losses.sum() / terms, grad_a, grad_p, grad_n


def info_nce_backward(
    grad: Tensor,
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None,
    temperature: float,
    want_negative: bool,
    count: Tensor | None,
    normalize: bool,
    exclude_positive: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = temperature, grad, True, want_negative, count, normalize, exclude_positive
    return _contrast(anchor, positive, negatives, *settings)[1:]


def logsumexp_scores(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    return _softmax_sweep(a, b, temperature)[0][:, 0]


def logsumexp_scores_backward(
    grad: Tensor, a: Tensor, b: Tensor, temperature: float, want_b: bool
) -> tuple[Tensor, Tensor]:
    weight = grad[:, None] / temperature
    _, expected, pulled = _softmax_sweep(a, b, temperature, weight, want_keys=want_b)
    return expected.mul_(weight), pulled


def _by_intent(z: Tensor) -> tuple[Tensor, Tensor]:
    """`unit` of [B, K, d], as [K, B, d]."""
    return unit(z.transpose(0, 1).contiguous())


def intra_domain_loss(
    online: Tensor,
    target: Tensor,
    temperature: float,
    steps: int,
    affinity_temperature: float,
    alpha: float,
    bf16: bool,
    want_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The walk's rows sum to 1, so this is InfoNCE with `walk @ keys` as the positives."""
    rows, intents, _ = online.shape
    (a, inverse_norm), keys = _by_intent(online), _by_intent(target)[0]
    losses, grad = a.new_empty(intents, rows, 1), torch.empty_like(a)
    together = intents if intents * rows * rows <= 2**21 else 1
    for k in blocks.of_rows(a, intents if rows else 0, rows * rows // 2, together):
        matrix, mean = dense.affinities(keys[k], affinity_temperature), keys[k]
        degree = matrix.sum(dim=-1, keepdim=True)
        for _ in range(steps):
            mean = (matrix @ mean).div_(degree)
        mean, scaled = torch.lerp(mean, keys[k], alpha), a[k] / temperature
        shift = _exponentiate(torch.bmm(scaled, keys[k].mT, out=matrix), temperature)
        total = matrix.sum(dim=-1, keepdim=True)
        torch.add(total.log(), shift - (scaled * mean).sum(dim=-1, keepdim=True), out=losses[k])
        if want_grad:
            torch.sub((matrix @ keys[k]).div_(total), mean, out=grad[k])
    terms = max(rows * intents, 1)
    if not want_grad:
        return losses.sum() / terms, a.new_empty(0)
    grad = unit_backward(grad, a, inverse_norm / (terms * temperature))
    return losses.sum() / terms, grad.transpose(0, 1)


def _mixture(logits: Tensor, log_prior: Tensor, walk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mixture's log [b, B], and the gradients of `sum(walk * that)` by logits and prior."""
    log_p = logits.log_softmax(dim=-1)
    joint = log_p + log_prior
    log_mixture = joint.logsumexp(dim=0)
    posterior = joint.sub_(log_mixture).exp_().mul_(walk)
    mass = posterior.sum(dim=-1, keepdim=True)
    return log_mixture, posterior.addcmul_(log_p.exp_(), mass, value=-1), mass


def _mild_mixture(logits: Tensor, log_prior: Tensor, walk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same with one exp, for a mild temperature and a prior whose largest log is 0."""
    prior, joint = log_prior.exp(), logits.exp_()
    joint *= prior / joint.sum(dim=-1, keepdim=True)
    mixture = joint.sum(dim=0)
    posterior = joint * (walk / mixture)
    mass = posterior.sum(dim=-1, keepdim=True)
    share = mass / prior.clamp_(min=1e-37)
    return mixture.log_(), posterior.addcmul_(joint, share, value=-1), mass


def inter_domain_loss(
    decoded: Tensor,
    target: Tensor,
    log_prior: Tensor,
    walk: Tensor,
    temperature: float,
    want_grad: bool,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, intents, _ = decoded.shape
    (a, inverse_norm), keys = _by_intent(decoded), _by_intent(target)[0]
    top = log_prior.amax(dim=1)
    log_prior = (log_prior.T - top)[:, :, None]
    gains, grad, grad_prior = (
        top * walk.sum(dim=1),
        torch.empty_like(a),
        torch.empty_like(log_prior),
    )
    mix, width = _mild_mixture if temperature >= _MILD else _mixture, max(intents * rows, 1)
    for b in blocks.of_rows(a, rows, width, max(64, 2**20 // width)):
        logits = (a[:, b] / temperature) @ keys.mT
        log_mixture, grad_logits, grad_prior[:, b] = mix(logits, log_prior[:, b], walk[b])
        gains[b] += log_mixture.mul_(walk[b]).sum(dim=1)
        if want_grad:
            grad[:, b] = grad_logits @ keys
    scale = -1 / max(rows, 1)
    if not want_grad:
        return gains.sum() * scale, a.new_empty(0), a.new_empty(0)
    grad = unit_backward(grad, a, inverse_norm * (scale / temperature))
    return gains.sum() * scale, grad.transpose(0, 1), grad_prior[:, :, 0].T * scale
