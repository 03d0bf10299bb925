"""The ops as ordinary modules."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from disen_ops.common.precision import summing_dtype
from disen_ops.functional import dropout
from disen_ops.graph import Graph
from disen_ops.ops.affinity_walk import affinity_walk
from disen_ops.ops.edges import edge_dot, routing_weights
from disen_ops.ops.info_nce import info_nce
from disen_ops.ops.intent_aggregate import intent_aggregate
from disen_ops.ops.intent_attention import intent_attention
from disen_ops.ops.masked_propagate import masked_propagate
from disen_ops.ops.propagate import propagate
from disen_ops.ops.unit import unit
from disen_ops.reference import Reduction


class GraphHolder(nn.Module):
    """Keeps `graph` on its owner's device. It is never cast, and stays out of `state_dict`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, not {type(graph).__name__}")
        self.graph = graph

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.graph = self.graph.to(fn(self.graph.offsets[:0]).device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return repr(self.graph)


class LightConv(GraphHolder):
    """One LightGCN layer, `graph @ x`. Pass a normalised graph.

    In training, `edge_dropout` drops each directed edge with that chance and scales the rest up.
    The graph is not rebuilt.
    """

    def __init__(self, graph: Graph, edge_dropout: float = 0.0) -> None:
        super().__init__(graph)
        if not 0 <= edge_dropout < 1:
            raise ValueError(f"LightConv: edge_dropout must be in [0, 1), not {edge_dropout}")
        self.edge_dropout = edge_dropout

    def forward(
        self, x: Tensor, weight: Tensor | None = None, *, rows: Tensor | None = None
    ) -> Tensor:
        if self.training and self.edge_dropout:
            weight = dropout(self.graph.weight if weight is None else weight, self.edge_dropout)
            return propagate(self.graph, x, weight, rows=rows).to(x.dtype)
        return propagate(self.graph, x, weight, rows=rows)


class IntentConv(GraphHolder):
    """`intent_aggregate` with its weights: [N, in_features] to [N, intents, out_features]."""

    def __init__(
        self,
        graph: Graph,
        in_features: int,
        out_features: int,
        intents: int = 1,
        negative_slope: float = 0.05,
    ) -> None:
        super().__init__(graph)
        self.negative_slope = negative_slope
        bound = (6 / (in_features + out_features)) ** 0.5  # Xavier, for each channel
        shape = intents, in_features, out_features
        self.w1, self.w2 = (
            nn.Parameter(torch.empty(shape).uniform_(-bound, bound)) for _ in range(2)
        )

    def forward(self, x: Tensor, *, rows: Tensor | None = None) -> Tensor:
        return intent_aggregate(self.graph, x, self.w1, self.w2, self.negative_slope, rows=rows)


class IntentRouting(GraphHolder):
    """DGCF's layer (Wang et al., SIGIR 2020), which shares each edge among the intents.

    Each of the `iterations` does this for every intent, from logits that start equal::

        share[i, j] = softmax over the intents of logits[i, j]
        out[i] = sum_j share[i, j] * x[j] / sqrt(degree[i] * degree[j]), degree = share's row sums
        logits[i, j] += unit(out[i]) @ tanh(unit(x[j]))

    Args:
        graph: with each edge in both directions, as `Graph.bipartite()` has. Weights are unused.
        normalize: False leaves `unit` out, as the paper does. Its authors' code has it.
    """

    def __init__(
        self, graph: Graph, intents: int = 4, iterations: int = 2, normalize: bool = True
    ) -> None:
        super().__init__(graph)
        if not (graph.offsets.equal(graph.t_offsets) and graph.cols.equal(graph.t_cols)):
            raise ValueError("IntentRouting: graph must be symmetric; see Graph.bipartite()")
        for name, count in ("intents", intents), ("iterations", iterations):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"IntentRouting: {name} must be 1 or more, not {count!r}")
        self.graph = graph.binary().normalized("sym")  # the weights that equal logits give
        self.intents, self.iterations, self.normalize = intents, iterations, normalize

    def forward(self, x: Tensor, logits: Tensor | None = None) -> Tensor:
        """The last `out`, shaped like x: [N, intents * d] or [N, intents, d].

        `logits` [E, intents], in the order of `graph.edges()`, replaces the equal start.
        """
        return self._routed(x, logits, self.iterations - 1)[0]

    def route(self, x: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The same, and the logits after the last iteration, from which a next layer may start."""
        out, logits = self._routed(x, logits, self.iterations)
        assert logits is not None
        return out, logits

    def _routed(
        self, x: Tensor, logits: Tensor | None, updates: int
    ) -> tuple[Tensor, Tensor | None]:
        graph, intents = self.graph, self.intents
        is_flat = x.dim() == 2 and x.shape[1] % intents == 0
        if not is_flat and (x.dim() != 3 or x.shape[1] != intents):
            raise ValueError(
                f"IntentRouting: x must be [N, {intents} d] or [N, {intents}, d],"
                f" not {list(x.shape)}"
            )
        if logits is not None and logits.shape != (graph.num_edges, intents):
            raise ValueError(
                f"IntentRouting: logits must be [{graph.num_edges}, {intents}],"
                f" not {list(logits.shape)}"
            )
        parts = x.unflatten(1, (intents, x.shape[1] // intents)) if is_flat else x
        parts = parts.to(summing_dtype(x.dtype))
        keys = (unit(parts) if self.normalize else parts).tanh() if updates else parts
        for step in range(self.iterations):
            out = propagate(
                graph, parts, None if logits is None else routing_weights(graph, logits)
            )
            if step < updates:
                gains = edge_dot(graph, unit(out) if self.normalize else out, keys)
                logits = gains if logits is None else gains.add_(logits)
        return out.reshape(x.shape).to(x.dtype), logits


class MaskedPropagation(GraphHolder):
    """`masked_propagate` on a fixed graph."""

    def forward(self, keys: Tensor, x: Tensor) -> Tensor:
        return masked_propagate(self.graph, keys, x)


class IntentAttention(nn.Module):
    """`intent_attention` with its [dim, intents] prototypes."""

    def __init__(self, dim: int, intents: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(nn.init.xavier_normal_(torch.empty(dim, intents)))

    def forward(self, x: Tensor) -> Tensor:
        return intent_attention(x, self.prototypes)


class AffinityWalk(nn.Module):
    """`affinity_walk` with fixed settings."""

    def __init__(self, steps: int, temperature: float, alpha: float, squared: bool = False) -> None:
        super().__init__()
        self.steps, self.temperature, self.alpha, self.squared = steps, temperature, alpha, squared

    def forward(self, z: Tensor) -> Tensor:
        return affinity_walk(
            z,
            steps=self.steps,
            temperature=self.temperature,
            alpha=self.alpha,
            squared=self.squared,
        )


class InfoNCE(nn.Module):
    """`info_nce` with fixed settings."""

    def __init__(
        self,
        temperature: float,
        reduction: Reduction = "mean",
        *,
        normalize: bool = True,
        exclude_positive: bool = False,
    ) -> None:
        super().__init__()
        self.temperature, self.reduction = temperature, reduction
        self.normalize, self.exclude_positive = normalize, exclude_positive

    def forward(self, anchor: Tensor, positive: Tensor, negatives: Tensor | None = None) -> Tensor:
        return info_nce(
            *(anchor, positive, negatives),
            temperature=self.temperature,
            reduction=self.reduction,
            normalize=self.normalize,
            exclude_positive=self.exclude_positive,
        )
