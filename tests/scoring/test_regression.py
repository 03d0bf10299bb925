import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.scoring.neighbours import Walks
from disen_ops.scoring.regression import regressed


def one_of_each_kind(users):
    """Everyone has the same taste, but never two makes of one thing."""
    generator = torch.Generator().manual_seed(0)
    makes = torch.multinomial(torch.tensor([3.0, 2, 1]), users * 40, True, generator=generator)
    user, kind = (torch.rand(users, 40, generator=generator) < 0.8).nonzero().T
    return pd.DataFrame({"user": user, "item": 3 * kind + makes[: len(kind)]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    return disen_ops.fit(one_of_each_kind(500), out=folder, dim=8, epochs=1, refit=False)


def test_each_column_is_a_ridge_regression_on_the_others(run):
    problem = run.problems[0]
    had = problem.split.train.to_torch().to_dense().double()
    scale = had.sum(dim=0) ** 0.125
    design = had * had.sum(dim=1, keepdim=True) ** -0.25 / scale
    penalty, found = 3 * design.square().sum(dim=0).mean(), regressed(Walks(problem, 200)).dense()
    for item in (0, 57, 119):
        others = design.index_fill(1, torch.tensor([item]), 0)
        gram = others.T @ others + penalty * torch.eye(120)
        expected = torch.linalg.solve(gram, others.T @ design[:, item]) * scale[item] / scale
        torch.testing.assert_close(found[:, item].double(), expected, rtol=2**-7, atol=1e-6)
    cut = regressed(Walks(problem, 9)).dense()
    assert cut.abs().topk(9).values.equal(found.abs().topk(9).values)
    assert cut.count_nonzero() == 120 * 9


def test_the_blend_learns_that_a_substitute_is_not_wanted(run):
    assert run.metrics["selection"][0]["regression"]
    walk, blend = run.metrics["baselines"]["walk"], run.metrics["blend"]
    assert blend["test"]["ndcg@20"] > walk["test"]["ndcg@20"]
    kinds = torch.tensor([int(item) // 3 for item in run.problems[0].split.item_ids])
    are_substitutes = (kinds[:, None] == kinds).fill_diagonal_(False)
    assert run.scorers[0].focused.dense()[are_substitutes].max() < 0


def test_such_a_run_is_stored_explained_and_updated(run, tmp_path):
    loaded = disen_ops.load(run.path)
    for using in ("blend", "walk"):
        assert list(loaded.recommend(using=using)) == list(run.recommend(using=using))
    shares = [reason.share for reason in loaded.explain("7", next(iter(run.recommend("7"))).item)]
    assert min(shares) > 0
    assert sum(shares) == pytest.approx(1)
    updated = loaded.update(pd.DataFrame({"user": ["new"] * 30, "item": range(1, 90, 3)}))
    assert {int(row.item) // 3 for row in updated.recommend("new", k=8)} <= set(range(30, 40))
