"""Run by torchrun: what the ranks compute together, against the same in one process."""

import dataclasses
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import disen_ops
from disen_ops import Graph, edge_softmax, info_nce, intent_aggregate, masked_propagate, propagate
from disen_ops.common import ranks
from disen_ops.common.errors import Notice
from disen_ops.common.team import Team
from disen_ops.data.batches import DomainBatch
from disen_ops.data.division import divided
from disen_ops.data.loading import load_domains, load_split
from disen_ops.data.problem import domains_of, problems_of
from disen_ops.graph.axes import SharedAxis
from disen_ops.graph.share import moved
from disen_ops.graph.spread import whole_of
from disen_ops.models import MODELS, LightGCN
from disen_ops.models.base import tables_of
from disen_ops.nn import IntentRouting
from disen_ops.ops.masked_encoder import has_kernel, masked_encoder
from disen_ops.runs import shards
from disen_ops.runs.run_folder import RunFolder
from disen_ops.training import building, distributed
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer
from tests.samples import BOOKS, FILMS, shop

CPU = torch.device("cpu")
ONE, TWO = load_split(FILMS), load_domains(FILMS, BOOKS)
NO_DRAWS = {"contrast_weight": 0, "decoder_noise": 0, "dropout": 0}
CASES = [
    ("dccf", "default", {}),
    ("dccf", "default", {"layers": 3, "batch_size": 2}),  # a rank with no rows to contrast
    ("dccf", "default", {"local_mask": False, "intent_mask": False}),  # not the fused encoder
    ("dccf", "rlmrec", {}),
    ("dccf", "rlmrec", {"disentangle": False}),
    ("dccf", "paper", {}),
    ("dccf", "paper", {"contrast_method": "moments"}),
    ("lightgcn", "default", {}),
    ("lightgcn", "bpr", {}),
    ("dgcf", "default", {"layers": 2, "independence_weight": 0}),
    ("disco", "default", NO_DRAWS),
    ("disco", "sampled", NO_DRAWS),
]


def assert_near(found, expected, case=None, share=2e-5):
    assert (found - expected).norm() <= share * expected.norm(), case


def joined(trainer, name, held):
    return whole_of(trainer.layout.spread(name, held))


def whole_state(trainer):
    return {name: joined(trainer, name, t) for name, t in trainer.model.state_dict().items()}


def trainers(model, preset, changes):
    """One process's and this rank's. They compute gradients, and do not move."""
    kind, data = MODELS[model], TWO if model == "disco" else ONE
    config = kind.config_class.preset(preset, dim=16, **changes)
    still, share = dataclasses.replace(config, learning_rate=0), divided(data, Team.of_job())
    whole = Trainer(built(kind, data, config, 0, CPU), data, still, 0)
    part = Trainer(built(kind, share, config, 0, CPU), share, still, 0)
    for name, value in whole_state(part).items():
        assert_near(value, whole.model.state_dict()[name], (model, name), 1e-3)
    part.layout.take(part.model, whole.model)
    for trainer in (whole, part):
        for module in trainer.model.modules():
            if getattr(module, "reads_every_row", False):
                module.size = 512  # one group, so that the softmax draws nothing
    return whole, part


def same_batches(whole, part):
    """One for each, such that the ranks' together are the one process's."""
    with whole.stream.seeded(1):
        batch = next(iter(whole.batches))
    with part.stream.seeded(1):
        own = next(iter(part.batches))
    axes = [domain.axis for domain in domains_of(part.data)]
    if isinstance(own[0], DomainBatch):
        pairs = TWO.overlap()[:, 0].contiguous(), axes[0].own[part.model.overlap[:, 0]]
        return own, tuple(
            DomainBatch(
                *map(ranks.joined, (users.own[mine.users], mine.items)),
                *map(ranks.joined, (torch.searchsorted(*pairs)[mine.pairs], mine.pair_items)),
                *theirs[4:],
            )
            for mine, theirs, users in zip(own, batch, axes, strict=True)
        )
    if len(own) == 2:
        return own, batch
    count = dist.get_world_size()
    positives = own[1] % 40 * count + dist.get_rank()  # an item of two ranks would count twice
    own = tuple(ids[:200] for ids in (own[0], positives, own[2]))  # as many on each
    return own, tuple(map(ranks.joined, (axes[0].own[own[0]], *own[1:])))


