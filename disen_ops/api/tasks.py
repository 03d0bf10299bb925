"""Each model joined to its data: batches for the trainer, and tables for scoring."""

import abc
import functools
import math
import statistics
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from disen_ops import info_nce
from disen_ops.api.target import ColdTarget, Ranking, Target
from disen_ops.data.sampling import EdgeSampler
from disen_ops.data.split import CrossSplit, Split
from disen_ops.evaluation.scorer import Factors
from disen_ops.evaluation.statistics import means
from disen_ops.models import (
    DCCF,
    DCCFConfig,
    DisCo,
    DisCoConfig,
    DomainBatch,
    LightGCN,
    LightGCNConfig,
)
from disen_ops.models.config import Config
from disen_ops.reference import Method
from disen_ops.training.trainer import Record

MOMENTS_ROWS, MOMENTS_TOLERANCE = 256, 0.25


class Task(abc.ABC):
    config_class: ClassVar[type[Config]]
    model: nn.Module

    @abc.abstractmethod
    def __init__(self, data: Any, config: Any, seed: int, device: torch.device) -> None: ...

    def _aim_at(self, targets: list[Target]) -> None:
        self.targets = targets
        self.names, self.criterion = [t.name for t in targets], targets[0].criterion

    @staticmethod
    @abc.abstractmethod
    def peak_bytes(data: Any, config: Any) -> float:
        """A low estimate of the memory that training takes, to refuse what cannot fit."""

    @functools.cached_property
    @abc.abstractmethod
    def samplers(self) -> list[EdgeSampler]: ...

    @functools.cached_property
    def validations(self) -> list[Ranking]:
        has_valid = "valid" in self.held_out_parts()
        return [target.ranking("valid") for target in self.targets if has_valid]

    @property
    @abc.abstractmethod
    def steps_per_epoch(self) -> int: ...

    @abc.abstractmethod
    def batches(self) -> Iterator[tuple[Any, ...]]: ...

    @abc.abstractmethod
    def tables(self) -> list[dict[str, Tensor]]:
        """For each target: `items`, `users` of its domain, and `queries` for its split's users."""

    def after_step(self) -> None:  # noqa: B027 (most models need nothing)
        pass

    def held_out_parts(self) -> list[str]:
        """Those of "test" and "valid" that every target has."""
        return [part for part in ("test", "valid") if all(t.has(part) for t in self.targets)]

    def scorers(self) -> list[Factors]:
        return [Factors(tables["queries"], tables["items"]) for tables in self.tables()]

    def by_domain(self, values: list[Any]) -> Any:
        """One target's value as it is, or several under their domains' names."""
        return dict(zip(self.names, values, strict=True)) if self.names[1:] else values[0]

    def validate(self) -> Record:
        if not self.validations:
            return {}
        pairs = zip(self.validations, self.scorers(), strict=True)
        valid = [means(ranking(scorer)) for ranking, scorer in pairs]
        score = statistics.mean(metrics[self.criterion] for metrics in valid)
        return {"valid": self.by_domain(valid), "score": score}


class OneDomainTask(Task):
    model_class: ClassVar[Any]
    model: LightGCN | DCCF

    def __init__(self, data: Split, config: Config, seed: int, device: torch.device) -> None:
        self.config, self.model = config, self.model_class(data.train, config).to(device)
        self._aim_at([Target(data, data, data, seed, device)])

    @functools.cached_property
    def samplers(self) -> list[EdgeSampler]:
        return [EdgeSampler(target.split.train.to(target.device)) for target in self.targets]

    @property
    def steps_per_epoch(self) -> int:
        one_pass = math.ceil(self.samplers[0].num_edges / self.config.batch_size)
        return self.config.batches_per_epoch or one_pass

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        sampler, size = self.samplers[0], self.config.batch_size
        if not self.config.batches_per_epoch:
            return sampler.one_pass(size)
        return (sampler.by_edge(size) for _ in range(self.steps_per_epoch))

    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        negatives = self.samplers[0].negatives
        return ((users, items, negatives.sample(users)) for users, items in self.pairs())

    def tables(self) -> list[dict[str, Tensor]]:
        users, items = self.model.embeddings()
        return [{"users": users, "items": items, "queries": users}]


class LightGCNTask(OneDomainTask):
    config_class = LightGCNConfig
    model_class = LightGCN

    @staticmethod
    def peak_bytes(data: Split, config: LightGCNConfig) -> float:
        return _peak_bytes(
            data, config.dim, tables=12, edge_bytes=60, batch_rows=12 * config.batch_size
        )


