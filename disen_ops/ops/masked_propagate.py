from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import sparse
from disen_ops.graph import Graph
from disen_ops.graph.share import Share
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from disen_ops.ops.edges import edge_dot, edge_sum
from disen_ops.ops.propagate import propagate
from disen_ops.ops.unit import unit

_check = Checks("masked_propagate", keys="N C", x="N D")


@kernels.register
def masked_propagate(graph: Graph, keys: Tensor, x: Tensor) -> Tensor:
    """The mean of each node's neighbours under a learned mask (DCCF, Eq. 10-12).

    Computes this over the graph's edges, keeping one float for each::

        m[i, j] = max(0, (1 + unit(keys[i]) @ unit(keys[j])) / 2)
        out[i] = sum_j m[i, j] * x[j] / max(sum_j m[i, j], 1e-6)

    Args:
        graph: [N, N]. Only its pattern is used.
        keys: [N, C], the embeddings that the mask compares.
        x: [N, D], the embeddings to propagate.
    """
    dtype = _check.tensors(keys, x)
    _check.graph(graph, x, square=True)
    if isinstance(graph, Share):  # the kernel would divide before the ranks' sums are added
        units = unit(keys)
        mask = ((1 + edge_dot(graph, units, units)) / 2).relu()
        return propagate(graph, x, mask) / edge_sum(graph, mask).clamp(min=1e-6)[:, None]
    backend = choice.choose("masked_propagate", dtype, keys, x)
    if backend == "reference":
        return reference.masked_propagate(graph, keys, x)
    out: Tensor = _forward(backend, keys.float(), x.float(), *graph.pattern)[0]
    return out.to(dtype)


def _fake(keys: Tensor, x: Tensor, offsets: Tensor, cols: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    shapes = x.shape, keys.shape, x.shape[:1], cols.shape, x.shape[:1]
    return tuple(x.new_empty(shape) for shape in shapes)


def _fake_backward(grad: Tensor, x: Tensor, units: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(units.shape), x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    _, x, *pattern = inputs
    ctx.save_for_backward(x, *output[1:], *pattern)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return tuple(_backward(ctx, grad, *ctx.saved_tensors))


_forward = registry.forward_pass(sparse.masked_propagate, _fake, _save, _gradients)
_backward = registry.backward_pass(sparse.masked_propagate_backward, _fake_backward)
