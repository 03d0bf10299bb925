"""Run by torchrun: one step of each model on the ranks, against the same step in one process."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import disen_ops
from disen_ops import Graph, info_nce, propagate
from disen_ops.data.loading import load_domains, load_split
from disen_ops.models import MODELS
from disen_ops.models.base import tables_of
from disen_ops.nn import GraphHolder
from disen_ops.training import distributed, sharding
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer
from tests.samples import BOOKS, FILMS

CPU = torch.device("cpu")
CASES = [
    ("dccf", "rlmrec", {"batch_size": 300}),
    ("dccf", "paper", {"batch_size": 2}),  # fewer anchors than three ranks
    ("dccf", "paper", {"batch_size": 300, "contrast_method": "moments"}),
    ("lightgcn", "bpr", {"batch_size": 300}),
    *((model, "default", {}) for model in ("dccf", "lightgcn", "disco")),
    ("disco", "sampled", {"batch_size": 200, "contrast_users": 30}),
    ("disco", "sampled", {"batch_size": 1, "contrast_users": 2, "layers": 1}),  # only some rows
]


def trainer_for(model, preset, changes):
    config = MODELS[model].config_class.preset(preset, dim=12, **changes)
    data = load_domains(FILMS, BOOKS) if model == "disco" else load_split(FILMS)
    still = dataclasses.replace(config, learning_rate=0)
    return Trainer(built(MODELS[model], data, config, 0, CPU), data, still, 0)


def outcome(trainer):
    model, batches = trainer.model, trainer.batches
    with trainer.stream.seeded(1):
        batch = next(iter(batches))
        losses = trainer.step(batch)
        with torch.no_grad():
            figures = trainer.validation(tables_of(model)) | model.diagnostics(batches)
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return batch, losses, grads, figures


def edges_held(trainer):
    graphs = [m.graph for m in trainer.model.modules() if isinstance(m, GraphHolder)]
    samplers = getattr(trainer.batches, "samplers", ())
    columns = [c for s in samplers for c in (s.items, s.negatives.keys)]
    edges = [getattr(graph, "own", graph).num_edges for graph in graphs]
    return torch.tensor(edges + [len(c.values) for c in columns])


def check_models():
    for case in CASES:
        whole, part = trainer_for(*case), trainer_for(*case)
        batch, losses, grads, figures = outcome(whole)
        distributed.keep_share(part)
        found = outcome(part)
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
        found = propagate(sharding.Shard(graph), x, rows=rows)
        grads = [torch.autograd.grad(out.square().sum(), x)[0] for out in (found, expected)]
        sharding.average(grads[:1])
        torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


def check_that_a_share_is_right_or_refuses():
    interactions = load_split(FILMS).train
    graph = interactions.bipartite().normalized()
    share, x = sharding.Shard(graph), torch.arange(graph.shape[0] * 2.0).view(-1, 2)
    for found in (propagate(share.T, x), share @ x, torch.sparse.mm(share, x)):
        torch.testing.assert_close(found, graph @ x)
    assert share.degrees().equal(graph.degrees())
    for call in (
        lambda: sharding.Shard(interactions).T,
        lambda: share.edges(),
        lambda: share.normalized("row"),
        lambda: propagate(share, x, graph.weight),
    ):
        with pytest.raises(ValueError, match="needs the whole graph"):
            call()


def check_that_a_callback_gets_whole_results():
    x, losses = torch.arange(40.0).view(10, 4).sin(), []
    settings = {"preset": "rlmrec", "dim": 4, "epochs": 1, "compare": False}
    run = disen_ops.fit(
        FILMS, callback=lambda _: losses.append(info_nce(x, x, temperature=1)), **settings
    )
    assert losses == [info_nce(x, x, temperature=1)]
    one = disen_ops.fit(FILMS, alone=True, **settings)
    torch.testing.assert_close(run.model.state_dict(), one.model.state_dict(), rtol=0, atol=1e-4)


def check_that_routing_keeps_its_whole_graph():
    run, one = (disen_ops.fit(FILMS, model="dgcf", dim=8, epochs=1, alone=a) for a in (False, True))
    assert run.history[0]["loss"] == pytest.approx(one.history[0]["loss"], rel=1e-5)


if __name__ == "__main__":
    with distributed.joined("cpu"):
        check_models()
        check_a_hub_that_leaves_ranks_no_rows()
        check_that_a_share_is_right_or_refuses()
        check_that_a_callback_gets_whole_results()
        check_that_routing_keeps_its_whole_graph()
        try:
            distributed.require_agreement(settings=1, data=dist.get_rank() == 1)
        except ValueError as error:
            print(error)
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
