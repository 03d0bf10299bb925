"""Run by torchrun: data that is read, judged and stored in shares, against one process's."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.common.errors import DataError, Notice
from disen_ops.common.team import ALONE, Team
from disen_ops.data.division import divided
from disen_ops.data.loading import load_data
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import domains_of, graphs_of, problems_of
from disen_ops.evaluation import comparison, protocols
from disen_ops.graph import spread
from disen_ops.graph.axes import WHOLE
from disen_ops.graph.share import moved
from disen_ops.models import Embeddings
from disen_ops.runs import saving
from disen_ops.runs.run_folder import RunFolder
from disen_ops.runs.stored_data import StoredData
from disen_ops.scoring import products
from disen_ops.serving.recommender import Recommender
from disen_ops.training import distributed
from disen_ops.training.run import all_scorers
from tests.samples import BOOKS, FILMS, shop

CPU, RANDOM = torch.device("cpu"), np.random.default_rng(0)
SHOP, OTHER_SHOP = shop(users=150), shop(1, users=120)
RATED = FILMS.assign(
    rating=RANDOM.integers(-1, 6, len(FILMS)), plays=RANDOM.integers(1, 8, len(FILMS)) ** 3
)
DATES = pd.to_datetime(SHOP.time, unit="s").dt.strftime("%d/%m/%Y %H:%M")
TOTAL = pd.DataFrame({"user": ["Total"], "item": [""]})


def with_value(table, column, rows, value):
    return table.assign(**{column: table[column].mask(table.index.isin(rows), value)})


READ = [
    ([pd.concat([FILMS, FILMS[:50], TOTAL])], {}),
    ([FILMS], {"split": "leave-one-out", "min_user_interactions": 9, "min_item_interactions": 9}),
    ([FILMS], {"valid_share": 0, "test_share": 0.9}),
    ([FILMS[:4]], {}),  # a rank with no users
    ([RATED], {"weight_column": "plays", "where": "rating!=3"}),
    ([with_value(SHOP, "time", [7, 8], np.nan)], {"min_user_interactions": 18}),
    ([SHOP.assign(time=DATES)], {"split": "latest"}),
    ([SHOP[:40]], {"split": "leave-one-out"}),
    ([FILMS, BOOKS], {}),
    ([SHOP, OTHER_SHOP], {}),
]
REFUSED = [
    ([FILMS.assign(plays=5 - FILMS.index)], {"weight_column": "plays"}),
    ([with_value(SHOP, "time", [11, 12], SHOP.time * 1000)], {}),
    ([SHOP.assign(time=with_value(DATES.to_frame(), "time", [302, 303], SHOP.item).time)], {}),
    ([with_value(FILMS, "item", [14, 15], "[1, " + FILMS.item + "]")], {}),
    ([RATED], {"where": "rating=9"}),
    ([FILMS], {"min_item_interactions": 1000}),
    ([FILMS, BOOKS.assign(user="x" + BOOKS.user)], {}),
]


def read(tables, options, team):
    return load_data(*tables, options=DataOptions(**options), team=team)


def contents(data):
    stored = StoredData.of(data)
    tensors = {name: spread.whole_of(tensor) for name, tensor in stored.tensors.items()}
    for name in [name for name in tensors if name.endswith("rejected/users")]:  # in any order
        items = tensors.pop(name.replace("users", "items"))
        tensors[name] = (tensors[name] * 10**6 + items).sort().values
    return stored.text, {name: tensor.tolist() for name, tensor in tensors.items()}


def check_reading(team):
    for case in READ:
        share, whole = (read(*case, each) for each in (team, ALONE))
        for part, every in zip(domains_of(share), domains_of(whole), strict=True):
            assert team.sum(len(part.user_ids)) == len(every.user_ids), case
        if not case[0][1:]:
            share, whole = share.with_validation(0), whole.with_validation(0)
        assert share.summary() == whole.summary(), case
        assert contents(share) == contents(whole) == contents(divided(share, ALONE)), case
        trained = moved(graphs_of(divided(share, team))[0], WHOLE)
        torch.testing.assert_close(trained.weight, graphs_of(whole)[0].weight)
    for case in REFUSED:
        with pytest.raises(DataError) as alone:
            read(*case, ALONE)
        with pytest.raises(DataError) as together:
            read(*case, team)
        assert str(together.value) == str(alone.value)
    with pytest.raises(ValueError, match="ranks 0 and 2 differ in their data"):
        read([with_value(FILMS, "item", [0] * (team.rank == 2), "another")], {}, team)


def judged(data, tables, name):
    """All that an ending chooses and reports for these tables."""
    own = [
        Embeddings(p.domain.axis.cut(t.users), t.items, p.source.axis.cut(t.factors()[0]))
        for p, t in zip(problems_of(data, CPU), tables, strict=True)
    ]
    scorers = all_scorers(data, own, None, CPU)[0]
    figures = {"valid": comparison.validated(scorers, 0, baselines=True)}
    figures["again"] = comparison.validated_with_repeats(scorers, 0)
    figures["test"] = comparison.tested(scorers, 0, baselines=True)
    by_name = {
        (part, scorer, metric): [value, *(bounds.get(metric) or ())]
        for part, scored in figures.items()
        for scorer, (values, bounds) in scored.items()
        for metric, value in values.items()
    }
    assert by_name, name
    return by_name, scorers


def check_the_ending(team):
    cases = {
        "plain": ([FILMS], {}),
        "timed": ([SHOP], {}),
        "cold": ([FILMS, BOOKS], {"cold_share": 0.5}),
        "cold and timed": ([SHOP, OTHER_SHOP], {}),
    }
    for name, case in cases.items():
        whole = read(*case, ALONE)
        run = disen_ops.fit(whole, dim=8, epochs=1, compare=False, refit=False, alone=True)
        expected, one = judged(whole, run.tables, name)
        found, part = judged(divided(whole, team), run.tables, name)
        for key, values in expected.items():
            is_fitted = key[1] == "blend" and "timed" in name
            assert found[key] == pytest.approx(values, abs=5e-3 if is_fitted else 1e-12), (
                name,
                key,
            )
        assert part.chosen["walk"] == one.chosen["walk"]
        torch.testing.assert_close(part.neighbours.dense(), one.neighbours.dense())
        torch.testing.assert_close(
            part.chosen.get("weights"), one.chosen.get("weights"), atol=1e-3, rtol=0
        )


def check_a_rank_with_nobody_to_judge(team):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocols.Judge, "sample_size", lambda _: 2)
        patch.setattr("disen_ops.evaluation.blending.FEWEST_USERS", 1)
        patch.setattr("disen_ops.evaluation.blending._MOST_USERS", 2)
        patch.setattr("disen_ops.evaluation.blending._FITTED_USERS", 2)
        for tables in ([FILMS], [SHOP], [FILMS, BOOKS]):
            run = disen_ops.fit(*tables, dim=8, epochs=1, validation_users=2, refit=False)
            assert run.metrics["selection"][0]["test_users"] <= 2 < team.size


def check_runs(team, folder):
    for name, tables in {"rated": [RATED], "timed": [SHOP], "two": [FILMS, BOOKS]}.items():
        run = disen_ops.fit(*tables, dim=8, epochs=1, out=folder / name)
        team.gathered("it is written")
        loaded = disen_ops.load(folder / name)
        assert loaded.metrics == run.metrics
        assert loaded.evaluate() == run.evaluate()
        stored = run.metrics["test"]
        for domain, figures in (stored if tables[1:] else {"": stored}).items():
            again = loaded.evaluate(using="model")
            assert again.get(domain, again) == pytest.approx(figures, abs=1e-12)
        torch.testing.assert_close(
            loaded.model.state_dict(), run.model.state_dict(), rtol=0, atol=0
        )
        share = saving.read(Recommender, RunFolder(folder / name), None, CPU, team)
        users = share.problems[-1].split.axis
        assert team.sum(len(share.tables[-1].factors()[0])) == len(run.tables[-1].factors()[0])
        for how in ({}, {"using": "walk"}, {"repeats": True}):
            found, expected = share.recommend(**how).joined(users), loaded.recommend(**how)
            assert (found.users, found.sources) == (expected.users, expected.sources)
            np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-4, atol=1e-5)
            assert (found.items == expected.items).mean() > 0.99  # near ties may fall otherwise
        assert loaded.recommend() == run.recommend()


if __name__ == "__main__":
    warnings.simplefilter("ignore", Notice)
    spread._BLOCK_ROWS, spread._BLOCK_BYTES, products._BLOCK_EDGES = 1024, 2**13, 500
    with distributed.joined("cpu"):
        everyone = Team.of_job()
        check_reading(everyone)
        check_the_ending(everyone)
        check_a_rank_with_nobody_to_judge(everyone)
        check_runs(everyone, Path(sys.argv[1]))
