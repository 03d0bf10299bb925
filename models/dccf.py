"""DCCF: Disentangled Contrastive Collaborative Filtering (Ren et al., SIGIR 2023)."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, info_nce, intent_attention, masked_propagate, propagate
from disen_ops.data.batches import Batches, TripleBatches
from disen_ops.data.sampling import shuffled
from disen_ops.embeddings import Embeddings
from disen_ops.functional import distinct, noise_like, take_rows
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import Config, within
from disen_ops.randomness import generator
from disen_ops.reference import Method, unit

MOMENTS_ROWS, MOMENTS_TOLERANCE = 256, 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class DCCFConfig(Config):
    """DCCF's settings. The defaults are the `rlmrec` preset."""

    averaging: float = within(0.99, 0, 0.9999)
    dim: int = within(32, 1)
    intents: int = within(128, 1)
    layers: int = within(2, 1)
    init: Literal["uniform", "normal"] = "uniform"
    sampling: Literal["edges", "users"] = "edges"
    """Uniform edges; or a uniform user, then one of its items."""
    temperature: float = within(0.1, 1e-6)
    contrast_weight: float = 1e-3
    contrast_method: Literal["exact", "moments"] = "exact"
    """See `info_nce`."""
    embedding_weight: float = 1e-4
    penalised_rows: Literal["all", "batch"] = "all"
    prototype_weight: float = 1e-4

    # Turning one off gives the ablation of the paper's Table 3 that is named beside it.
    disentangle: bool = True  # -Disen
    local_mask: bool = True  # -LocalR
    intent_mask: bool = True  # -DisenR
    contrast_intents: bool = True  # -DisenG
    contrast_masks: bool = True  # -AllAda

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "rlmrec": {},
        "paper": {
            "init": "normal",
            "sampling": "users",
            "batch_size": 10_240,
            "batches_per_epoch": 40,
            "epochs": 100,
            "patience": 0,
            "averaging": 0.0,
            "temperature": 1.0,
            "contrast_weight": 0.1,
            "embedding_weight": 2.5e-5,
            "penalised_rows": "batch",
            "prototype_weight": 5e-3,
        },
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.contrast_method == "moments" and self.temperature < 1:
            raise ValueError(
                "DCCFConfig: contrast_method=moments needs a temperature of 1 or more, as in the"
                f" paper preset, not {self.temperature}"
            )

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The settings of the authors' released code."""
        return cls.preset("paper", **changes)

    @classmethod
    def rlmrec(cls, **changes: Any) -> Self:
        """The settings for the RLMRec splits."""
        return cls.preset("rlmrec", **changes)


