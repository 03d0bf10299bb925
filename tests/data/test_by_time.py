"""The splits of a log with times."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from disen_ops.data.growing import pooled
from disen_ops.data.loading import load_data
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import graphs_of, problems_of
from disen_ops.data.split import PARTS
from disen_ops.data.updates import with_batch
from disen_ops.runs.stored_data import StoredData
from tests.samples import DAY, shop

SHOP = shop()


def load(*frames, **options):
    return load_data(*frames, options=DataOptions(**options))


def events_of(split):
    timeline = split.timeline
    ids = np.array(split.user_ids)[timeline.users], np.array(split.item_ids)[timeline.items]
    columns = [*ids, timeline.times.numpy(), timeline.parts.numpy()]
    return pd.DataFrame(dict(zip(["user", "item", "time", "part"], columns, strict=True)))


def pairs_of(split, graph):
    return {(split.user_ids[u], split.item_ids[i]) for u, i in zip(*graph.edges(), strict=True)}


def test_by_default_validation_and_the_test_are_the_future():
    split = load(SHOP)
    events = events_of(split)
    times = events.groupby("part").time
    assert (times.max().to_numpy()[:-1] < times.min().to_numpy()[1:]).all()
    assert (times.size() / len(events)).tolist() == pytest.approx([0.8, 0.1, 0.1], abs=0.025)
    first = events.groupby(["user", "item"]).part.min()
    for number, part in enumerate(PARTS):
        assert pairs_of(split, split.part(part)) == set(first[first == number].index)
    assert "overstates" not in split.protocol


@pytest.mark.parametrize("split", ["time", "latest"])
@pytest.mark.parametrize("seed", range(4))
def test_no_basket_is_divided_in_a_shop_that_never_closes(split, seed):
    random = np.random.default_rng(seed)
    baskets = np.arange(3000).repeat(6)
    starts = 1_600_000_000 + np.sort(random.integers(300 * DAY, size=3000))
    frame = pd.DataFrame({"user": baskets % 211, "item": np.arange(len(baskets))})
    frame["time"] = starts[baskets] + np.tile(np.arange(6) * 1500, 3000)
    events = events_of(load(frame, split=split))
    assert events.groupby(events.item.astype(int) // 6).part.nunique().max() == 1
    assert events.part.nunique() == 3


def test_where_nobody_returns_the_latest_sessions_are_held_out():
    stays = SHOP.time + 300 * DAY * SHOP.user.str[1:].astype(int) // 10
    split = load(SHOP.assign(time=stays))
    assert (split.protocol["split"], "overstates" in split.protocol) == ("latest", True)
    events = events_of(split).sort_values(["user", "time"])
    assert (events.groupby("user").part.diff().dropna() >= 0).all()
    assert (graphs_of(split)[0].weight == 1).all()


def test_one_basket_each_is_split_at_random():
    once = SHOP.assign(time=SHOP.groupby("user").time.transform("min"))
    split = load(once, time_column="time")
    assert (split.protocol["split"], split.timeline) == ("random", None)
    assert "times are not used" in split.protocol["notes"][0]


@pytest.mark.parametrize(
    "written",
    [
        lambda times: times * 1000,
        lambda times: pd.to_datetime(times, unit="s"),
        lambda times: pd.to_datetime(times, unit="s").dt.strftime("%Y%m%d%H%M%S").astype(int),
    ],
)
def test_any_spelling_and_order_of_the_times_gives_one_split(written):
    other = SHOP.assign(time=written(SHOP.time)).sample(frac=1, random_state=0)
    assert load(other).fingerprint() == load(SHOP).fingerprint()


def test_one_wrong_year_does_not_age_everything():
    wrong = pd.DataFrame({"user": ["u1", "u2"], "item": "i1", "time": [3_900_000_000, 0]})
    clean, spoiled = (pooled(load(each)).timeline for each in (SHOP, pd.concat([SHOP, wrong])))
    assert (spoiled.now, spoiled.window) == pytest.approx((clean.now, clean.window), rel=0.02)
    assert spoiled.now == clean.now


def test_a_later_repeat_adds_no_weight_until_it_is_learned():
    split = load(SHOP.assign(n=2.0), weight_column="n")
    assert split.train.weight.sum() == 2 * (events_of(split).part == 0).sum()
    assert pooled(split).train.weight.sum() == 2 * len(SHOP)


def test_a_filter_keeps_the_times_of_what_is_left():
    split = load(SHOP, min_item_interactions=8, min_user_interactions=10)
    kept = SHOP[SHOP.user.isin(split.user_ids) & SHOP.item.isin(split.item_ids)]
    assert 0 < len(kept) < len(SHOP)
    assert set(events_of(split).iloc[:, :3].itertuples(index=False)) == set(
        kept.itertuples(index=False)
    )


@pytest.mark.parametrize("seed", range(3))
def test_batches_give_the_counts_of_the_whole_log(seed):
    random = np.random.default_rng(seed)
    log = SHOP.sort_values("time")
    cuts = [0, *np.sort(random.integers(len(log) * 0.7, len(log), 3)), len(log)]
    data = load(log[: cuts[1]])
    for first, last in itertools.pairwise(cuts[1:]):
        data = with_batch(StoredData.of(data).built(), log[first - 5 : last], {})[0]  # they overlap
    events = events_of(data).sort_values(["time", "user"])
    assert events.iloc[:, :3].to_numpy().tolist() == (
        log.sort_values(["time", "user"]).to_numpy().tolist()
    )
    assert data.timeline.now == log.time.max()
    counts = events.groupby(["user", "item"]).size()
    assert data.timeline.counts()[:, -1].sum() == pytest.approx(np.log2(1 + counts).sum(), 1e-5)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_some_users_events_count_as_they_do_among_everyone(share):
    data = load(SHOP)
    whole = data.timeline
    chosen = torch.arange(whole.shape[0]) < share * whole.shape[0]
    theirs = chosen[data.train.edges()[0]]
    part = whole.of_users(chosen)
    torch.testing.assert_close(part.counts(), whole.counts()[theirs])
    torch.testing.assert_close(part.freshness, whole.freshness[theirs])


def two_shops():
    """Most users find the second shop late."""
    other = shop(1, users=600)
    joined = 1_600_000_000 + other.user.str[1:].astype(int) % 200 * DAY
    first = shop(2, users=600)
    first = first[first.time >= 1_600_000_000 + (199 - first.user.str[1:].astype(int) % 200) * DAY]
    return first, other[other.time >= joined]


def test_two_domains_are_split_at_the_same_dates():
    data = load(*two_shops(), valid_share=0.25, test_share=0.25)
    events = pd.concat(map(events_of, data.domains)).groupby("part").time
    assert (events.max().to_numpy()[:-1] < events.min().to_numpy()[1:]).all()
    for problem in problems_of(data, torch.device("cpu")):
        judged = problem.judged("valid").degrees() > 0
        assert judged.sum() >= 50
        assert not problem.split.train.degrees()[judged].any()
        assert problem.source.train.degrees()[judged].all()


def test_where_nobody_crosses_over_the_users_of_both_are_judged():
    data = load(shop(1), shop(2))
    for problem in problems_of(data, torch.device("cpu")):
        assert problem.domain.protocol["split"] == "time"
        assert "cold users" in problem.domain.protocol["overstates"]
        assert problem.judged("test").degrees().count_nonzero() >= 50


@pytest.mark.parametrize("options", [{"cold_share": 0.2}, {"split": "random"}, {}])
def test_two_domains_can_hold_out_users_at_random(options):
    frames = shop(1, users=40), shop(2, users=40)
    data = load(*frames, **options)
    untimed = load(*(frame[["user", "item"]] for frame in frames))
    assert data.summary()["fingerprint"] == untimed.summary()["fingerprint"]
    assert ("overstates" in data.domains[1].protocol) == (not options)
