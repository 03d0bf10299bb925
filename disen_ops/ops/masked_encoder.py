from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops import native, reference
from disen_ops.backends import choice, kernels
from disen_ops.common import ranks, transforms
from disen_ops.graph import Graph
from disen_ops.graph.share import Share
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from disen_ops.ops.intent_attention import intent_attention
from disen_ops.ops.masked_propagate import masked_propagate
from disen_ops.ops.propagate import propagate
from disen_ops.reference import Views

_check = Checks("masked_encoder", users="M D", items="N D", user_intent="D K", item_intent="D K")
_forward = kernels.caller(kernels.raw_op("masked_encoder"))
_backward = kernels.caller(kernels.raw_op("masked_encoder_backward"))
_VIEWS = ("z", "r", "h_z", "h_r")  # as in masked_encoder.h
_MASKED = _VIEWS.index("h_z")
_PARTS = propagate, masked_propagate, intent_attention
_NAMES = "masked_encoder", *(part.__name__ for part in _PARTS)


@kernels.register
def masked_encoder(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    *,
    local_mask: bool = True,
    intent_mask: bool = True,
    rows: Tensor | None = None,
) -> tuple[Tensor, list[Views]]:
    """DCCF's encoder (Eq. 5-13): the sum of its layers, and each layer's views at `rows`.

    On a CPU this is one kernel, which gathers less and writes no table that only `rows` read.
    Elsewhere it calls `propagate`, `masked_propagate` and `intent_attention` for each layer.
    Under bfloat16 autocast, the kernel reads neighbours in bfloat16 where that is quicker.

    Args:
        graph: [U + I, U + I].
        tables: the users' [U, D] and the items' [I, D].
        prototypes: the users' and the items', [D, K] each; or none, which leaves the intents out.
        rows: node ids, users first. Without them there are no views.
    """
    inputs = graph, tables, prototypes, layers, local_mask, intent_mask and bool(prototypes)
    if has_kernel(*inputs):
        return _fused(*inputs, rows)
    arguments = *_PARTS, *inputs, rows
    return reference.masked_encoder_with(*arguments)


def has_kernel(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    local_mask: bool,
    intent_mask: bool,
) -> bool:
    """Whether `masked_encoder` would run as one kernel."""
    tensors = *tables, *prototypes
    return (
        not torch.compiler.is_compiling()
        and layers > 0
        and (local_mask or (intent_mask and bool(prototypes)))
        and isinstance(graph, Graph)
        and graph.cols is graph.t_cols
        and graph.offsets is graph.t_offsets
        and all(t.is_cpu and t.dtype == torch.float32 for t in tensors)
        and all(choice.choose(op, torch.float32, *tensors) == "native" for op in _NAMES)
        and native.library is not None
        and native.library.current_isa().startswith(("avx", "baseline"))  # not CUDA's, emulated
    )


def _fused(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    local_mask: bool,
    intent_mask: bool,
    rows: Tensor | None,
) -> tuple[Tensor, list[Views]]:
    _check.tensors(*tables, *prototypes)
    _check.is_graph("graph", graph, tables[0])
    ids = _check.rows(rows, tables[0])
    ids = graph.offsets[:0] if ids is None else ids
    both = torch.stack(list(prototypes)) if prototypes else None
    bf16 = kernels.reduces_precision(tables[0])
    is_share = isinstance(graph, Share)
    settings = layers, local_mask, intent_mask, bf16, is_share, registry.wants_grad(*tables, both)
    computed = _asked_anywhere(graph, ids) if is_share and rows is not None else ids
    total, views = _Encoder.apply(*tables, both, graph, computed, *settings)  # type: ignore[no-untyped-call]
    if rows is None:
        return total, []
    if is_share:
        masked = views[:, _MASKED:].movedim(2, 0)
        masked = ranks.total(masked, int((computed < len(tables[0])).sum())).movedim(0, 2)
        views = torch.cat([views[:, :_MASKED], masked], dim=1)
        views = views.index_select(2, torch.searchsorted(computed, ids))
    has = {"z": True, "h_z": local_mask, "r": both is not None, "h_r": intent_mask}
    each = views.flatten(0, 1).unbind()
    return total, [
        {name: each[start + _VIEWS.index(name)] for name in has if has[name]}
        for start in range(0, len(each), len(_VIEWS))
    ]


def _asked_anywhere(share: Graph, rows: Tensor) -> Tensor:
    """`rows`, and the items that other ranks ask for, since each has a part of their views."""
    is_asked = rows.new_zeros(share.shape[0]).index_fill_(0, rows, 1)
    return share.axes[0].summed(is_asked).nonzero()[:, 0]


_failures: list[BaseException] = []
_waits: list[Callable[[], None]] = []


def _for_kernel(step: Callable[..., None]) -> Callable[..., None]:
    """An error would lose its type on its way through the kernel, so it waits for its end."""

    def guarded(*inputs: Tensor) -> None:
        try:
            step(*inputs)
        except BaseException as error:
            _failures.append(error)

    return guarded


def _start_sum(values: Tensor) -> None:
    if not _failures:
        _waits.append(ranks.start_adding([values]))


def _await_sums() -> None:
    while _waits:
        _waits.pop()()


_library = torch.library.Library("disen_ranks", "DEF")
_library.define("start_sum_(Tensor(a!) values) -> ()")
_library.impl("start_sum_", _for_kernel(_start_sum), "CompositeExplicitAutograd")
_library.define("await_sums() -> ()")
_library.impl("await_sums", _for_kernel(_await_sums), "CompositeExplicitAutograd")


def _run(kernel: registry.Function, *inputs: Any) -> Any:
    try:
        return kernel(*inputs)
    finally:
        if _failures:
            raise _failures.pop()


class _Encoder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        users, items, prototypes, graph, rows, *ctx.settings, keep = inputs
        learned, pattern = (users, items, prototypes), (graph.offsets, graph.cols, graph.t_order)
        edges = graph.weight, rows, *pattern
        total, views, *state = _run(_forward, *learned, *edges, *ctx.settings, keep)
        ctx.save_for_backward(*state, *learned, graph.t_weight, rows, *pattern)
        ctx.sizes = [users.shape[0], items.shape[0]]
        return total, views

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> registry.Gradients:
        if torch.is_grad_enabled() or transforms.has_tangent(*grads):
            raise NotImplementedError(
                "masked_encoder: the native back end has no second derivative (create_graph=True);"
                " use the reference back end for that"
            )
        tables, prototypes = _run(_backward, *grads, *ctx.saved_tensors, *ctx.settings)
        return *tables.split(ctx.sizes), prototypes if prototypes.numel() else None, *[None] * 8
