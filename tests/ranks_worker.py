"""Run by torchrun: one step of each model on the ranks, against the same step in one process."""

import dataclasses
from pathlib import Path

import torch
import torch.distributed as dist

from disen_ops import Graph, propagate, sharding
from disen_ops.api import ranks
from disen_ops.api.tasks import TASKS
from disen_ops.data.loading import load_domains, load_split
from disen_ops.nn import GraphHolder
from disen_ops.training.trainer import Trainer, seeded

from .test_api import BOOKS, FILMS

CPU = torch.device("cpu")
CASES = [
    ("dccf", "rlmrec", {"batch_size": 300}),
    ("dccf", "paper", {"batch_size": 2}),  # fewer anchors than three ranks
    ("dccf", "paper", {"batch_size": 300, "contrast_method": "moments"}),
    ("lightgcn", None, {"batch_size": 300}),
    ("disco", None, {"batch_size": 200, "contrast_users": 30}),
    ("disco", None, {"batch_size": 1, "contrast_users": 2, "layers": 1}),  # only some rows
]


def task_for(model, preset, changes):
    config = TASKS[model].config_class.preset(preset, dim=12, **changes)
    data = load_domains(FILMS, BOOKS) if model == "disco" else load_split(FILMS)
    with seeded(CPU, 0):
        return TASKS[model](data, config, 0, CPU)


def outcome(task, combine=None):
    trainer = Trainer(task, dataclasses.replace(task.config, learning_rate=0), 0)
    trainer.combine = combine
    with seeded(CPU, 1):
        batch = next(task.batches())
        losses = trainer.step(batch)
        with torch.no_grad():
            figures = task.validate()
    grads = {name: p.grad for name, p in task.model.named_parameters() if p.grad is not None}
    return batch, losses, grads, figures


def edges_held(task):
    graphs = [m.graph for m in task.model.modules() if isinstance(m, GraphHolder)]
    columns = [c for s in task.samplers for c in (s.items, s.negatives.keys)]
    return torch.tensor([g.num_edges for g in graphs] + [len(c.values) for c in columns])


def check_models():
    for case in CASES:
        whole, part = task_for(*case), task_for(*case)
        batch, losses, grads, figures = outcome(whole)
        ranks.keep_share(part)
        with sharding.split_ops():
            found = outcome(part, sharding.average)
        torch.testing.assert_close(found[0], batch, rtol=0, atol=0)
        torch.testing.assert_close(found[1], losses, rtol=1e-5, atol=1e-8)
        assert found[2].keys() == grads.keys()
        for name, grad in grads.items():
            assert (found[2][name] - grad).norm() <= 2e-5 * grad.norm(), (case, name)
        torch.testing.assert_close(found[3], figures, rtol=1e-3, atol=1e-6)
        share = edges_held(part) * dist.get_world_size() / edges_held(whole)
        assert (share - 1).abs().max() < 0.1, (case, share)


def check_a_hub_that_leaves_ranks_no_rows():
    graph = Graph.from_edges([0] * 9 + [9], [*range(9), 4], (10, 10))
    x = torch.arange(20.0).view(10, 2).requires_grad_()
    for rows in (None, torch.tensor([9, 0, 9, 3])):
        expected = propagate(graph, x, rows=rows)
        with sharding.split_ops():
            found = propagate(sharding.Shard.of(graph), x, rows=rows)
        grads = [torch.autograd.grad(out.square().sum(), x)[0] for out in (found, expected)]
        sharding.average(grads[:1])
        torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


if __name__ == "__main__":
    with ranks.joined("cpu"):
        check_models()
        check_a_hub_that_leaves_ranks_no_rows()
        try:
            ranks.require_agreement(settings=1, data=dist.get_rank() == 1)
        except ValueError as error:
            print(error)
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