def check_models():
    for case in CASES:
        whole, part = trainers(*case)
        own, batch = same_batches(whole, part)
        torch.testing.assert_close(part.step(own), whole.step(batch), rtol=1e-5, atol=1e-8)
        for name, parameter in whole.model.named_parameters():
            found = part.model.get_parameter(name).grad
            assert (found is None) == (parameter.grad is None)
            if found is not None:
                assert_near(joined(part, name, found), parameter.grad, (case, name))
        sides = problems_of(part.data, CPU), tables_of(part.model), tables_of(whole.model)
        for problem, found, tables in zip(*sides, strict=True):
            torch.testing.assert_close(problem.domain.axis.joined(found.users), tables.users)
            torch.testing.assert_close(found.items, tables.items)
            ranked = problem.source.axis.joined(found.factors()[0])
            torch.testing.assert_close(ranked, tables.factors()[0])
        assert len(part.batches) == len(whole.batches) == sum(1 for _ in part.batches)
        for held, every in zip(*map(domains_of, (part.data, whole.data)), strict=True):
            assert (
                abs(held.train.num_edges * dist.get_world_size() / every.train.num_edges - 1) < 0.1
            )


def check_the_encoder_in_16_bits():
    dense = torch.rand(120, 80, generator=torch.Generator().manual_seed(0)) < 0.6
    whole = Graph.from_torch(dense.float())  # enough edges a row for the 16-bit copy to pay
    share = moved(
        whole, SharedAxis(torch.arange(dist.get_rank(), 120, dist.get_world_size()), 120, 0)
    )
    x = torch.randn(200, 64, generator=torch.Generator().manual_seed(1))
    graph, part = (each.bipartite().normalized() for each in (whole, share))
    nodes, found = part.axes[0], []
    for each, table, sizes in ((graph, x, whole.shape), (part, x[nodes.places], share.shape)):
        with torch.autocast("cpu", torch.bfloat16):
            out = masked_encoder(each, table.requires_grad_().split(sizes), (), 2)[0]
        each.axes[0].total(lambda rows: rows.square().sum(), out).backward()
        each.axes[0].average(table.grad)
        found.append(torch.cat([out, table.grad], dim=1))
    assert_near(found[1], found[0][nodes.places], share=1e-3)


def check_that_a_share_is_right_or_refuses():
    interactions = divided(ONE, Team.of_job()).train
    graph, share = (each.bipartite().normalized() for each in (ONE.train, interactions))
    nodes, items = share.axes[0], torch.tensor([-1, -3, -1])
    x = torch.randn(graph.shape[0], 4, generator=torch.Generator().manual_seed(0))
    w = x[:8].view(2, 4, 4)
    for op in (
        lambda g, x: propagate(g.T, x),
        lambda g, x: torch.sparse.mm(g.normalized("row"), x),
        lambda g, x: masked_propagate(g, x.sin(), x),
        lambda g, x: intent_aggregate(g, x, w, w),
        lambda g, x: IntentRouting(g, 2)(x),
    ):
        whole, own = x.clone().requires_grad_(), x[nodes.places].requires_grad_()
        expected, found = op(graph, whole), op(share, own)
        expected.square().sum().backward()
        nodes.total(lambda rows: rows.square().sum(), found).backward()
        nodes.average(own.grad)
        assert_near(found, expected[nodes.places])
        assert_near(own.grad, whole.grad[nodes.places])
    assert share.degrees().equal(graph.degrees()[nodes.places])
    assert share.reached(items + share.shape[0]).equal(
        graph.reached(items + graph.shape[0])[nodes.places]
    )
    assert has_kernel(share, x[nodes.places].split(interactions.shape), (), 1, True, False)
    for call in (share.to_scipy, share.to_torch, lambda: edge_softmax(share, share.weight)):
        with pytest.raises(ValueError, match="needs the whole graph"):
            call()


def check_that_a_run_is_one_process_s():
    x, losses = torch.arange(40.0).view(10, 4).sin(), []
    # The shop has enough items for the pilot's softmax to draw groups, so it gets no pilot.
    for data, given in ((FILMS, {}), (shop(), {"model": "lightgcn", "score_temperature": 0.2})):
        settings = {"dim": 16, "epochs": 2, "batches_per_epoch": 2} | given
        run = disen_ops.fit(
            data, callback=lambda _: losses.append(info_nce(x, x, temperature=1)), **settings
        )
        assert losses[-1] == info_nce(x, x, temperature=1)  # a callback is left alone
        one = disen_ops.fit(data, alone=True, **settings)
        assert run.description == one.description
        for found, record in zip(run.history, one.history, strict=True):
            assert found["loss"] == pytest.approx(record["loss"], rel=1e-4)
            assert found["valid"] == pytest.approx(record["valid"], rel=1e-2)
        assert run.metrics["baselines"] == one.metrics["baselines"]
        assert run.metrics["blend"]["test"] == pytest.approx(one.metrics["blend"]["test"], rel=2e-2)
        assert_near(run.tables[0].users, one.tables[0].users, share=1e-2)
        assert_near(run.model.embeddings().users, run.tables[0].users)
        assert torch.equal(run.scorers[0].neighbours.dense(), one.scorers[0].neighbours.dense())


