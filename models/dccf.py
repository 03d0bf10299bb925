"""DCCF: Disentangled Contrastive Collaborative Filtering (Ren et al., SIGIR 2023)."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from disen_ops import Graph, info_nce, intent_attention, masked_propagate, propagate
from disen_ops.data.batches import Batches
from disen_ops.functional import distinct, job_sum, noise_like, take_rows
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import within
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.moments import moments_errors
from disen_ops.models.recipe import RECIPE, RecipeConfig
from disen_ops.ops.masked_encoder import has_kernel, masked_encoder
from disen_ops.randomness import generator
from disen_ops.reference import unit

Views = dict[str, Tensor]
"""A layer's views of the nodes: local `z`, intent `r`, and `h_z` and `h_r` under their masks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DCCFConfig(RecipeConfig):
    """DCCF's settings. The fields' defaults are the `rlmrec` preset; `preset()` is `fit`'s."""

    averaging: float = within(0.99, 0, 0.9999)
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

    disentangle: bool = True
    local_mask: bool = True
    intent_mask: bool = True
    contrast_intents: bool = True
    contrast_masks: bool = True

    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {  # the paper's Tables 3 and 4
        "-Disen": {"disentangle": False},
        "-LocalR": {"local_mask": False},
        "-DisenR": {"intent_mask": False},
        "-DisenG": {"contrast_intents": False},
        "-AllAda": {"contrast_masks": False},
        "-CL": {"contrast_intents": False, "contrast_masks": False},
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": RECIPE
        | {"dim": 192, "layers": 1, "intents": 16, "prototype_weight": 0.0}
        | {"learning_rate": 0.07, "falling_steps": 30},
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
    TRAINS_IN_16_BITS = True
    PAPER_SETTINGS = "sampling", "embedding_weight", "penalised_rows"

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
    node_tables = "user_embedding.weight", "item_embedding.weight"
    _kept_nodes: Tensor | None = None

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
        self.objective = config.objective_on(interactions, by=config.sampling)
        self.to(interactions.device)

    @property
    def tables(self) -> tuple[Tensor, Tensor]:
        return self.user_embedding.weight, self.item_embedding.weight

    @property
    def prototypes(self) -> tuple[Tensor, ...]:
        return (self.user_intent, self.item_intent) if self.config.disentangle else ()

    def local_view(self, e: Tensor) -> Tensor:
        """Eq. 5: the normalised sum of a node's neighbours."""
        return propagate(self.adjacency.graph, e)

    def intent_view(self, e: Tensor) -> Tensor:
        """Eq. 7-8: a node's expected intent prototype."""
        sides = zip(e.split(self.sizes), self.prototypes, strict=True)
        return torch.cat([intent_attention(*side) for side in sides])

    def masked_view(self, e: Tensor, view: Tensor) -> Tensor:
        """Eq. 10-12: the mean of a node's neighbours, each weighed by its likeness in `view`."""
        return masked_propagate(self.adjacency.graph, view, e)

    def layer(self, e: Tensor) -> tuple[Tensor, Views]:
        """The next layer's embeddings, and the views that they add."""
        config, views = self.config, {"z": self.local_view(e)}
        if config.local_mask:
            views["h_z"] = self.masked_view(e, views["z"])
        if config.disentangle:
            views["r"] = self.intent_view(e)
        if config.disentangle and config.intent_mask:
            views["h_r"] = self.masked_view(e, views["r"])
        following = e.clone()
        for view in views.values():  # Eq. 13
            following += view
        return following, views

    def encode(self) -> tuple[list[Tensor], list[Views]]:
        """The embeddings of layers 0 to L, users first, and the views between them."""
        layers, views = [torch.cat(self.tables)], []
        for _ in range(self.config.layers):
            e, each = self.layer(layers[-1])
            layers.append(e)
            views.append(each)
        return layers, views

    def final(self, rows: Tensor | None = None) -> tuple[Tensor, list[Views]]:
        """Eq. 16: the sum of `encode`'s layers; and its views at `rows`."""
        config = self.config
        inputs = self.adjacency.graph, self.tables, self.prototypes, config.layers
        local, intent = config.local_mask, config.intent_mask
        if self._is_as_published() and has_kernel(*inputs, local, intent):  # as one kernel
            return masked_encoder(*inputs, local_mask=local, intent_mask=intent, rows=rows)
        layers, views = self.encode()
        total = sum(layers[1:], layers[0])
        if rows is None:
            return total, []
        return total, [{name: take_rows(v, rows) for name, v in each.items()} for each in views]

    def _is_as_published(self) -> bool:
        """False in a subclass that changes an equation, which the kernel would not follow."""
        steps = "local_view", "intent_view", "masked_view", "layer", "encode"
        return all(getattr(type(self), step) is getattr(DCCF, step) for step in steps)

    def embeddings(self) -> Embeddings:
        """Users and items, whose inner products are the scores."""
        nodes = self.final()[0] if self._kept_nodes is None else self._kept_nodes
        return self.objective.embeddings(nodes)

    def calibrate(self, score: Callable[[], float]) -> None:
        """That changes only the objective, so the encoder runs once."""
        self._kept_nodes = self.final()[0] if self.objective.reads_every_row else None
        try:
            super().calibrate(score)
        finally:
            self._kept_nodes = None

    def loss(
        self, users: Tensor, positives: Tensor, negatives: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The weighted terms of Eq. 18, for a batch of [B] ids each."""
        config = self.config
        total, pairs = self._contrasted(users, positives)
        contrast = total.new_zeros(())
        settings: Any = {"temperature": config.temperature, "method": config.contrast_method}
        for anchor, view, count in pairs:  # Eq. 14-15
            contrast = contrast + info_nce(anchor, view, count=count, **settings)
        prototypes = self.user_intent.square().sum() + self.item_intent.square().sum()
        batch = [ids for ids in (users, positives, negatives) if ids is not None]
        return self.objective.terms(total, batch, self._penalty) | {  # Eq. 17
            "prototype": config.prototype_weight * prototypes,
            "contrastive": config.contrast_weight * contrast,
        }

    def _penalty(self, nodes: Tensor) -> Tensor:
        (users, items), weight = self.tables, self.config.embedding_weight
        if self.config.penalised_rows == "all":
            return weight * (job_sum(users.square()) + items.square().sum())
        of_users, of_items = nodes.tensor_split([len(nodes) // 3])
        users, items = take_rows(users, of_users), take_rows(items, of_items - self.sizes[0])
        return weight * (job_sum(users.square()) + job_sum(items.square()))

    def _contrasted(self, users: Tensor, items: Tensor) -> tuple[Tensor, list[tuple[Any, ...]]]:
        """The layers' sum; and `z` with each other view, and their count of rows, for the distinct
        users and again for the distinct items."""
        config, pairs = self.config, []
        sides, counts = zip(*map(distinct, (users, items), self.sizes), strict=True)
        sizes = [side.shape[0] for side in sides]
        total, views = self.final(torch.cat([sides[0], sides[1] + self.sizes[0]]))
        wanted = ["r"] * config.contrast_intents + ["h_z", "h_r"] * config.contrast_masks
        for layer in views:
            anchors = layer["z"].split(sizes)
            for view in (layer[name] for name in wanted if name in layer):
                pairs += list(zip(anchors, view.split(sizes), counts, strict=True))
        return total, pairs

    def diagnostics(self, batches: Batches) -> dict[str, Any]:
        if self.config.contrast_method == "exact":
            return {}
        pairs = self._contrasted(*next(iter(batches))[:2])[1]
        return {"moments_error": moments_errors(pairs, self.config.temperature)}

    @classmethod
    def peak_bytes(cls, config: DCCFConfig, interactions: Graph) -> float:
        tables, edge_bytes = 8 + 8 * config.layers, 68 + 16 * config.layers
        intents = 1000 * config.intents * (1 + config.dim / 20)
        rows = 12 * config.batch_size
        return intents + table_bytes(interactions, config.dim, tables, edge_bytes, rows)

    def intent_weights(self, user: int, side: int) -> Tensor:
        if not self.config.disentangle:
            return super().intent_weights(user, side)
        layers = torch.stack([e[user] for e in self.encode()[0][:-1]])
        return (layers @ self.user_intent).softmax(dim=-1)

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
