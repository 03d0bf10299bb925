"""Trains before a date and scores the days after it, beside tuned rivals. See docs/timed.md.

python -m benchmarks.timed [PATTERN]    measures the cases that match, and writes the tables
"""

import os
import statistics
from pathlib import Path

import pandas as pd

import disen_ops

from . import stored
from .accuracy_page import figure
from .markdown import ROOT, filled, table
from .rivals import next_items
from .rivals.next_items import DAY, Window

SEEDS = range(3)
CASES = [
    ("online_retail", "2011-11-01", 14),
    ("online_retail", "2011-06-01", 14),
    ("amazon_food", "2014-04-01", 60),
]
ACROSS = "amazon_food", "amazon_kitchen", "2014-04-01", 60
DATES = {
    ("online_retail", 14): ["2011-05-01", "2011-06-01", "2011-07-15", "2011-09-15", "2011-11-01"],
    ("amazon_food", 60): ["2012-10-01", "2013-03-01", "2013-08-01", "2013-12-01", "2014-04-01"],
}


def log_of(name):
    """`user,item,time` in Unix seconds, from the folder that DISEN_OPS_LOGS names."""
    file = next(Path(os.environ["DISEN_OPS_LOGS"]).glob(f"{name}.csv*"))
    return pd.read_csv(file, dtype={"user": str, "item": str})


def window_of(name, date, days):
    return Window(log_of(name), pd.Timestamp(date).timestamp(), days * DAY)


def served(run, window, repeats, **how):
    users = window.wanted(repeats).index
    lists = pd.DataFrame(run.recommend(users, 20, repeats=repeats, **how))
    return window.recall(lists.groupby("user").item.agg(set), repeats)


def ours(name, date, days, seeds=SEEDS):
    """For each way, and each seed: what the run reports, and what its lists then score."""
    window = window_of(name, date, days)
    runs = [disen_ops.fit(window.past, seed=seed) for seed in seeds]
    return {
        way: {
            "reported": [run.evaluate(repeats=repeats)["recall@20"] for run in runs],
            "next": [served(run, window, repeats) for run in runs],
        }
        for way, repeats in window.ways().items()
    }


def rivals(name, date, days):
    """Each is tuned on the window before the date."""
    window = window_of(name, date, days)
    before = Window(window.past, window.start - window.length, window.length)
    return {
        way: {n: rival(before, window, repeats) for n, rival in next_items.RIVALS.items()}
        for way, repeats in window.ways().items()
    }


def across(source, target, date, days):
    """For a fifth of the source's users, whose histories in the target are withheld."""
    known, log = window_of(source, date, days).past, log_of(target)
    cold = set(known.user.drop_duplicates().sample(frac=0.2, random_state=0))
    start = pd.Timestamp(date).timestamp()
    window = Window(log[~log.user.isin(cold) | (log.time >= start)], start, days * DAY)
    window.judged = cold
    before = Window(window.past, window.start - window.length, window.length)
    runs = [disen_ops.fit(known, window.past, seed=seed) for seed in SEEDS]
    return {
        "users": len(window.wanted(False)),
        "split": runs[0].description["data"]["domains"][1]["protocol"]["split"],
        "next": [served(run, window, False, domain=run.problems[1].name) for run in runs],
        "recent popularity": next_items.RIVALS["recent popularity"](before, window, False),
    }


def honesty(name, days):
    """The reported figure over the next window's, at five dates."""
    found = [ours(name, date, days, seeds=[0])["new"] for date in DATES[name, days]]
    pairs = [(each["reported"][0], each["next"][0]) for each in found]
    return {"pairs": pairs, "mean error": statistics.mean(abs(a / b - 1) for a, b in pairs)}


def tables(results):
    rows, names = [], [*next_items.RIVALS]
    for name, date, days in CASES:
        for way, own in results[f"ours {name} {date}"].items():
            theirs = [figure([value]) for value in results[f"rivals {name} {date}"][way].values()]
            rows.append([name, date, days, way, figure(own["next"], spread=True), *theirs])
    source, target, date, days = ACROSS
    own, recent = figure(results["across"]["next"], True), results["across"]["recent popularity"]
    rows.append([f"{source} to {target}", date, days, "new", own, figure([recent]), "", "", ""])
    pairs = [
        [
            name,
            ", ".join(f"{figure([a])} / {figure([b])}" for a, b in found["pairs"]),
            f"{found['mean error']:.0%}",
        ]
        for name, found in ((name, results[f"honesty {name}"]) for name, _ in DATES)
    ]
    return {
        "next": table(["Log", "Date", "Days", "Items", "Ours", *names], rows),
        "honesty": table(["Log", "Reported / next window", "Mean difference"], pairs),
    }


if __name__ == "__main__":
    plan = {
        f"{work.__name__} {case[0]} {case[1]}": lambda work=work, case=case: work(*case)
        for work in (ours, rivals)
        for case in CASES
    }
    plan["across"] = lambda: across(*ACROSS)
    plan |= {f"honesty {log[0]}": lambda log=log: honesty(*log) for log in DATES}
    stored.measure("timed", plan)
    (ROOT / "docs/timed.md").write_text(filled("docs/timed.md", tables(stored.read("timed"))))
