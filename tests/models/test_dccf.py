import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.rivals.authors_dccf import PLAIN_TORCH_SPARSE, AuthorsDCCF
from disen_ops import Graph
from disen_ops.compat import torch_sparse
from disen_ops.models import DCCF, DCCFConfig

with np.load(Path(__file__).with_name("dccf_golden.npz")) as file:
    GOLDEN = {name: torch.from_numpy(array) for name, array in file.items()}
GRAPH = Graph.from_edges(GOLDEN["rows"], GOLDEN["cols"], GOLDEN["shape"].tolist())
BATCH = [GOLDEN[name] for name in ("users", "positives", "negatives")]


def group(prefix):
    return {
        name.removeprefix(prefix): value
        for name, value in GOLDEN.items()
        if name.startswith(prefix)
    }


def loaded(model):
    model.load_state_dict(group("param/"))
    return model


def assert_near(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].cpu() - value).abs().max() <= 1e-4 * value.abs().max(), name


def assert_golden(model, loss, device="cpu"):
    terms = loss(*(ids.to(device) for ids in BATCH))
    sum(terms.values()).backward()
    assert_near(terms, group("loss/"))
    assert_near({name: p.grad for name, p in model.named_parameters()}, group("grad/"))


def test_matches_the_authors_code(device):
    model = loaded(DCCF(GRAPH, DCCFConfig.paper())).to(device)
    assert_golden(model, model.loss, device)
    names = "user_embeddings", "item_embeddings"
    assert_near(dict(zip(names, model.embeddings(), strict=True)), {n: GOLDEN[n] for n in names})


def test_compiles_whole():
    model = loaded(DCCF(GRAPH, DCCFConfig.paper()))
    assert_golden(model, torch.compile(model, fullgraph=True, backend="aot_eager"))


def test_under_autocast_and_checkpointing(monkeypatch):
    # 16-bit products have their own tests.
    monkeypatch.setattr("disen_ops.backends.kernels.reduces_precision", lambda _: False)
    model = loaded(DCCF(GRAPH, DCCFConfig.paper()))
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
    assert_golden(model, torch.autocast("cpu", torch.bfloat16)(checkpointed))


@pytest.mark.parametrize("sparse", [torch_sparse, PLAIN_TORCH_SPARSE], ids=["stand-in", "plain"])
def test_the_paper_style_rival_matches_too(sparse):
    model = loaded(AuthorsDCCF(GRAPH, sparse))
    assert_golden(model, model)


def test_interactions_count_as_one():
    heavy = GRAPH.with_weight(torch.rand(GRAPH.num_edges) + 1)
    model = loaded(DCCF(heavy, DCCFConfig.paper()))
    assert_golden(model, model.loss)


def test_rlmrec_penalises_every_parameter():
    model = DCCF(GRAPH)
    terms = model.loss(*BATCH)
    squares = sum(p.square().sum() for p in model.parameters())
    torch.testing.assert_close(terms["embedding"] + terms["prototype"], 1e-4 * squares)


@pytest.mark.parametrize(
    ("switch", "views", "contrasted"),
    [
        ("disentangle", {"z", "h_z"}, 1),
        ("local_mask", {"z", "r", "h_r"}, 2),
        ("intent_mask", {"z", "r", "h_z"}, 2),
        ("contrast_intents", {"z", "r", "h_z", "h_r"}, 2),
        ("contrast_masks", {"z", "r", "h_z", "h_r"}, 1),
    ],
)
def test_ablations(switch, views, contrasted):
    # At a huge temperature, each contrast is the log of its number of rows.
    model = DCCF(GRAPH, DCCFConfig(temperature=1e6, contrast_weight=1, layers=1, **{switch: False}))
    assert set(model.encode()[1][0]) == views
    one = sum(np.log(len(ids.unique())) for ids in BATCH[:2])
    assert model.loss(*BATCH)["contrastive"].item() == pytest.approx(contrasted * one, rel=1e-5)


def test_isolated_nodes_in_a_batch():
    graph = Graph.from_edges([0, 1, 1], [0, 0, 1], (3, 3))
    model = DCCF(graph)
    sum(model.loss(*torch.tensor([[0, 2], [0, 2], [1, 1]])).values()).backward()
    assert all(p.grad.abs().max() < 100 for p in model.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dimm": 3}, "did you mean dim"),
        ({"dim": "0"}, "dim must be a whole number from 1 up, not 0"),
        ({"dim": "3.5"}, "whole number"),
        ({"temperature": "nan"}, "temperature must be a number"),
        ({"init": "zeros"}, "one of uniform, normal"),
        ({"local_mask": "maybe"}, "true or false"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(ValueError, match=message):
        DCCFConfig().updated(changes)
