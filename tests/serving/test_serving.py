"""Serving from all events, updates, filters, similar items and reasons."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops import Graph
from disen_ops.common.errors import RunError
from disen_ops.data.synthetic import planted_split
from disen_ops.report.page import render
from disen_ops.report.titles import read_titles
from tests.processes import python
from tests.samples import BOOKS, FILMS, ONLY_FILMS, TASTE, assert_same_bits, fit

FANS = [f"user{n}" for n in range(3, 300) if TASTE[n, 0] == 3 and f"user{n}" in set(FILMS.user)]
RELEASE = pd.DataFrame({"user": FANS[::2], "item": "premiere"})
QUICK = {"model": "lightgcn", "dim": 8, "epochs": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit("dccf", out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def both():
    reader = pd.DataFrame({"user": "reader", "item": BOOKS.item.unique()[:5]})
    return disen_ops.fit(
        pd.concat([FILMS, ONLY_FILMS]), pd.concat([BOOKS, reader]), dim=16, epochs=3
    )


def items_of(found):
    return [row.item for row in found]


def test_everything_is_learned_after_the_figures_are_read(run):
    plain, loaded = fit("dccf", refit=False), disen_ops.load(run.path)
    assert loaded.learned.train.num_edges == len(FILMS) > plain.learned.train.num_edges
    assert run.metrics | {"learned": None} == plain.metrics | {"learned": None}
    assert loaded.embeddings() == run.embeddings() != plain.embeddings()
    for using in (None, "model", "walk", "blend", "popularity"):
        how = {"cutoffs": [7], "using": using}
        assert loaded.evaluate(**how) == plain.evaluate(**how)


def test_an_item_of_the_last_day_reaches_lists():
    events = pd.concat([FILMS.assign(timestamp=range(len(FILMS))), RELEASE.assign(timestamp=9999)])
    lists = [
        items_of(fit("dccf", data=events, split="time", refit=refit).recommend(FANS[1::2]))
        for refit in (False, None)
    ]
    assert lists[0].count("premiere") < len(FANS) / 20 < len(FANS) / 6 < lists[1].count("premiere")


def test_a_given_test_part_is_never_learned_but_borrowed_validation_is(tmp_path):
    data = planted_split("film", TASTE, 150, 3_000, 5)
    data = dataclasses.replace(data, valid=Graph.from_edges([], [], data.test.shape))
    trained, loaded = disen_ops.fit(data, out=tmp_path, **QUICK), disen_ops.load(tmp_path)
    assert loaded.data.valid.num_edges > 0
    assert torch.equal(loaded.learned.train.cols, data.train.cols)
    for each in (loaded, loaded.update(RELEASE)):
        for part in ("valid", "test"):
            assert each.evaluate(part, using="walk") == trained.metrics["baselines"]["walk"][part]
    with pytest.raises(ValueError, match="has learned its valid part"):
        loaded.evaluate("valid", cutoffs=[5])


def test_evaluate_scores_what_is_served(run):
    assert run.evaluate() == run.evaluate(using=run.recommend("108").sources[0])
    assert run.evaluate(using="walk") != run.evaluate(using="model") == run.metrics["test"]


def test_popularity_is_served_where_tastes_do_not_differ():
    chances = (torch.arange(300.0) + 1).reciprocal().expand(400, -1)
    picks = chances.multinomial(5, generator=torch.Generator().manual_seed(0))
    events = pd.DataFrame({"user": torch.arange(400).repeat_interleave(5), "item": picks.flatten()})
    run = disen_ops.fit(events, **QUICK | {"epochs": 0})
    assert run.recommend(0).sources == ["popularity"]
    assert run.evaluate() == run.metrics["baselines"]["popularity"]["test"]
    assert run.similar(0).sources == ["blend"]


def test_too_few_users_are_said_to_be(cli):
    FILMS[FILMS.user.isin(FANS[:12])].to_csv("few.csv", index=False)
    out = cli("train", "lightgcn", "few.csv", "--out", "run", "--epochs", "1")[1]
    assert "too few to tell" in out
    assert "validated best" not in out
    run = disen_ops.load("run")
    assert set(run.metrics["test_intervals"].values()) == {None}
    assert "too few users to tell" in render(run)


def test_many_users_are_judged_by_one_sample(monkeypatch, tmp_path):
    monkeypatch.setattr("disen_ops.evaluation.protocols.MOST_PAIRS", 0)
    monkeypatch.setattr("disen_ops.evaluation.protocols.ENOUGH_USERS", 100)
    metrics = disen_ops.fit(FILMS, out=tmp_path, **QUICK).metrics
    monkeypatch.undo()
    assert 30 < metrics["selection"][0]["test_users"] <= 100
    assert disen_ops.load(tmp_path).evaluate(using="walk") == metrics["baselines"]["walk"]["test"]


def test_validation_takes_a_sample_only_beside_a_test(run, monkeypatch, tmp_path):
    monkeypatch.setattr("disen_ops.evaluation.comparison.ENOUGH_USERS", 40)
    metrics = disen_ops.fit(FILMS, out=tmp_path, **QUICK).metrics
    untested = disen_ops.fit(FILMS, test_share=0, **QUICK).metrics["selection"][0]
    monkeypatch.undo()
    sampled, whole = metrics["selection"][0], run.metrics["selection"][0]
    assert sampled["valid_users"] == 40 < untested["valid_users"]
    assert sampled["test_users"] == whole["test_users"]
    again = disen_ops.load(tmp_path).evaluate("valid", using="walk")
    assert again == metrics["baselines"]["walk"]["valid"]


@pytest.mark.parametrize("using", ["model", "walk", "blend", "popularity"])
def test_filters_keep_the_order_and_count_what_is_unknown(run, using):
    stock, gone = [*FILMS.item.unique()[:40], "typo"], [*FILMS.item.unique()[30:50], 7]
    for user in ("108", "nobody"):
        whole = items_of(run.recommend(user, 999, using=using))
        found = run.recommend(user, 35, stock, gone, using=using)
        assert items_of(found) == [item for item in whole if item in stock and item not in gone]
        assert found.unknown_items == ("typo", "7")
    assert not run.recommend("108", items=[], using=using)
    assert items_of(run.recommend_new(stock[0], among=stock[:2], using=using)) == stock[1:2]
    with pytest.raises(ValueError, match="the same for every user"):
        run.recommend("108", exclude={"108": gone})


def test_each_user_gets_the_domain_where_it_is_cold(both):
    users = ["reader", "viewer", "nobody", "reader"]
    found = both.recommend(users, 3)
    assert found.domains == ["data_a", "data_b", "data_b", "data_a"]
    assert list(found) == [row for user in users for row in both.recommend(user, 3)]


@pytest.mark.parametrize("using", [None, "model", "walk", "blend"])
def test_similar_items_share_an_intent(run, using):
    popular = FILMS.item[FILMS.item.str.endswith("intent3")].mode()[0]
    found = run.similar(popular, 5, using=using)
    assert (found.users, popular in items_of(found)) == ([popular], False)
    assert sum(item.endswith("intent3") for item in items_of(found)) >= 4
    assert (
        items_of(run.similar(popular, 4, exclude=found[0].item, using=using)) == items_of(found)[1:]
    )
    with pytest.raises(ValueError, match="has no item 'nothing'"):
        run.similar("nothing")


def test_similar_items_in_either_domain(both):
    assert {item[:4] for item in items_of(both.similar("book8/intent3"))} == {"book"}
    assert both.similar("book8/intent3", domain="data_a").domain == "data_a"


@pytest.mark.parametrize("using", [None, "model", "walk", "blend"])
def test_the_reasons_are_the_user_s_items_of_the_same_intent(run, using):
    alike, chance = [], []
    for user in FANS[:30]:
        item, had = run.recommend(user, 1, using=using)[0].item, set(FILMS.item[FILMS.user == user])
        reasons, shares = zip(*run.explain(user, item, using=using), strict=True)
        assert set(reasons) <= had
        assert (sum(shares), list(shares)) == (pytest.approx(1), sorted(shares, reverse=True))
        alike.append(sum(s for r, s in zip(reasons, shares, strict=True) if r[-1] == item[-1]))
        chance.append(sum(each[-1] == item[-1] for each in had) / len(had))
    assert sum(alike) > 1.1 * sum(chance)


def test_reasons_come_from_the_other_domain(both):
    reasons = both.explain("viewer", both.recommend("viewer")[0].item)
    assert (
        {reason.item for reason in reasons} & set(ONLY_FILMS.item) == dict(reasons).keys() != set()
    )
    with pytest.raises(ValueError, match="has no user 'nobody'"):
        both.explain("nobody", "book8/intent3")


def test_an_update_brings_new_users_and_items(run, tmp_path):
    before, events = run.recommend(), pd.concat([RELEASE, ONLY_FILMS])
    updated, loaded = run.update(events, tmp_path / "new"), disen_ops.load(tmp_path / "new")
    assert run.recommend() == before
    assert loaded.recommend() == updated.recommend()
    assert_same_bits(disen_ops.load(run.path).update(events), updated)
    for using in ("model", "walk", "blend"):
        assert items_of(loaded.recommend(FANS[1::2], using=using)).count("premiere") > len(FANS) / 6
    assert "premiere" not in items_of(loaded.recommend(FANS[::2], 999))
    assert sum(item.endswith("intent3") for item in items_of(loaded.recommend("viewer", 5))) >= 3
    assert loaded.evaluate() == run.evaluate()
    assert loaded.metrics["learned"]["updates"][0]["new_users"] == 1
    with pytest.raises(RunError, match="overwrite=True"):
        run.update(events, tmp_path / "new")


def test_resuming_never_forgets_an_update(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    disen_ops.load(folder).update(RELEASE, folder, overwrite=True)
    with pytest.raises(RunError, match="no checkpoint to continue from"):
        fit("dccf", out=folder, resume=True, epochs=9)


def test_an_update_in_place_never_drops_another(tmp_path):
    folder = tmp_path
    first, second = disen_ops.fit(FILMS, out=folder, **QUICK), disen_ops.load(folder)
    first.update(RELEASE, folder, overwrite=True)
    with pytest.raises(RunError, match="has changed since this run was loaded"):
        second.update(ONLY_FILMS, folder, overwrite=True)


def test_an_update_reads_as_the_run_did_and_adds_weights_once(tmp_path):
    def table(events, **columns):
        return events.set_axis(["who", "what"], axis=1).assign(**columns)

    table(FILMS, n=2, kind="buy").to_csv(file := tmp_path / "events.csv", sep="|", index=False)
    options = {
        "user_column": "who",
        "item_column": "what",
        "weight_column": "n",
        "where": "kind=buy",
    }
    run = disen_ops.fit(file, delimiter="|", min_user_interactions=2, **options, **QUICK)
    old = FILMS[FILMS.user == FANS[0]][:1]
    events = pd.concat([table(old, n=3, kind="buy"), table(RELEASE[:2], n=4, kind=["buy", "view"])])
    updated = run.update(events)
    weights = [each.learned.train.weight for each in (run, updated)]
    assert (weights[1].sum() - weights[0].sum(), len(weights[1]) - len(weights[0])) == (7, 1)
    with pytest.warns(UserWarning, match="the last update's"):
        assert_same_bits(updated.update(events), updated)
    with pytest.raises(ValueError, match="no column 'n'"):
        run.update(events.drop(columns="n"))
    assert_same_bits(run.update(events.rename(columns={"n": "m"}), weight_column="m"), updated)


def test_an_update_of_two_domains_links_new_users(both):
    books = pd.DataFrame({"user": ["viewer", "fresh"], "item": "book8/intent3"})
    assert len(both.update(books).learned.shared) == len(both.learned.shared) + 1
    films = ONLY_FILMS.assign(user="other")
    assert both.update((films, books)).recommend(["other", "fresh"]).domains == ["data_b", "data_a"]
    with pytest.raises(ValueError, match="say so with domain="):
        both.update(RELEASE)
    assert both.update(RELEASE, domain="data_a").similar("premiere").domain == "data_a"


def test_an_unfinished_run_reports_but_is_not_updated(tmp_path):
    with pytest.raises(ZeroDivisionError):
        disen_ops.fit(FILMS, out=tmp_path, callback=lambda record: 1 / 0, **QUICK)
    run = disen_ops.load(tmp_path)
    assert "Its training has not finished" in render(run)
    assert run.evaluate() == run.evaluate(using="model")
    with pytest.raises(RunError, match="finish it with resume=True"):
        run.update(RELEASE)


def test_neighbours_that_point_outside_the_catalogue_are_refused(run, tmp_path):
    broken = disen_ops.load(run.path)
    broken.neighbours[0][1].cols[0] = 10**6
    broken.save(tmp_path)
    with pytest.raises(RunError, match="does not fit the run's items"):
        disen_ops.load(tmp_path)


def test_threads_share_a_run(run):
    loaded = disen_ops.load(run.path)
    with ThreadPoolExecutor(4) as pool:
        lists = list(pool.map(lambda user: loaded.recommend(user, using="blend"), FANS))
    assert [row for each in lists for row in each] == list(run.recommend(FANS, using="blend"))


def test_loading_to_serve_builds_nothing_for_training(run):
    heavy = "duckdb", "pyarrow", "scipy", "disen_ops.training.trainer", "disen_ops.data.loading"
    code = f"""
