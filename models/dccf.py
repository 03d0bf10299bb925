"""DCCF: Disentangled Contrastive Collaborative Filtering (Ren et al., SIGIR 2023)."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, info_nce, intent_attention, masked_propagate, propagate
from disen_ops.functional import take_rows
from disen_ops.models.config import Config, within
from disen_ops.nn import GraphHolder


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


class DCCF(nn.Module):
    """DCCF on a [U, I] graph of interactions. Its checkpoint keys are the authors'."""

    def __init__(self, interactions: Graph, config: DCCFConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or DCCFConfig()
        self.sizes = list(interactions.shape)
        self.adjacency = GraphHolder(interactions.binary().bipartite().normalized("sym"))
        self.user_embedding = nn.Embedding(self.sizes[0], config.dim)
        self.item_embedding = nn.Embedding(self.sizes[1], config.dim)
        self.user_intent = nn.Parameter(torch.empty(config.dim, config.intents))
        self.item_intent = nn.Parameter(torch.empty(config.dim, config.intents))
        init = nn.init.xavier_normal_ if config.init == "normal" else nn.init.xavier_uniform_
        for parameter in self.parameters():
            init(parameter)
        self.to(interactions.device)

    def views(self, e: Tensor) -> dict[str, Tensor]:
        """One layer's views of all nodes, users first."""
        graph, config = self.adjacency.graph, self.config
        views = {"z": propagate(graph, e)}  # Eq. 5
        if config.local_mask:
            views["h_z"] = masked_propagate(graph, views["z"], e)  # Eq. 10-12
        if config.disentangle:
            sides = zip(e.split(self.sizes), (self.user_intent, self.item_intent), strict=True)
            views["r"] = torch.cat([intent_attention(*side) for side in sides])  # Eq. 7-8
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

    def embeddings(self) -> tuple[Tensor, Tensor]:
        """(users [U, D], items [I, D]), whose inner products are the scores (Eq. 16)."""
        users, items = _total(self.encode()[0]).split(self.sizes)
        return users, items

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> dict[str, Tensor]:
        """The weighted terms of Eq. 18, for a batch of [B] ids each."""
        config = self.config
        layers, views = self.encode()
        nodes = torch.cat([users, positives + self.sizes[0], negatives + self.sizes[0]])
        user, positive, negative = take_rows(_total(layers), nodes).unflatten(0, (3, -1))
        penalised = layers[0] if config.penalised_rows == "all" else take_rows(layers[0], nodes)
        prototypes = self.user_intent.square().sum() + self.item_intent.square().sum()
        contrast = prototypes.new_zeros(())
        for pair in self.contrast_pairs(views, users, positives):  # Eq. 14-15
            contrast = contrast + info_nce(
                *pair, temperature=config.temperature, method=config.contrast_method
            )
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),  # Eq. 17
            "embedding": config.embedding_weight * penalised.square().sum(),
            "prototype": config.prototype_weight * prototypes,
            "contrastive": config.contrast_weight * contrast,
        }

    forward = loss

    def contrast_pairs(
        self, views: list[dict[str, Tensor]], users: Tensor, items: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """`z` with each other view, for the distinct users and again for the distinct items."""
        config, sides = self.config, [users.unique(), items.unique() + self.sizes[0]]
        wanted = ["r"] * config.contrast_intents + ["h_z", "h_r"] * config.contrast_masks
        nodes, sizes = torch.cat(sides), [side.shape[0] for side in sides]
        for layer in views:
            anchors = take_rows(layer["z"], nodes).split(sizes)
            for view in (layer[name] for name in wanted if name in layer):
                yield from zip(anchors, take_rows(view, nodes).split(sizes), strict=True)


def _total(terms: list[Tensor]) -> Tensor:
    """The sum of two or more tensors, with one allocation."""
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return total
