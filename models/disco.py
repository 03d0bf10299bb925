"""DisCo: disentangled contrastive learning for cold-start cross-domain recommendation
(Li et al., AAAI 2025). docs/models.md lists where this reads the paper one way of several."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import (
    Graph,
    affinity_walk,
    functional,
    intent_aggregate,
    inter_domain_loss,
    intra_domain_loss,
)
from disen_ops.common.precision import full_precision
from disen_ops.data.batches import Batches, DomainBatch, DomainBatches
from disen_ops.functional import dropout, noise_like, take_rows
from disen_ops.graph.share import Share
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import within
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.recipe import RECIPE, RecipeConfig
from disen_ops.ops.unit import unit


@dataclasses.dataclass(frozen=True, kw_only=True)
class DisCoConfig(RecipeConfig):
    """DisCo's settings. The fields' defaults are the `sampled` preset; `preset()` is `fit`'s."""

    learning_rate: float = 4e-3
    weight_decay: float = 5e-5
    averaging: float = within(0.98, 0, 0.9999)
    batches_per_epoch: int = 15
    patience: int = 10
    dim: int = within(64, 1)
    intents: int = within(4, 1)
    """K. Each channel is `dim // intents` wide."""
    layers: int = 2
    """Ordinary layers before the channel layer."""
    negative_slope: float = within(0.05, 0, 1)
    layer_rate: float = 1.0
    """The learning rate of all but the embeddings, as a share of theirs."""
    dropout: float = within(0.5, 0, 0.99)
    init_std: float = 0.02
    negatives: int = within(1, 1)
    decoded_share: float = within(0.5, 0, 1)
    """The part of the recommendation loss that is scored from decoded users."""
    decoder_noise: float = 1.0
    """Gaussian noise on the decoder's input in training, in standard deviations of that input."""
    contrast_users: int = within(256, 1, 32_768)
    temperature: float = within(0.2, 1e-6)
    prior_temperature: float = within(0.5, 1e-6)
    momentum: float = within(0.98, 0, 1)
    contrast_weight: float = within(0.3, 0, 1)  # lambda
    inter_weight: float = within(0.3, 0, 1)  # beta
    orthogonality_weight: float = 0.01  # gamma
    walk_steps: int = 4
    walk_alpha: float = within(0.5, 0, 1)
    walk_temperature: float = within(1.0, 1e-6)

    decoder: bool = True
    learned_prior: bool = True
    orthogonality: bool = True
    walk: bool = True

    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {  # the paper's Table 2
        "1: no decoder": {"decoder": False},
        "2: uniform prior": {"learned_prior": False},
        "3: no orthogonality": {"orthogonality": False},
        "4: no walk": {"walk": False},
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": RECIPE
        | {
            "learning_rate": 0.05,
            "falling_steps": 30,
            "layer_rate": 0.1,
            "score_temperature": 0.25,
            "negative_slope": 1.0,
            "dropout": 0.0,
            "decoded_share": 0.1,
            "decoder_noise": 0.5,
            "contrast_weight": 0.1,
            "layers": 1,
        },
        "sampled": {},
        "paper": {
            "dim": 128,
            "batch_size": 1024,
            "batches_per_epoch": 0,
            "patience": 3,
            "decoder_noise": 0.0,
        },
    }
    TRAINS_IN_16_BITS = True
    PAPER_SETTINGS = "negatives", "init_std"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.intents > self.dim:
            raise ValueError(f"DisCoConfig: intents ({self.intents}) exceed dim ({self.dim})")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The paper's sizes: D 128 and batches of 1,024."""
        return cls.preset("paper", **changes)


