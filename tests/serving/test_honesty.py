"""What a run shows says whose it is, and what it leaves out or changes is counted."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.common.errors import Notice
from disen_ops.serving.results import csv_field
from tests.samples import FILMS

QUICK = {"model": "lightgcn", "dim": 8, "epochs": 1, "score_temperature": 0.2}
RATED = pd.DataFrame({"user": ["ann", "ann", "bo", "bo", "bo", "cy"]}).assign(
    item=["tea", "oats", "tea", "oats", "rice", "tea"]
)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return disen_ops.fit(FILMS, preset="rlmrec", dim=8, epochs=0, refit=False, out=folder)


def items_of(found):
    return [row.item for row in found]


@pytest.mark.parametrize(
    ("ratings", "options"),
    [([5, 1, 5, 5, 4, 1], {"min_rating": 4}), ([1, -1, 1, 1, 1, -1], {}), ([1, 0, 1, 1, 1, 0], {})],
)
def test_what_a_user_rated_or_disliked_is_never_offered(ratings, options, tmp_path):
    disen_ops.fit(RATED.assign(rating=ratings), out=tmp_path, **QUICK, **options)
    run = disen_ops.load(tmp_path)
    for using in (None, "model", "walk", "blend", "popularity"):
        assert items_of(run.recommend("ann", using=using)) == ["rice"]
        assert sorted(items_of(run.recommend("cy", using=using))) == ["oats", "rice"]
    dislike = pd.DataFrame({"user": ["ann"], "item": "rice", "rating": min(ratings)})
    updated = run.update(dislike, tmp_path, overwrite=True)
    assert not updated.recommend("ann")
    assert not disen_ops.load(tmp_path).recommend("ann")


def test_figures_name_their_scorer(untrained):
    served, own = untrained.evaluate(), untrained.evaluate(using="model")
    assert served.scorer == untrained.recommend("108").sources[0] != "dccf" == own.scorer
    assert str(served).startswith(served.scorer)
    assert json.loads(json.dumps(own)) == own == untrained.metrics["test"]


def test_popularity_gives_no_reason_from_the_history(cli, untrained):
    untrained.save("run")
    item = untrained.recommend("108")[0].item
    assert untrained.explain("108", item).scorer == untrained.evaluate().scorer
    popular = disen_ops.load("run")
    popular.scorers[0].chosen["serves"] = "popularity"
    popular.save("popular")
    assert (popular.explain("108", item), popular.explain("108", item).scorer) == ([], "popularity")
    _, out, err = cli("explain", "popular", "--user", "108", "--item", item)
    assert (out, "by their popularity" in err) == ("item,share\n", True)


def test_a_small_catalogue_is_judged_by_a_figure_that_can_differ():
    random = np.random.default_rng(0)
    users = np.arange(400).repeat(4)
    events = pd.DataFrame({"user": users, "item": users % 3 * 6 + random.integers(6, size=1600)})
    run = disen_ops.fit(
        events, preset="rlmrec", dim=8, epochs=4, learning_rate=0.002, batch_size=128
    )
    assert {record["valid"]["recall@20"] for record in run.history} == {1}
    assert run.metrics["best_epoch"] > 1
    scorers = ("model", "walk", "blend", "popularity")
    best = max(run.evaluate("valid", using=name)["ndcg@20"] for name in scorers)
    assert run.evaluate("valid")["ndcg@20"] == best


def test_a_filter_may_be_a_column_but_not_pairs(untrained):
    first, second = items_of(untrained.recommend("108", 2))
    for column in (pd.DataFrame({"item": [first]}), np.array([[first]])):
        assert items_of(untrained.recommend("108", 1, exclude=column)) == [second]
    assert untrained.recommend(pd.DataFrame({"user": ["108"]})).users == ["108"]
    for pairs in ([("108", first)], pd.DataFrame({"user": ["108"], "item": first})):
        with pytest.raises(ValueError, match="id"):
            untrained.recommend("108", exclude=pairs)


def test_files_of_ids_are_read_as_meant(cli, untrained):
    untrained.save("run")
    first, second = [item for item in items_of(untrained.recommend("108")) if "/" in item][:2]
    Path("only.csv").write_text(f"{first}\n{second}\n")
    Path("quoted.csv").write_text(f'"item"\n"{first}"\n')
    Path("pairs.csv").write_text(f"108,{first}\n")
    ask = "recommend", "run", "--user", "108", "--items", "only.csv", "--exclude"
    assert [row.split(",")[2] for row in cli(*ask, "quoted.csv")[1].split()[1:]] == [second]
    assert cli(*ask, "pairs.csv")[0].startswith("error: ")


def test_items_that_the_user_has_had_are_counted(cli, untrained):
    untrained.save("run")
    had = [item for item in FILMS.item[FILMS.user == "user5"] if item.startswith("film")]
    Path("had.txt").write_text("\n".join(had))
    _, out, err = cli("recommend", "run", "--user", "user5", "--items", "had.txt")
    assert out == "user,rank,item,score\n"
    assert f"had or rated them already: {len(had)}" in err


def test_ids_that_a_csv_changes_are_counted(cli, untrained):
    harmless = ["-5", "+1.5", "-.5", "-1e5", "-", "a=b"]
    assert [*map(csv_field, harmless)] == harmless
    assert [csv_field(text)[0] for text in ("-5+a", "+Qx/", "=1", "@x")] == ["'"] * 4
    with pytest.warns(Notice, match="CSV: 1, such as '=1\\+1'. The jsonl format"):
        untrained.recommend("=1+1", items=[]).write_csv(io.StringIO())
    untrained.save("run")
    assert "jsonl" in cli("recommend", "run", "--user", "=1+1")[2]


def test_an_export_says_that_it_is_not_what_is_served(untrained, tmp_path):
    figure = untrained.metrics["test"]["recall@20"]
    with pytest.warns(Notice, match=f"is served: the model's test recall@20 is {figure:.4f}"):
        untrained.export(tmp_path, "npz")
    (about,) = json.loads((tmp_path / "about.json").read_text())["domains"]
    assert (about["served"], about["test"]["recall@20"]) == (untrained.evaluate().scorer, figure)


@pytest.mark.parametrize("kind", ["one row", "one user", "pareto"])
def test_no_weight_takes_the_loss(kind):
    def recall(weights):
        settings = QUICK | {"dim": 32, "epochs": 4, "compare": False, "refit": False}
        run = disen_ops.fit(FILMS.assign(n=weights), weight_column="n", **settings)
        return run.metrics["test"]["recall@20"]

    weights = {
        "one row": np.where(np.arange(len(FILMS)) == 102, 1e9, 1),
        "one user": np.where(FILMS.user == "user5", 1e7, 1),
        "pareto": 1 + np.random.default_rng(0).pareto(0.5, len(FILMS)),
    }
    assert recall(weights[kind]) > 0.85 * recall(1)


def test_new_users_with_items_of_their_own_are_unrelated():
    run = disen_ops.fit(FILMS, dim=64, epochs=2, score_temperature=0.2, compare=False)
    names = [f"new{n}" for n in range(8)]
    updated = run.update(pd.DataFrame({"user": names, "item": names}))
    users = torch.from_numpy(updated.embeddings()["users"].vectors[-8:, :-1])
    assert (users @ users.T).fill_diagonal_(0).max() < 0.7
    assert sum(item in names for item in items_of(updated.recommend(names, 7))) < 12


def test_as_many_users_and_items_as_the_width():
    users = np.arange(24).repeat(4)
    events = pd.DataFrame({"user": users, "item": (users + np.tile(range(4), 24)) % 24})
    run = disen_ops.fit(events, dim=24, epochs=1)
    updated = run.update(pd.DataFrame({"user": ["new"], "item": [3]}))
    before, after = (each.tables[0].items for each in (run, updated))
    assert torch.cosine_similarity(before, after).mean() > 0.7


def test_a_stale_run_never_erases_an_update(tmp_path):
    def events(user):
        return pd.DataFrame({"user": [user], "item": FILMS.item[5]})

    stale = disen_ops.fit(FILMS, out=tmp_path, compare=False, **QUICK)
    latest = disen_ops.load(tmp_path).update(events("a"), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="has changed since this run was loaded"):
        stale.update(events("b")).update(events("c"), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="has changed since this run was loaded"):
        stale.update(events("b")).save(tmp_path, overwrite=True)
    latest.update(events("b")).update(events("c"), tmp_path, overwrite=True)
    assert disen_ops.load(tmp_path).learned.user_ids[-3:] == ["a", "b", "c"]
