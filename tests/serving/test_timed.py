"""A run on a log with times: its figure, recency, repeats and the clock."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.common.errors import Notice, RunError
from disen_ops.evaluation.fitting import _softmax_fit
from disen_ops.report.page import render
from tests.samples import DAY, FILMS, fit, shop

LOG = shop(days=230)
DATE = LOG.time.min() + 200 * DAY
PAST, NEXT = LOG[LOG.time < DATE], LOG[(LOG.time >= DATE) & (LOG.time < DATE + 20 * DAY)]
SETTINGS = {"model": "lightgcn", "dim": 16, "epochs": 2, "score_temperature": 0.2}


@pytest.fixture(scope="module")
def run():
    return disen_ops.fit(PAST, **SETTINGS)


def items_of(found):
    return [row.item for row in found]


def recall(run, events, *, repeats=False, **how):
    """As a shop would count it."""
    had, lists = PAST.groupby("user").item.agg(set), {}
    for row in run.recommend(k=20, repeats=repeats, **how):
        lists.setdefault(row.user, set()).add(row.item)
    wanted = events.groupby("user").item.agg(set)
    wanted = {user: items - (set() if repeats else had[user]) for user, items in wanted.items()}
    return pd.Series([len(v & lists[u]) / len(v) for u, v in wanted.items() if v]).mean()


@pytest.mark.parametrize("repeats", [False, True])
def test_the_reported_figure_is_near_what_comes_next(run, repeats):
    reported = run.evaluate(repeats=repeats)["recall@20"]
    assert reported == pytest.approx(recall(run, NEXT, repeats=repeats), rel=0.3)
    stored = run.metrics["repeats"] if repeats else run.metrics
    assert reported == stored["blend"]["test"]["recall@20"]


def test_recency_beats_the_model_and_popularity(run):
    others = (recall(run, NEXT, using=name) for name in ("model", "popularity"))
    assert recall(run, NEXT) > 1.3 * max(others)


def test_where_time_does_not_help_the_fit_finds_that():
    steady = disen_ops.fit(shop(trends=False, again=0), **SETTINGS)
    scorers = steady.measured[0]
    sold = scorers.counts > 3
    both = torch.stack([scorers["blend"].bias[sold], scorers.popularity[sold, -1].log()])
    recent = torch.stack([both[0], scorers.popularity[sold, 0].log1p()])
    assert both.corrcoef()[0, 1] > recent.corrcoef()[0, 1]
    blend, popular = (steady.evaluate(using=n)["recall@20"] for n in ("blend", "popularity"))
    assert blend > popular


@pytest.mark.parametrize("name", ["blend", "buy_again"])
def test_scorers_for_a_few_users_give_them_the_same_scores(run, name):
    scorers = run.scorers[0].with_repeats()
    is_chosen = torch.arange(len(run.learned.user_ids)) % 3 == 1
    users, narrowed = is_chosen.nonzero()[:, 0], scorers.only_for(is_chosen)[name]
    torch.testing.assert_close(narrowed.scores(users), scorers[name].scores(users))
    assert len(narrowed.boosts.cols) < len(scorers[name].boosts.cols) / 2


def menu(seed, first_day):
    """A hundred days in which every item sells steadily."""
    random, appeal, rows = np.random.default_rng(seed), 1 / np.arange(5, 155), 30_000
    users = random.integers(1500, size=rows)
    items = random.choice(len(appeal), rows, p=appeal / appeal.sum())
    times = 1.6e9 + DAY * (first_day + 100 * random.random(rows))
    return pd.DataFrame({"user": users, "item": items, "time": times})


@pytest.mark.parametrize("seed", [1, 5])
def test_items_that_stop_selling_fade_though_none_had_before(seed):
    run, later = disen_ops.fit(menu(seed, 0), **SETTINGS | {"epochs": 1}), menu(9, 100)
    run = run.update(later[later.item % 10 != 9])
    listed = pd.DataFrame(run.recommend(k=10, using="blend")).item.astype(int)
    assert (listed % 10 == 9).mean() < 0.02


def test_the_fit_answers_for_items_beyond_its_first_candidates(run, monkeypatch):
    monkeypatch.setattr("disen_ops.evaluation.blending.CANDIDATES", 3)
    narrow = disen_ops.fit(PAST, **SETTINGS)
    found, usual = (each.metrics["blend"]["valid"]["recall@20"] for each in (narrow, run))
    assert found > 0.95 * usual


def test_the_fit_finds_planted_weights():
    torch.manual_seed(0)
    terms, planted = torch.randn(200, 50, 4), torch.tensor([1.0, -2.0, 0.0, 0.5])
    is_absent = torch.rand(200, 50) < 0.2
    targets = (terms @ planted).masked_fill(is_absent, -torch.inf).softmax(dim=1)
    found = _softmax_fit(terms, is_absent, targets, torch.zeros(4))
    torch.testing.assert_close(found, planted, atol=0.02, rtol=0)


def test_the_test_is_not_read_for_any_choice(run):
    start = run.data.timeline.times[run.data.timeline.parts == 2].min().item()
    changed = PAST.copy()
    is_test = changed.time >= start
    changed.loc[is_test, "item"] = changed.item[is_test].to_numpy()[::-1]
    other = disen_ops.fit(changed, **SETTINGS)
    assert other.metrics["selection"][0]["weights"] == run.metrics["selection"][0]["weights"]
    assert other.metrics["test"] != run.metrics["test"]


def test_items_from_after_the_date_are_not_listed_for_it(run):
    scorers = run.measured[0]
    later = (scorers.counts == 0).nonzero()[:, 0]
    assert len(later)
    for name in scorers.names:
        assert (scorers[name].scores(torch.tensor([0]))[0, later] == -torch.inf).all()


def test_unknown_users_get_what_sells_now(run):
    found, always = (run.recommend("stranger", 20, using=name) for name in (None, "model"))
    assert (found.sources, found) == (["popularity"], always)
    assert items_of(found) == items_of(run.recommend_new([], 20, using="recent_popularity"))
    last_sold = PAST.groupby("item").time.max()
    assert last_sold[items_of(found)].min() > DATE - 10 * DAY
    assert recall(run, NEXT, using="recent_popularity") > 2 * recall(run, NEXT, using="popularity")


def test_a_baskets_later_items_count_for_more(run):
    first, second = items_of(run.recommend("stranger", 40))[::39]

    def score_of_neighbour(basket):
        near = next(i for i in items_of(run.similar(first, 5, using="walk")) if i != second)
        return run.recommend_new(basket, 1, among=[near], using="walk")[0].score

    assert score_of_neighbour([second, first]) > score_of_neighbour([first, second])


def test_repeats_are_listed_only_when_asked_for(run):
    counts = PAST[PAST.user == "u5"].item.value_counts()
    assert not set(items_of(run.recommend("u5", 50))) & set(counts.index)
    assert counts.index[0] in items_of(run.recommend("u5", 3, repeats=True))
    assert recall(run, NEXT, repeats=True) > recall(run, NEXT, repeats=True, using="buy_again")
    often, once = items_of(run.recommend("stranger", 20))[-2:]
    basket = [often, often, often, once]
    assert items_of(run.recommend_new(basket, 1, repeats=True)) == [often]
    assert often not in items_of(run.recommend_new(basket, 400))


def test_a_dislike_is_not_offered_even_with_repeats(run):
    best = run.recommend("u5", 1, repeats=True)[0].item
    updated = run.update(pd.DataFrame({"user": ["u5"], "item": best, "rating": -1}))
    assert best not in items_of(updated.recommend("u5", 400, repeats=True))


def test_with_no_times_repeats_lifts_the_ban():
    untimed = fit("lightgcn", epochs=1)
    own = set(FILMS.item[FILMS.user == "108"])
    assert own <= set(items_of(untimed.recommend("108", 150, repeats=True)))
    with pytest.raises(ValueError, match="times"):
        untimed.evaluate(repeats=True)


def test_an_update_moves_the_clock_and_keeps_a_series(run, tmp_path):
    expected = recall(run, NEXT)
    updated = run.update(NEXT).update(LOG[LOG.time >= DATE + 20 * DAY], tmp_path)
    loaded = disen_ops.load(tmp_path)
    first, second = (update["before"][0] for update in loaded.metrics["learned"]["updates"])
    assert first["recall@20"] == pytest.approx(expected)
    assert first["until"] < second["until"]
    assert loaded.recommend(repeats=True) == updated.recommend(repeats=True)
    assert loaded.evaluate(repeats=True) == run.evaluate(repeats=True)
    old, new = (set(items_of(each.recommend("stranger"))) for each in (run, loaded))
    assert len(old & new) <= 3
    page = render(loaded)
    assert all(text in page for text in (second["until"], "buy again", "recently popular items"))


def test_events_with_no_time_are_new(run):
    updated = run.update(pd.DataFrame({"user": [f"n{n}" for n in range(200)], "item": "hit"}))
    assert items_of(updated.recommend("stranger", 1)) == ["hit"]


def test_the_commands(cli):
    PAST.to_csv("past.csv", index=False)
    NEXT.to_csv("next.csv", index=False)
    settings = [f"--set={name}={value}" for name, value in SETTINGS.items() if name != "model"]
    status, out, err = cli("train", "lightgcn", "past.csv", "--out", "run", *settings)
    assert (status, "validation from 2021" in err) == (0, True)
    assert all(text in out for text in ("had had before", "buy_again", "recent_popularity"))
    plain, again = (
        cli("recommend", "run", "--user", "u5", *more)[1] for more in ([], ["--repeats"])
    )
    assert plain != again
    assert '"valid"' in cli("evaluate", "run", "--repeats")[1]
    assert "had a recall@20 of" in cli("update", "run", "next.csv", "--out", "new")[1]


def test_a_split_that_is_not_by_date_says_that_it_overstates():
    with pytest.warns(Notice, match="overstate"):
        run = disen_ops.fit(PAST, split="latest", **SETTINGS)
    assert "overstate" in render(run)


def test_a_run_that_kept_no_times_resumes_on_its_own_split(tmp_path):
    stored = Path(__file__).parents[1] / "runs/stored_runs/v2_timed"
    folder = shutil.copytree(stored, tmp_path / "run")
    log = pd.read_csv(stored.parents[1] / "v2_timed.csv")
    with pytest.raises(RunError, match="fingerprint"):
        disen_ops.fit(log[1:], out=folder, resume=True, epochs=3)
    resumed, old = disen_ops.fit(log, out=folder, resume=True, epochs=3), disen_ops.load(stored)
    assert resumed.history[:2] == old.history
    assert resumed.data.fingerprint() == old.data.fingerprint()
