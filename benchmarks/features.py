"""Every feature, as a command and from Python, on a small log and on one of 400,000 items.

python -m benchmarks.features [PATTERN]    writes results/features.json
"""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import disen_ops
from disen_ops.data.synthetic import planted_graph, tastes

from . import commands, stored

LOGS = {"small": (2_000, 5_000, 40_000), "large": (100_000, 400_000, 2_000_000)}
"""Users, items and rows."""
INTENTS, YEAR, NEW_SHARE = 40, 365 * 86_400, 0.01


def write_log(folder, users, items, rows):
    """A year of events under text ids, and the next days'. Returns a user and one of its items."""
    user, item = planted_graph(tastes(users, INTENTS, 1), items, rows, INTENTS, 1, 0.35).edges()
    times = 1_600_000_000 + np.random.default_rng(1).integers(YEAR, size=rows)
    log = pd.DataFrame({"user": user, "item": item, "time": times}).sort_values("time")
    log = log.assign(user="u" + log.user.astype(str), item="sku-" + log.item.astype(str))
    cut = int(rows * (1 - NEW_SHARE))
    log[:cut].to_csv(folder / "events.csv", index=False)
    log[cut:].to_csv(folder / "new.csv", index=False)
    return log.user.iloc[0], log.item.iloc[0]


def features(folder, user, item):
    """For each: the command's words, and the call on a loaded run."""
    run, new = folder / "run", folder / "new.csv"
    return {
        "one user's list": (["recommend", run, "--user", user], lambda r: r.recommend(user)),
        "everyone's lists": (["recommend", run, "--all"], lambda r: r.recommend()),
        "someone new": (["recommend", run, "--item", item], lambda r: r.recommend_new([item])),
        "similar items": (["similar", run, "--item", item], lambda r: r.similar(item)),
        "reasons": (
            ["explain", run, "--user", user, "--item", item],
            lambda r: r.explain(user, item),
        ),
        "intents": (["intents", run], lambda r: r.intents()),
        "shelves": (["intents", run, "--user", user], lambda r: r.shelves(user)),
        "evaluate": (["evaluate", run], lambda r: r.evaluate()),
        "export": (
            ["export", run, "--format", "npz"],
            lambda r: r.export(tempfile.mkdtemp(dir=folder), "npz"),
        ),
        "report": (["report", run], None),
        "update": (["update", run, new, "--out", folder / "updated"], lambda r: r.update(new)),
    }


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def from_python(folder, call):
    """The first call on a run that has just been loaded; and the next, if it is quick."""
    run = disen_ops.load(folder / "run")
    first = seconds(lambda: call(run))
    return {"first": first} | ({"next": seconds(lambda: call(run))} if first < 5 else {})


def measure(name):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        user, item = write_log(folder, *LOGS[name])
        events = folder / "events.csv"
        found = {
            "start Python and torch": commands.python("-c", "import torch"),
            "read": commands.disen_ops("data", events),
            "train": commands.disen_ops("train", "dccf", events, "--out", folder / "run"),
            "load": {"first": seconds(lambda: disen_ops.load(folder / "run"))},
        }
        for feature, (words, call) in features(folder, user, item).items():
            found[feature] = commands.disen_ops(*words)
            found[feature] |= from_python(folder, call) if call else {}
            print(name, feature, found[feature], flush=True)
    return found


if __name__ == "__main__":
    stored.measure("features", {name: functools.partial(measure, name) for name in LOGS})