import sys, disen_ops
from disen_ops.scoring.neighbours import Walks
disen_ops.models.Model.__init__ = Walks.__init__ = None
run = disen_ops.load({str(run.path)!r})
print(len(run.recommend("108", using="blend")), [m for m in {heavy} if m in sys.modules])"""
    assert python("-c", code).stdout == "10 []\n"


@pytest.mark.parametrize(
    "text",
    [
        'film3/intent3,"Up, Again"\n',
        "price;Product name;item_id\n3;Up, Again;film3/intent3\n",
        "film3/intent3::Up, Again::Drama|War\n",
        "id\tyear\ttitle\nfilm3/intent3\t1999\tUp, Again\n",
    ],
)
def test_titles_are_read(run, tmp_path, text):
    (file := tmp_path / "titles").write_text(text, "utf-8")
    assert read_titles(file, run) == {"film3/intent3": "Up, Again"}


def test_the_commands(cli, run):
    def rows(*arguments):
        status, out, err = cli(*arguments)
        assert status == 0
        return [line.split(",") for line in out.splitlines()[1:]], err

    RELEASE.rename(columns={"item": "x"}).to_csv("new.csv", index=False)
    out = cli("update", str(run.path), "new.csv", "--out", "run", "--read", "item_column=x")[1]
    assert f"learned {len(RELEASE)} interactions, with 0 new users and 1 new item," in out
    Path("stock.txt").write_text("premiere\n@x\ntypo\n"), Path("gone.txt").write_text("@x\n")
    found, err = rows(
        "recommend", "run", "--user", FANS[1], "--items", "stock.txt", "--exclude", "gone.txt"
    )
    assert [row[2] for row in found] == ["premiere"]
    assert "skipped 1 unknown item: 'typo'" in err
    found = rows("similar", "run", "--item", "premiere", "--item", "film8/intent3", "-k", "2")[0]
    assert [row[0] for row in found] == ["premiere"] * 2 + ["film8/intent3"] * 2
    found = rows("explain", "run", "--user", FANS[1], "--item", "premiere")[0]
    assert sum(float(row[-1]) for row in found) == pytest.approx(1, abs=1e-4)
    assert json.loads(cli("evaluate", "run")[1])["test"] == run.evaluate()
    assert "a title for none" in cli("report", "run", "--item-names", "gone.txt")[0]
    pd.DataFrame({"item": FILMS.item.unique(), "title": "Some Film"}).to_csv("titles.csv")
    assert cli("report", "run", "--item-names", "titles.csv")[0] == 0
    assert "because of Some Film" in Path("run/report.html").read_text("utf-8")