class DCCF(Model, contained=True):
    """DCCF on a [U, I] graph of interactions. Its checkpoint keys are the authors'."""

    config_class = DCCFConfig
    config: DCCFConfig

    def __init__(self, interactions: Graph, config: DCCFConfig | None = None) -> None:
        super().__init__(config := config or DCCFConfig())
        self.sizes = list(interactions.shape)
        self.adjacency = adjacency(interactions)
        self.user_embedding, self.item_embedding = (
            nn.Embedding.from_pretrained(noise_like(torch.empty(size, config.dim)), freeze=False)
            for size in self.sizes
        )
        self.user_intent = nn.Parameter(torch.empty(config.dim, config.intents))
        self.item_intent = nn.Parameter(torch.empty(config.dim, config.intents))
        init = nn.init.xavier_normal_ if config.init == "normal" else nn.init.xavier_uniform_
        for parameter in self.parameters():
            init(parameter, generator=generator())
        self.to(interactions.device)

    def views(self, e: Tensor) -> dict[str, Tensor]:
        """One layer's views of all nodes, users first."""
        graph, config = self.adjacency.graph, self.config
        views = {"z": propagate(graph, e)}  # Eq. 5
        if config.local_mask:
            views["h_z"] = masked_propagate(graph, views["z"], e)  # Eq. 10-12
        if config.disentangle:
            sides = zip(e.split(self.sizes), (self.user_intent, self.item_intent), strict=True)
            views["r"] = torch.cat(
                [self.ranks.rows(intent_attention, *s) for s in sides]
            )  # Eq. 7-8
            if config.intent_mask:
                views["h_r"] = masked_propagate(graph, views["r"], e)
        return views

    def encode(self) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """The embeddings of layers 0 to L, and the views between them."""
        layers = [torch.cat([self.user_embedding.weight, self.item_embedding.weight])]
        views = []
        for _ in range(self.config.layers):
            views.append(self.views(layers[-1]))
            layers.append(_total([layers[-1], *views[-1].values()]))  # Eq. 13
        return layers, views

    def embeddings(self) -> Embeddings:
        """Users [U, D] and items [I, D], whose inner products are the scores (Eq. 16)."""
        return Embeddings(*_total(self.encode()[0]).split(self.sizes))

    def batches(self, interactions: Graph) -> Batches:
        config = self.config
        return TripleBatches(
            interactions, config.batch_size, config.batches_per_epoch, config.sampling
        )

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> dict[str, Tensor]:
        """The weighted terms of Eq. 18, for a batch of [B] ids each."""
        config = self.config
        layers, views = self.encode()
        nodes = torch.cat([users, positives + self.sizes[0], negatives + self.sizes[0]])
        user, positive, negative = take_rows(_total(layers), nodes).unflatten(0, (3, -1))
        penalised = layers[0] if config.penalised_rows == "all" else take_rows(layers[0], nodes)
        prototypes = self.user_intent.square().sum() + self.item_intent.square().sum()
        contrast = prototypes.new_zeros(())
        settings: Any = {"temperature": config.temperature, "method": config.contrast_method}
        for anchor, view, count in self.contrast_pairs(views, users, positives):  # Eq. 14-15
            term = self.ranks.contrast(info_nce, anchor, view, count=count, **settings)
            contrast = contrast + term
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),  # Eq. 17
            "embedding": config.embedding_weight * penalised.square().sum(),
            "prototype": config.prototype_weight * prototypes,
            "contrastive": config.contrast_weight * contrast,
        }

    def contrast_pairs(
        self, views: list[dict[str, Tensor]], users: Tensor, items: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """`z` with each other view, for the distinct users and again for the distinct items."""
        config = self.config
        sides, counts = zip(*map(distinct, (users, items), self.sizes), strict=True)
        nodes, sizes = torch.cat([sides[0], sides[1] + self.sizes[0]]), [s.shape[0] for s in sides]
        wanted = ["r"] * config.contrast_intents + ["h_z", "h_r"] * config.contrast_masks
        for layer in views:
            anchors = layer["z"].index_select(0, nodes).split(sizes)
            for view in (layer[name] for name in wanted if name in layer):
                rows = view.index_select(0, nodes).split(sizes)
                yield from zip(anchors, rows, counts, strict=True)

    def diagnostics(self, batches: Batches) -> dict[str, Any]:
        """The moments' relative errors against the exact InfoNCE, on anchors of a new batch."""
        if self.config.contrast_method == "exact":
            return {}
        found: dict[Method, list[list[Tensor]]] = {"exact": [], "moments": []}
        settings: dict[str, Any] = {"temperature": self.config.temperature, "reduction": "none"}
        for anchor, view, count in self.contrast_pairs(self.encode()[1], *next(iter(batches))[:2]):
            rows = shuffled(len(view := view[:count]), view.device)[:MOMENTS_ROWS]
            inputs = [t.detach().requires_grad_() for t in (anchor[rows], view[rows], view)]
            for method, results in found.items():
                with torch.enable_grad():
                    losses = info_nce(*inputs, **settings, method=method)
                    grads = torch.autograd.grad(losses.sum(), inputs)
                results.append([losses.detach(), torch.cat(grads).flatten()])
        errors = {}
        for place, name in enumerate(("loss", "gradient") if found["exact"] else ()):
            exact, rough = (torch.cat([r[place] for r in results]) for results in found.values())
            errors[name] = ((rough - exact).norm() / exact.norm().clamp(min=1e-12)).item()
        if errors.get("gradient", 0) > MOMENTS_TOLERANCE:
            warnings.warn(
                f"the moments' gradient is more than {MOMENTS_TOLERANCE:.0%} off InfoNCE's on"
                " these embeddings; train with contrast_method=exact",
                RuntimeWarning,
                stacklevel=1,
            )
        return {"moments_error": errors}

    @classmethod
    def peak_bytes(cls, config: DCCFConfig, interactions: Graph) -> float:
        tables, edge_bytes = 12 + 8 * config.layers, 68 + 16 * config.layers
        intents = 1000 * config.intents * (1 + config.dim / 20)
        rows = 12 * config.batch_size
        return intents + table_bytes(interactions, config.dim, tables, edge_bytes, rows)

    def intent_weights(self, user: int, side: int) -> Tensor:
        if not self.config.disentangle:
            return super().intent_weights(user, side)
        layers = torch.stack([e[user] for e in self.encode()[0][:-1]])
        return (layers @ self.user_intent).softmax(dim=-1)

    def intents(self, side: int) -> tuple[dict[str, Tensor], Tensor] | None:
        leaning = (self.encode()[0][-2][self.sizes[0] :] @ self.item_intent).softmax(dim=-1)
        centres = {"user intents": self.user_intent.T, "item intents": self.item_intent.T}
        return (centres, leaning) if self.config.disentangle else None

    def edge_masks(self, user: int) -> dict[int, dict[str, list[float]]]:
        graph, views = self.adjacency.graph, self.encode()[1]
        nodes = graph.cols[graph.offsets[user] : graph.offsets[user + 1]]
        cosines = {
            name: torch.stack([unit(v[keys][nodes]) @ unit(v[keys][user]) for v in views], dim=1)
            for name, keys in (("local", "z"), ("intent", "r"))
            if f"h_{keys}" in views[0]
        }
        return {
            node - self.sizes[0]: {n: ((1 + c[at]) / 2).relu().tolist() for n, c in cosines.items()}
            for at, node in enumerate(nodes.tolist())
        }


def _total(terms: list[Tensor]) -> Tensor:
    """The sum of two or more tensors, with one allocation."""
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return total