class DCCFTask(OneDomainTask):
    config_class = DCCFConfig
    model_class = DCCF
    model: DCCF
    config: DCCFConfig

    @staticmethod
    def peak_bytes(data: Split, config: Any) -> float:
        tables, edge_bytes = 12 + 8 * config.layers, 68 + 16 * config.layers
        intents: float = 1000 * config.intents * (1 + config.dim / 20)
        return intents + _peak_bytes(data, config.dim, tables, edge_bytes, 12 * config.batch_size)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.config.sampling == "edges":
            return super().pairs()
        size = self.config.batch_size
        return (self.samplers[0].by_user(size) for _ in range(self.steps_per_epoch))

    def validate(self) -> Record:
        is_exact = self.config.contrast_method == "exact"
        return super().validate() | ({} if is_exact else {"moments_error": self._moments_error()})

    def _moments_error(self) -> dict[str, float]:
        """The relative errors against the exact InfoNCE, on some anchors of a new batch."""
        pairs = list(self.model.contrast_pairs(self.model.encode()[1], *next(self.pairs())))
        found: dict[Method, list[list[Tensor]]] = {"exact": [], "moments": []}
        for anchor, view in pairs:
            rows = torch.randperm(len(view), device=view.device)[:MOMENTS_ROWS]
            inputs = [t.detach().requires_grad_() for t in (anchor[rows], view[rows], view)]
            for method, results in found.items():
                with torch.enable_grad():
                    losses = info_nce(
                        *inputs,
                        temperature=self.config.temperature,
                        reduction="none",
                        method=method,
                    )
                    grads = torch.autograd.grad(losses.sum(), inputs)
                results.append([losses.detach(), torch.cat(grads).flatten()])
        errors = {}
        for place, name in enumerate(("loss", "gradient") if pairs else ()):
            exact, rough = (torch.cat([r[place] for r in results]) for results in found.values())
            errors[name] = ((rough - exact).norm() / exact.norm().clamp(min=1e-12)).item()
        if errors.get("gradient", 0) > MOMENTS_TOLERANCE:
            warnings.warn(
                f"the moments' gradient is more than {MOMENTS_TOLERANCE:.0%} off InfoNCE's on"
                " these embeddings; train with contrast_method=exact",
                RuntimeWarning,
                stacklevel=1,
            )
        return errors


class DisCoTask(Task):
    config_class = DisCoConfig
    model: DisCo

    def __init__(
        self, data: CrossSplit, config: DisCoConfig, seed: int, device: torch.device
    ) -> None:
        self.config = config
        graphs, overlap = [domain.train for domain in data.domains], data.overlap()
        self.model = DisCo(graphs[0], graphs[1], overlap, config).to(device)
        self._aim_at(
            [
                ColdTarget(data.direction(side), source, data.domains[side], seed, device)
                for side, source in enumerate(reversed(data.domains))
            ]
        )
        self._one_pass = math.ceil(max(graph.num_edges for graph in graphs) / config.batch_size)

    @functools.cached_property
    def samplers(self) -> list[EdgeSampler]:
        """For each domain in turn: all of its users, and the overlapping ones."""
        graphs = [target.domain.train.to(target.device) for target in self.targets]
        return [
            EdgeSampler(part)
            for graph, ids in zip(graphs, self.model.overlap.T, strict=True)
            for part in (graph, graph.select(ids))
        ]

    @property
    def steps_per_epoch(self) -> int:
        return self.config.batches_per_epoch or self._one_pass

    @staticmethod
    def peak_bytes(data: CrossSplit, config: DisCoConfig) -> float:
        batch_rows = 10 * config.batch_size * (2 + config.negatives)
        tables, walks = 8 + 3 * config.layers, 4 * (config.intents + 3) * config.contrast_users**2
        weights = 2 * 48 * (config.layers + 1) * config.dim**2
        return (
            walks
            + weights
            + sum(_peak_bytes(d, config.dim, tables, 50, batch_rows) for d in data.domains)
        )

    def _batch(self, everyone: EdgeSampler, overlapping: EdgeSampler) -> DomainBatch:
        config, drawn = self.config, []
        for sampler in (everyone, overlapping):
            users, items = sampler.by_edge(config.batch_size)
            drawn += [users, sampler.with_negatives(users, items, config.negatives)]
        drawn += [
            sampler.distinct_users(config.contrast_users) for sampler in (everyone, overlapping)
        ]
        return DomainBatch(*drawn)

    def batches(self) -> Iterator[tuple[DomainBatch, ...]]:
        for _ in range(self.steps_per_epoch):
            yield self._batch(*self.samplers[:2]), self._batch(*self.samplers[2:])

    def after_step(self) -> None:
        self.model.after_step()

    def tables(self) -> list[dict[str, Tensor]]:
        return [
            {"users": t.users, "items": t.items, "queries": t.decoded}
            for t in self.model.embeddings()
        ]

    def validate(self) -> Record:
        diagonal = self.model.walk_diagonal(*next(self.batches())).item()
        return super().validate() | {"walk_diagonal": diagonal}


def _peak_bytes(data: Split, dim: int, tables: int, edge_bytes: int, batch_rows: int) -> float:
    return (
        4.0 * dim * (tables * sum(data.train.shape) + batch_rows)
        + edge_bytes * data.train.num_edges
    )


TASKS: dict[str, type[Task]] = {"dccf": DCCFTask, "disco": DisCoTask, "lightgcn": LightGCNTask}