def check_that_disco_ends_as_in_one_process():
    settings = {
        "dim": 16,
        "epochs": 2,
        "batches_per_epoch": 5,
        "compare": False,
        "refit": False,
    } | NO_DRAWS
    run, one = (disen_ops.fit(FILMS, BOOKS, alone=alone, **settings) for alone in (False, True))
    torch.testing.assert_close(run.model.state_dict(), one.model.state_dict(), rtol=0, atol=1e-4)


def check_the_manual_s_model_on_equal_draws():
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    source, names = page.split("```python\n")[1].partition("```")[0], {"__name__": __name__}
    exec(source.replace("SimGCLConfig(Config)", "SimGCLConfig(RecipeConfig)"), names)
    settings = {"model": names["SimGCL"], "dim": 16, "epochs": 1, "noise": 0, "compare": False}
    run, one = (disen_ops.fit(FILMS, alone=alone, **settings) for alone in (False, True))
    assert run.history[0]["loss"] == pytest.approx(one.history[0]["loss"], rel=1e-4)


def check_first_values_that_no_rank_could_hold():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "_SMALL_BYTES", 0)
        patch.setattr(building, "_outline", None)
        for preset in ("default", "rlmrec"):
            run = disen_ops.fit(FILMS, preset=preset, dim=16, epochs=1, compare=False, refit=False)
            assert len(run.model.user_embedding.weight.unique(dim=0)) == len(ONE.user_ids)
            assert_near(run.model.embeddings().items, run.tables[0].items)


class Undeclared(LightGCN):
    node_tables = ()


class OwnSums(LightGCN):
    def encode(self):
        rows, cols = self.adjacency.graph.edges()
        return self.embedding.index_add(0, rows, self.embedding[cols])


def check_models_that_cannot_be_divided():
    settings = {"preset": "bpr", "epochs": 1, "compare": False, "refit": False}
    with pytest.warns(Notice, match="declares no node_tables"):
        run = disen_ops.fit(FILMS, model=Undeclared, **settings)
    one = disen_ops.fit(FILMS, model=Undeclared, alone=True, **settings)
    assert run.history[0]["loss"] == one.history[0]["loss"]
    with pytest.warns(Notice, match="too few users"):
        run = disen_ops.fit(FILMS[FILMS.user.isin(["108", "0108"])], epochs=1)
    assert len(run.recommend(k=1)) == 2
    with pytest.raises(ValueError, match="different embeddings of the items"):
        disen_ops.fit(FILMS, model=OwnSums, **settings)


def check_shards_from_machines_that_do_not_see_the_folder(path):
    _, part = trainers("dccf", "default", {})
    part.step(next(iter(part.batches)))
    rows, folder = part.layout.rows_of(part.names_in_state()), RunFolder(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "_reached", lambda folder: None)
        shards.stage(None if dist.get_rank() else folder, part.state(), [], rows)
    if not dist.get_rank():
        folder.commit()
    dist.barrier()
    own = shards.read(folder.snapshot(), {key: places for key, (places, _) in rows.items()})[0]
    torch.testing.assert_close(own, part.state(), rtol=0, atol=0)
    whole = shards.read(folder.snapshot())[0]
    for name, value in whole_state(part).items():
        assert whole[f"model/{name}"].equal(value)


if __name__ == "__main__":
    warnings.simplefilter("ignore", Notice)
    with distributed.joined("cpu"):
        check_that_a_share_is_right_or_refuses()
        check_the_encoder_in_16_bits()
        check_models()
        check_that_a_run_is_one_process_s()
        check_that_disco_ends_as_in_one_process()
        check_the_manual_s_model_on_equal_draws()
        check_first_values_that_no_rank_could_hold()
        check_models_that_cannot_be_divided()
        check_shards_from_machines_that_do_not_see_the_folder(sys.argv[1])
        try:
            Team.of_job().require_agreement(settings=1, data=dist.get_rank() == 1)
        except ValueError as error:
            print(error)
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
