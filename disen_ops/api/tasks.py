"""Each model joined to its data: batches for the trainer, and tables for scoring."""

import abc
import math
import statistics
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from disen_ops.api.target import ColdTarget, Target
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
from disen_ops.training.trainer import Record


class Task(abc.ABC):
    config_class: ClassVar[type[Config]]
    model: nn.Module
    targets: list[Target]
    steps_per_epoch: int

    @abc.abstractmethod
    def __init__(self, data: Any, config: Any, seed: int, device: torch.device) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def peak_bytes(data: Any, config: Any) -> float:
        """A low estimate of the memory that training takes, to refuse what cannot fit."""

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
        if len(self.targets) == 1:
            return values[0]
        return {target.name: value for target, value in zip(self.targets, values, strict=True)}

    def validate(self) -> Record:
        if "valid" not in self.held_out_parts():
            return {}
        pairs = zip(self.targets, self.scorers(), strict=True)
        valid = [means(target.ranking("valid")(scorer)) for target, scorer in pairs]
        score = statistics.mean(metrics[self.targets[0].criterion] for metrics in valid)
        return {"valid": self.by_domain(valid), "score": score}


class LightGCNTask(Task):
    config_class: ClassVar[type[Config]] = LightGCNConfig
    model_class: ClassVar[Any] = LightGCN
    model: LightGCN | DCCF

    def __init__(self, data: Split, config: Config, seed: int, device: torch.device) -> None:
        self.config = config
        self.model = self.model_class(data.train, config).to(device)
        self.targets = [Target(data, data, data, seed, device)]
        self.sampler = EdgeSampler(data.train.to(device))
        self.steps_per_epoch = config.batches_per_epoch or math.ceil(
            self.sampler.num_edges / config.batch_size
        )

    @staticmethod
    def peak_bytes(data: Split, config: LightGCNConfig) -> float:
        return _peak_bytes(
            data, config.dim, tables=12, edge_bytes=100, batch_rows=12 * config.batch_size
        )

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.config.batches_per_epoch:
            return self.sampler.one_pass(self.config.batch_size)
        return (self.sampler.by_edge(self.config.batch_size) for _ in range(self.steps_per_epoch))

    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        return (
            (users, items, self.sampler.negatives.sample(users)) for users, items in self.pairs()
        )

    def tables(self) -> list[dict[str, Tensor]]:
        users, items = self.model.embeddings()
        return [{"users": users, "items": items, "queries": users}]


class DCCFTask(LightGCNTask):
    config_class = DCCFConfig
    model_class = DCCF
    model: DCCF
    config: DCCFConfig

    @staticmethod
    def peak_bytes(data: Split, config: Any) -> float:
        tables, edge_bytes = 12 + 8 * config.layers, 100 + 16 * config.layers
        intents: float = 1000 * config.intents * (1 + config.dim / 20)
        return intents + _peak_bytes(data, config.dim, tables, edge_bytes, 12 * config.batch_size)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.config.sampling == "edges":
            return super().pairs()
        return (self.sampler.by_user(self.config.batch_size) for _ in range(self.steps_per_epoch))


class DisCoTask(Task):
    config_class = DisCoConfig
    model: DisCo

    def __init__(
        self, data: CrossSplit, config: DisCoConfig, seed: int, device: torch.device
    ) -> None:
        self.config = config
        graphs, overlap = [domain.train for domain in data.domains], data.overlap()
        self.model = DisCo(graphs[0], graphs[1], overlap, config).to(device)
        self.targets = [
            ColdTarget(
                data.direction(side), data.domains[1 - side], data.domains[side], seed, device
            )
            for side in (0, 1)
        ]
        self.samplers = [
            (EdgeSampler(graph.to(device)), EdgeSampler(graph.select(ids).to(device)))
            for graph, ids in zip(graphs, overlap.T, strict=True)
        ]
        edges = max(graph.num_edges for graph in graphs)
        self.steps_per_epoch = config.batches_per_epoch or math.ceil(edges / config.batch_size)

    @staticmethod
    def peak_bytes(data: CrossSplit, config: DisCoConfig) -> float:
        batch_rows = 10 * config.batch_size * (2 + config.negatives)
        tables, walks = 8 + 3 * config.layers, 4 * (config.intents + 3) * config.contrast_users**2
        weights = 2 * 48 * (config.layers + 1) * config.dim**2
        return (
            walks
            + weights
            + sum(_peak_bytes(d, config.dim, tables, 130, batch_rows) for d in data.domains)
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
            yield tuple(self._batch(*samplers) for samplers in self.samplers)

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
