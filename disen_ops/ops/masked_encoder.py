"""DCCF's encoder: layer by layer from the public ops, and as one CPU kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.backends import choice
from disen_ops.backends import kernels as native
from disen_ops.common import transforms
from disen_ops.graph import Graph
from disen_ops.native import library
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from disen_ops.ops.intent_attention import intent_attention
from disen_ops.ops.masked_propagate import masked_propagate
from disen_ops.ops.propagate import propagate

Views = dict[str, Tensor]
Attention = Callable[[Tensor, Tensor], Tensor]

_check = Checks("masked_encoder", users="M D", items="N D", user_intent="D K", item_intent="D K")
_VIEWS = ("z", "r", "h_z", "h_r")  # as in masked_encoder.h
_PARTS = ("propagate", "masked_propagate", "intent_attention")


def masked_layers(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    *,
    local_mask: bool = True,
    intent_mask: bool = True,
    attention: Attention = intent_attention,
) -> tuple[list[Tensor], list[Views]]:
    """The embeddings of layers 0 to L and the views between them, for all nodes, users first.

    Args:
        graph: [U + I, U + I].
        tables: the users' [U, D] and the items' [I, D].
        prototypes: the users' and the items', [D, K] each; or none, which leaves the intents out.
        attention: `intent_attention`, or a way of dividing it among ranks.
    """
    found, views, sizes = [torch.cat(list(tables))], [], [table.shape[0] for table in tables]
    for _ in range(layers):
        e = found[-1]
        view = {"z": propagate(graph, e)}  # Eq. 5
        if local_mask:
            view["h_z"] = masked_propagate(graph, view["z"], e)  # Eq. 10-12
        if prototypes:
            sides = zip(e.split(sizes), prototypes, strict=True)
            view["r"] = torch.cat([attention(*side) for side in sides])  # Eq. 7-8
            if intent_mask:
                view["h_r"] = masked_propagate(graph, view["r"], e)
        views.append(view)
        found.append(_total([e, *view.values()]))  # Eq. 13
    return found, views


def masked_encoder(
    graph: Graph,
    tables: Sequence[Tensor],
    prototypes: Sequence[Tensor],
    layers: int,
    *,
    local_mask: bool = True,
    intent_mask: bool = True,
    attention: Attention = intent_attention,
    rows: Tensor | None = None,
) -> tuple[Tensor, list[Views]]:
    """The sum of `masked_layers`' embeddings, and each layer's views at `rows` (none without).

    On a CPU this is one kernel, which gathers less and writes no table that only `rows` read::

        tables, prototypes = (users, items), (user_intent, item_intent)
        total, views = masked_encoder(graph, tables, prototypes, 2, rows=batch)
        contrast = sum(info_nce(layer["z"], layer["h_z"]) for layer in views)

    Under bfloat16 autocast, that kernel reads neighbours in 16 bits where it is quicker.
    """
    intent_mask = intent_mask and bool(prototypes)
    if has_kernel(graph, tables, prototypes, layers, local_mask, intent_mask):
        return _fused(graph, tables, prototypes, layers, local_mask, intent_mask, rows)
    found, views = masked_layers(
        graph,
        tables,
        prototypes,
        layers,
        local_mask=local_mask,
        intent_mask=intent_mask,
        attention=attention,
    )
    if rows is None:
        return _total(found), []
    return _total(found), [{n: v.index_select(0, rows) for n, v in each.items()} for each in views]


def _total(terms: list[Tensor]) -> Tensor:
    """The sum of some tensors, with one allocation."""
    total = terms[0] + terms[1] if len(terms) > 1 else terms[0]
    for term in terms[2:]:
        total += term
    return total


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
        layers > 0
        and (local_mask or (intent_mask and bool(prototypes)))
        and not torch.compiler.is_compiling()
        and isinstance(graph, Graph)
        and graph.cols is graph.t_cols
        and graph.offsets is graph.t_offsets
        and all(t.is_cpu and t.dtype == torch.float32 for t in tensors)
        and all(choice.choose(op, torch.float32, *tensors) == "native" for op in _PARTS)
        and library is not None
        and library.current_isa().startswith(("avx", "baseline"))  # not CUDA's, emulated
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
    ids = graph.offsets[:0] if rows is None else _check.rows(rows, tables[0])
    both = torch.stack(list(prototypes)) if prototypes else None
    bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    settings = layers, local_mask, intent_mask, bf16, registry.wants_grad(*tables, both)
    total, views = _Encoder.apply(*tables, both, graph, ids, *settings)  # type: ignore[no-untyped-call]
    if rows is None:
        return total, []
    has = {"z": True, "h_z": local_mask, "r": both is not None, "h_r": intent_mask}
    each = views.flatten(0, 1).unbind()
    return total, [
        {name: each[start + _VIEWS.index(name)] for name in has if has[name]}
        for start in range(0, len(each), len(_VIEWS))
    ]


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    return native.caller(native.raw_op(name))


class _Encoder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        users, items, prototypes, graph, rows, *ctx.settings, keep = inputs
        learned, pattern = (users, items, prototypes), (graph.offsets, graph.cols, graph.t_order)
        total, views, *state = _kernel("masked_encoder")(
            *learned, graph.weight, rows, *pattern, *ctx.settings, keep
        )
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
        tables, prototypes = _kernel("masked_encoder_backward")(
            *grads, *ctx.saved_tensors, *ctx.settings
        )
        return *tables.split(ctx.sizes), prototypes if prototypes.numel() else None, *[None] * 7
