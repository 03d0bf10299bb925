from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import softmax_loss as plain
from disen_ops.common import ranks
from disen_ops.common.precision import loss_dtype
from disen_ops.graph import Graph
from disen_ops.graph.share import Share
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("softmax_loss", users="M D", items="N D", user_weight="M", item_bias="N")


@kernels.register
def softmax_loss(
    interactions: Graph,
    users: Tensor,
    items: Tensor,
    *,
    temperature: float,
    user_weight: Tensor | None = None,
    item_bias: Tensor | None = None,
    negatives: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The softmax cross entropy of every edge at once, with no score matrix.

    With `s[u, j] = cos(users[u], items[j]) / t + item_bias[j]` and the graph's weights `a`, it is
    the mean over the users of::

        logsumexp_j(s[u, j]) - sum_i(a[u, i] * s[u, i]) / sum_i(a[u, i])

    Users with no edge, or whose edges' weights sum to 0, are left out. The mean of none is 0.

    Args:
        interactions: [M, N].
        users, items: [M, D] and [N, D]. They need not be normalised.
        user_weight: [M], the weights of the mean. Only their ratios matter.
        item_bias: [N].
        negatives: shuffles the items into `round(N / negatives)` groups, deals the users evenly
            among those, and takes each log-sum within the user's group. Nothing is added for the
            other groups, so the loss is about the log of their number below the exact one.
        generator: draws the shuffles. By default a training run's own, or else torch's.
    """
    dtype = _check.tensors(users, items, user_weight, item_bias, optional=2)
    _check.is_graph("interactions", interactions, users)
    if interactions.shape != (users.shape[0], items.shape[0]):
        raise _check.error(
            f"interactions has shape {interactions.shape}, but users has {users.shape[0]} rows"
            f" and items has {items.shape[0]}"
        )
    _check.temperature("temperature", temperature)
    if negatives is not None:
        _check.count("negatives", negatives, least=1)
    if generator is not None and not isinstance(generator, torch.Generator):
        found = type(generator).__name__
        raise TypeError(f"softmax_loss: generator must be a torch.Generator, not {found}")
    if isinstance(interactions, Share):
        settings: Any = {"item_bias": item_bias, "negatives": negatives, "generator": generator}
        return _part(interactions, user_weight) * softmax_loss(
            interactions.local,
            users,
            items,
            temperature=temperature,
            user_weight=user_weight,
            **settings,
        )
    tensors = users, items, user_weight, item_bias
    backend = choice.choose("softmax_loss", dtype, *tensors)
    if backend == "reference":
        return reference.softmax_loss(
            *(interactions, users, items),
            temperature=temperature,
            user_weight=user_weight,
            item_bias=item_bias,
            negatives=negatives,
            generator=generator,
        )
    loss: Tensor = _forward(
        backend,
        *[None if tensor is None else tensor.float() for tensor in tensors],
        *(interactions.weight, interactions.t_weight, *interactions.pattern[:4]),
        *reference.shuffles(interactions, negatives, generator),
        temperature,
        kernels.reduces_precision(users),
        registry.wants_grad(*tensors),
    )[0]
    return loss.to(loss_dtype(users, dtype))


def _part(share: Share, user_weight: Tensor | None) -> Tensor:
    """The factor that makes the mean of the ranks' losses the mean over all users."""
    is_present = share.degrees() > 0
    own = (is_present if user_weight is None else is_present * user_weight).float().sum()
    return dist.get_world_size() * own / ranks.total(own).clamp(min=1e-30)


def _fake(*inputs: Any) -> tuple[Tensor, ...]:
    users, want_grad = inputs[0], inputs[-1]
    return users.new_empty(()), *(registry.empty_if(want_grad, like, users) for like in inputs[:4])


_forward = registry.forward_pass(
    plain.softmax_loss,
    _fake,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*output[1:]),
    gradients=registry.formed_gradients,
)