class Encoder(nn.Module):
    """Eq. 1-2: ordinary layers, then one with a channel for each intent."""

    def __init__(self, config: DisCoConfig) -> None:
        super().__init__()
        self.config = config
        dim, intents = config.dim, config.intents
        shapes = [(1, dim)] * config.layers + [(intents, dim // intents)]
        starts = [torch.eye(dim)[: k * d].view(k, d, dim).mT.contiguous() for k, d in shapes]
        self.w1 = nn.ParameterList(starts)
        self.w2 = nn.ParameterList(noise_like(w) * 0.1 / dim**0.5 for w in starts)

    def forward(
        self, graph: Graph, z: Tensor, rows: Tensor | None, dropout_rate: float = 0
    ) -> Tensor:
        """The intents [R, K, d] of `rows`. Each layer computes only what the next one reads."""
        needed: list[Tensor | None] = [rows]
        for _ in range(self.config.layers):
            needed.insert(0, None if needed[0] is None else _neighbourhood(graph, needed[0]))
        held = None  # the nodes whose rows z holds; None is all
        for layer, (w1, w2, wanted) in enumerate(zip(self.w1, self.w2, needed, strict=True)):
            is_channel_layer = layer == self.config.layers
            z = dropout(z.flatten(1), dropout_rate if is_channel_layer else 0)
            if held is not None:
                z = z.new_zeros(graph.shape[0], z.shape[1]).index_copy_(0, held, z)
            slope = 1.0 if is_channel_layer else self.config.negative_slope
            z, held = intent_aggregate(graph, z, w1, w2, slope, rows=wanted), wanted
        return z


def _neighbourhood(graph: Graph, rows: Tensor) -> Tensor | None:
    """`rows` and their neighbours, each once; None when the whole graph is quicker."""
    if isinstance(graph, Share):  # other ranks' rows need all of this one's
        return None
    nodes = graph.reached(rows).index_fill_(0, rows, True).nonzero()[:, 0]
    is_most = not torch.compiler.is_compiling() and len(nodes) > 0.75 * graph.shape[0]
    return None if is_most else nodes


class Decoder(nn.Module):
    """Eq. 8: a two-layer network for each intent."""

    def __init__(self, intents: int, width: int) -> None:
        super().__init__()
        # relu(z) - relu(-z) = z, so it starts near the identity.
        mirror = torch.cat([torch.eye(width), -torch.eye(width)], dim=1).repeat(intents, 1, 1)
        self.w1 = nn.Parameter(mirror + 0.01 * noise_like(mirror))
        self.w2 = nn.Parameter(mirror.mT.contiguous())
        self.b1 = nn.Parameter(torch.zeros(intents, 1, 2 * width))
        self.b2 = nn.Parameter(torch.zeros(intents, 1, width))

    def forward(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):  # torch's bfloat16 is slow on most CPUs
            hidden = torch.baddbmm(self.b1, z.transpose(0, 1), self.w1).relu()
            return torch.baddbmm(self.b2, hidden, self.w2).transpose(0, 1)


class Domain(nn.Module):
    """One domain's graph and parameters. Its decoder maps the other domain's users into it."""

    def __init__(self, interactions: Graph, shared: Tensor, config: DisCoConfig) -> None:
        super().__init__()
        self.objective = config.objective_on(interactions, loss=_cross_entropy)
        self.decoded_objective = self.objective.for_newcomers(shared)
        self.config, self.users = config, interactions.shape[0]
        width = config.dim // config.intents
        self.adjacency = adjacency(interactions)
        self.embedding = nn.Parameter(
            noise_like(torch.empty(sum(interactions.shape), config.dim)) * config.init_std
        )
        self.encoder = Encoder(config)
        self.momentum_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.prototypes = nn.Parameter(noise_like(torch.empty(config.intents, width)))
        self.decoder = Decoder(config.intents, width) if config.decoder else nn.Identity()

    def intents(self, *nodes: Tensor, momentum: bool = False) -> list[Tensor]:
        """[..., K, d] for each tensor of node ids (users first, then items), in one pass."""
        graph, rows, places = self.adjacency.graph, None, torch.cat([n.flatten() for n in nodes])
        if not functional.runs_ahead(places):  # a GPU takes every row sooner than it can count some
            rows, places = places.unique(return_inverse=True)
        if momentum:
            z = self.momentum_encoder(graph, self.embedding.detach(), rows)
        else:
            z = self.encoder(graph, self.embedding, rows, self.config.dropout * self.training)
        parts = take_rows(z, places).split([ids.numel() for ids in nodes])
        return [part.unflatten(0, ids.shape) for part, ids in zip(parts, nodes, strict=True)]

    def all_intents(self, dropout_rate: float = 0) -> tuple[Tensor, ...]:
        """Those of all users, and those of all items."""
        z: Tensor = self.encoder(self.adjacency.graph, self.embedding, None, dropout_rate)
        return tuple(z.split(self.objective.sizes))

    def decode(self, z: Tensor) -> Tensor:
        """The other domain's users in this one. Noise keeps it from memorising the few in both."""
        if self.training and self.config.decoder_noise:
            spread = self.config.decoder_noise * z.detach().std(correction=0)
            z = z + spread * noise_like(z)
        decoded: Tensor = self.decoder(z)
        return decoded

    def log_prior(self, z: Tensor) -> Tensor:
        """Eq. 11: log p(k | u), [B, K]."""
        cosines = (unit(z) * unit(self.prototypes)).sum(dim=-1) * self.config.learned_prior
        return (cosines / self.config.prior_temperature).log_softmax(dim=-1)

    def preference(self, z: Tensor) -> Tensor:
        """Eq. 16, times K: users [B, K d] whose inner product with an item is their score."""
        return (z * (self.config.intents * self.log_prior(z).exp())[:, :, None]).flatten(1)

    def tables(self, users: Tensor, items: Tensor, visitors: Tensor) -> Embeddings:
        """From the vectors of its users, its items and the other domain's users."""
        return Embeddings(
            self.objective.scoring_users(users),
            self.decoded_objective.scoring_items(items),
            self.decoded_objective.scoring_users(visitors),
        )


def _cross_entropy(scores: Tensor) -> Tensor:
    """Eq. 17-18. The negatives of a user weigh as much together as its positive."""
    return F.softplus(-scores[:, 0]).mean() + F.softplus(scores[:, 1:]).mean()


class DisCo(Model, contained=True):
    """DisCo on two [U, I] graphs of interactions, trained in both directions.

    `overlap` is [n, 2]: the ids, in the first graph and in the second, of users who are in both.
    """

    config_class, domain_count = DisCoConfig, 2
    config: DisCoConfig
    node_tables = "a.embedding", "b.embedding"
    overlap: Tensor

    def __init__(
        self,
        interactions_a: Graph,
        interactions_b: Graph,
        overlap: Tensor,
        config: DisCoConfig | None = None,
    ) -> None:
        super().__init__(config := config or DisCoConfig())
        overlap = _checked_overlap(overlap, interactions_a, interactions_b)
        self.register_buffer("overlap", overlap, persistent=False)
        self.a, self.b = (
            Domain(graph, ids.to(graph.device), config)
            for graph, ids in zip((interactions_a, interactions_b), overlap.T, strict=True)
        )
        self._kept_vectors: list[tuple[Tensor, ...]] = []
        self.to(interactions_a.device)

    @property
    def domains(self) -> tuple[Domain, Domain]:
        return self.a, self.b

    def loss(self, batch_a: DomainBatch, batch_b: DomainBatch) -> dict[str, Tensor]:
        """The weighted terms of Eq. 19, each summed over the two domains."""
        config, batches = self.config, (batch_a, batch_b)
        encoded = [self._encode(side, batches[side], batches[1 - side]) for side in (0, 1)]
        terms = [
            self._terms(side, batches[side], encoded[side], encoded[1 - side]) for side in (0, 1)
        ]
        within_domain = config.contrast_weight * (1 - config.inter_weight)
        weights = {
            "recommendation": 1 - config.contrast_weight,
            "intra": within_domain,
            "orthogonality": within_domain * config.orthogonality_weight * config.orthogonality,
            "inter": config.contrast_weight * config.inter_weight,
        }
        return {name: weights[name] * (terms[0][name] + terms[1][name]) for name in terms[0]}

    def _encode(self, side: int, own: DomainBatch, other: DomainBatch) -> dict[str, Tensor]:
        """The intents of every node of one domain that either domain's terms read."""
        domain, ids = self.domains[side], self.overlap[:, side]
        nodes = {"contrast_users": own.contrast_users, "contrast_pairs": ids[other.contrast_pairs]}
        if not domain.objective.reads_every_row:
            nodes["pairs"], nodes["users"] = ids[other.pairs], own.users
            nodes["items"] = own.items + domain.users
            nodes["pair_items"] = own.pair_items + domain.users
            return dict(zip(nodes, domain.intents(*nodes.values()), strict=True))
        nodes["pairs"] = ids
        users, items = domain.all_intents(self.config.dropout * self.training)
        rows = take_rows(users, torch.cat([*nodes.values()])).split([*map(len, nodes.values())])
        whole = {"users": users, "items": items, "pair_items": items}
        return whole | dict(zip(nodes, rows, strict=True))

    def _terms(
        self, side: int, batch: DomainBatch, own: dict[str, Tensor], source: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        config, domain = self.config, self.domains[side]
        visitors = domain.preference(domain.decode(source["pairs"]))
        local = domain.objective(domain.preference(own["users"]), own["items"].flatten(-2))
        visiting = domain.decoded_objective(visitors, own["pair_items"].flatten(-2))
        recommendation = torch.lerp(local, visiting, config.decoded_share)
        if config.contrast_weight == 0:
            return {"recommendation": recommendation}
        online, decoded = own["contrast_users"], domain.decode(source["contrast_pairs"])
        shared = self.overlap[batch.contrast_pairs, side]
        target, shared_target = domain.intents(batch.contrast_users, shared, momentum=True)
        walk = self._walk(shared_target, config.walk_alpha).mean(dim=0)
        return {
            "recommendation": recommendation,
            "intra": intra_domain_loss(  # Eq. 3-6
                online,
                target,
                temperature=config.temperature,
                steps=config.walk_steps * config.walk,
                affinity_temperature=config.walk_temperature,
                alpha=config.walk_alpha,
            ),
            "orthogonality": _correlation(online) + _correlation(target),  # Eq. 7
            "inter": inter_domain_loss(  # Eq. 9-15
                decoded,
                shared_target,
                domain.log_prior(decoded),
                walk,
                temperature=config.temperature,
            ),
        }

    def _walk(self, z: Tensor, alpha: float) -> Tensor:
        steps, temperature = self.config.walk_steps * self.config.walk, self.config.walk_temperature
        return affinity_walk(unit(z), steps=steps, temperature=temperature, alpha=alpha)

    @torch.no_grad()
    def after_step(self) -> None:
        """Moves the momentum encoders toward the online ones. Call it after each optimiser step."""
        for domain in self.domains:
            pairs = zip(
                domain.momentum_encoder.parameters(), domain.encoder.parameters(), strict=True
            )
            for average, online in pairs:
                average.lerp_(online, 1 - self.config.momentum)

    def calibrate(self, score: Callable[[], float]) -> None:
        """That changes only the objectives, so the encoders and decoders run once."""
        self._kept_vectors = self._vectors()
        try:
            for domain in self.domains:
                domain.decoded_objective.calibrate(score)
        finally:
            self._kept_vectors = []

    def parameter_groups(self) -> list[dict[str, Any]]:
        (group,), tables = super().parameter_groups(), [d.embedding for d in self.domains]
        if self.config.layer_rate == 1:
            return [group]
        layers = [p for p in group["params"] if all(p is not table for table in tables)]
        rate = self.config.layer_rate * self.config.learning_rate
        return [{"params": tables}, {"params": layers, "lr": rate}]

    def batches(self, interactions_a: Graph, interactions_b: Graph, overlap: Tensor) -> Batches:
        config = self.config
        size = 0 if self.a.objective.reads_every_row else config.batch_size
        sizes = size, config.batches_per_epoch, config.negatives, config.contrast_users
        return DomainBatches(interactions_a, interactions_b, overlap, *sizes)

    def diagnostics(self, batches: Batches) -> dict[str, Any]:
        """The mean chance that a walk ends where it began. At 1, there is no walk at all."""
        walks = [
            self._walk(domain.intents(batch.contrast_users, momentum=True)[0], alpha=0)
            for domain, batch in zip(self.domains, next(iter(batches)), strict=True)
        ]
        diagonals = torch.stack([walk.diagonal(dim1=1, dim2=2).mean() for walk in walks])
        return {"walk_diagonal": diagonals.mean().item()}

    @classmethod
    def peak_bytes(cls, config: DisCoConfig, a: Graph, b: Graph, overlap: Tensor) -> float:
        rows, tables = 10 * config.batch_size * (2 + config.negatives), 8 + 3 * config.layers
        walks = 4 * (config.intents + 3) * config.contrast_users**2
        weights = 2 * 48 * (config.layers + 1) * config.dim**2
        return walks + weights + sum(table_bytes(g, config.dim, tables, 95, rows) for g in (a, b))

    def intent_weights(self, user: int, side: int) -> Tensor:
        target, source = self.domains[side], self.domains[1 - side]
        z = source.intents(self.overlap.new_full((1,), user))[0]
        return target.log_prior(target.decoder(z))[0].exp()

    def embeddings(self) -> list[Embeddings]:
        """Each domain's tables, without dropout. Inner products with `items` are the scores."""
        vectors = self._kept_vectors or self._vectors()
        return [domain.tables(*each) for domain, each in zip(self.domains, vectors, strict=True)]

    def _vectors(self) -> list[tuple[Tensor, ...]]:
        """For each domain: its users, its items, and the other domain's users decoded into it."""
        intents = [domain.all_intents() for domain in self.domains]
        found: list[tuple[Tensor, ...]] = []
        for side, domain in enumerate(self.domains):
            users, items = intents[side]
            visitors = domain.decoder(intents[1 - side][0])
            found.append((domain.preference(users), items.flatten(1), domain.preference(visitors)))
        return found


@full_precision(loss=True)
def _correlation(z: Tensor) -> Tensor:
    """The mean distance of each user's K x K Gram matrix of unit intents from the identity."""
    units = unit(z)
    is_off_diagonal = 1 - torch.eye(z.shape[1], dtype=units.dtype, device=z.device)
    return (units @ units.mT * is_off_diagonal).abs().mean()


def _checked_overlap(overlap: Tensor, *graphs: Graph) -> Tensor:
    overlap = torch.as_tensor(overlap)
    if (
        overlap.dim() != 2
        or overlap.shape[1] != 2
        or len(overlap) == 0
        or overlap.is_floating_point()
    ):
        raise ValueError(
            "DisCo: overlap must be integers [n, 2] with at least one user,"
            f" not {overlap.dtype} {list(overlap.shape)}"
        )
    for ids, graph in zip(overlap.T, graphs, strict=True):
        if ids.min() < 0 or ids.max() >= graph.shape[0] or len(ids.unique()) < len(ids):
            raise ValueError(
                f"DisCo: a column of overlap must hold distinct ids in [0, {graph.shape[0]}),"
                f" but it has {len(ids.unique())} distinct of {len(ids)},"
                f" from {ids.min()} to {ids.max()}"
            )
    return overlap.long()
