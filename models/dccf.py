"""DCCF: Disentangled Contrastive Collaborative Filtering (Ren et al., SIGIR 2023)."""

import dataclasses
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, info_nce, intent_attention
from disen_ops.data.batches import Batches, NodeBatches, TripleBatches
from disen_ops.data.sampling import shuffled
from disen_ops.functional import distinct, noise_like, take_rows
from disen_ops.models import pilot, whole_graph
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import within
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.whole_graph import Edges, RecipeConfig
from disen_ops.ops.masked_encoder import masked_encoder, masked_layers
from disen_ops.randomness import generator
from disen_ops.reference import Method, unit

MOMENTS_ROWS, MOMENTS_TOLERANCE = 256, 0.25
_LARGE = 2_000_000  # interactions, above which the default width gives way to time and memory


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

    # Turning one off gives the ablation of the paper's Table 3 that is named beside it.
    disentangle: bool = True  # -Disen
    local_mask: bool = True  # -LocalR
    intent_mask: bool = True  # -DisenR
    contrast_intents: bool = True  # -DisenG
    contrast_masks: bool = True  # -AllAda

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": whole_graph.PRESET
        | {"dim": 192, "layers": 1, "intents": 64, "learning_rate": 0.06, "prototype_weight": 0.0},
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

    def applies(self, name: str) -> bool:
        is_of_pairs = name in ("sampling", "embedding_weight", "penalised_rows")
        return super().applies(name) and not (is_of_pairs and self.objective == "softmax")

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
        self.edges = Edges.of(interactions, config)
        self.to(interactions.device)

    @classmethod
    def fitted(cls, config: DCCFConfig, given: Collection[str], interactions: Graph) -> Any:
        is_large = interactions.num_edges > _LARGE and config.objective == "softmax"
        if is_large and "dim" not in given:
            config = dataclasses.replace(config, dim=min(config.dim, whole_graph.PRESET["dim"]))
        return pilot.suited(config, given, interactions)

    def start(self, interactions: Graph) -> None:
        if self.edges:
            rows = whole_graph.spectral_start(self.adjacency.graph, self.config.dim)
            for table, part in zip(self.tables, rows.split(self.sizes), strict=True):
                table.data = part.clone()

    @property
    def tables(self) -> tuple[Tensor, Tensor]:
        return self.user_embedding.weight, self.item_embedding.weight

    def _layers(self) -> dict[str, Any]:
        """Each layer adds its local view (Eq. 5), its intent view (Eq. 7-8), and the neighbours'
        mean under each view's mask (Eq. 10-12), to its input (Eq. 13)."""
        config = self.config
        return {
            "graph": self.adjacency.graph,
            "tables": self.tables,
            "prototypes": (self.user_intent, self.item_intent) if config.disentangle else (),
            "layers": config.layers,
            "local_mask": config.local_mask,
            "intent_mask": config.intent_mask,
            "attention": lambda x, prototypes: self.ranks.rows(intent_attention, x, prototypes),
        }

    def encode(self) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """The embeddings of layers 0 to L, and the views between them, each in full."""
        return masked_layers(**self._layers())

    def embeddings(self) -> Embeddings:
        """Users and items, whose inner products are the scores (Eq. 16)."""
        tables = masked_encoder(**self._layers())[0].split(self.sizes)
        return self.edges.embeddings(*tables) if self.edges else Embeddings(*tables)

    def calibrate(self, score: Callable[[], float]) -> None:
        if self.edges:
            self.edges.calibrate(score)

    def batches(self, interactions: Graph) -> Batches:
        sizes = interactions, self.config.batch_size, self.config.batches_per_epoch
        return NodeBatches(*sizes) if self.edges else TripleBatches(*sizes, self.config.sampling)

    def loss(
        self, users: Tensor, positives: Tensor, negatives: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The weighted terms of Eq. 18, for a batch of [B] ids each. With the softmax in place of
        Eq. 17, the batch only names the users and items to contrast."""
        config = self.config
        total, pairs = self._contrasted(users, positives)
        contrast = total.new_zeros(())
        settings: Any = {"temperature": config.temperature, "method": config.contrast_method}
        for anchor, view, count in pairs:  # Eq. 14-15
            term = self.ranks.contrast(info_nce, anchor, view, count=count, **settings)
            contrast = contrast + term
        prototypes = self.user_intent.square().sum() + self.item_intent.square().sum()
        terms = {
            "prototype": config.prototype_weight * prototypes,
            "contrastive": config.contrast_weight * contrast,
        }
        if self.edges:
            return {"softmax": self.edges(*total.split(self.sizes), self.ranks), **terms}
        if negatives is None:
            raise ValueError("DCCF: this objective needs negatives")
        items = torch.cat([positives, negatives])
        nodes = torch.cat([users, items + self.sizes[0]])
        user, positive, negative = take_rows(total, nodes).unflatten(0, (3, -1))
        is_all = config.penalised_rows == "all"
        penalised = self.tables if is_all else map(take_rows, self.tables, (users, items))
        squares = torch.stack([rows.square().sum() for rows in penalised]).sum()
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),  # Eq. 17
            "embedding": config.embedding_weight * squares,
            **terms,
        }

    def _contrasted(self, users: Tensor, items: Tensor) -> tuple[Tensor, list[tuple[Any, ...]]]:
        """The layers' sum; and `z` with each other view, and their count of rows, for the distinct
        users and again for the distinct items."""
        config, pairs = self.config, []
        sides, counts = zip(*map(distinct, (users, items), self.sizes), strict=True)
        nodes, sizes = torch.cat([sides[0], sides[1] + self.sizes[0]]), [s.shape[0] for s in sides]
        total, views = masked_encoder(**self._layers(), rows=nodes)
        wanted = ["r"] * config.contrast_intents + ["h_z", "h_r"] * config.contrast_masks
        for layer in views:
            anchors = layer["z"].split(sizes)
            for view in (layer[name] for name in wanted if name in layer):
                pairs += list(zip(anchors, view.split(sizes), counts, strict=True))
        return total, pairs

    def diagnostics(self, batches: Batches) -> dict[str, Any]:
        """The moments' relative errors against the exact InfoNCE, on anchors of a new batch."""
        if self.config.contrast_method == "exact":
            return {}
        found: dict[Method, list[list[Tensor]]] = {"exact": [], "moments": []}
        settings: dict[str, Any] = {"temperature": self.config.temperature, "reduction": "none"}
        for anchor, view, count in self._contrasted(*next(iter(batches))[:2])[1]:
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
