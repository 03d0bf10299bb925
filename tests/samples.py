"""Two small domains of generated events, and quick runs on them."""

import numpy as np
import pandas as pd
import torch

import disen_ops
from disen_ops.data.cross_domain import cold_start_split
from disen_ops.data.synthetic import planted_split, tastes

TASTE = tastes(300, 5, seed=0)
ODD = {
    "user0": "0108",
    "user1": "108",
    "user2": "=1+1",
    "film0/intent0": '<script>a,"b"</script>',
    "film1/intent1": "@x",
}
SMALL = {
    "dccf": {"preset": "rlmrec", "dim": 16, "intents": 8, "batch_size": 512, "learning_rate": 0.01},
    "lightgcn": {"dim": 16, "popularity_weight": 0.01},  # not chosen after the epochs
    "disco": {
        "preset": "sampled",
        "dim": 16,
        "batch_size": 256,
        "contrast_users": 64,
        "cold_share": 0.5,  # enough held-out rows to tell a model from popularity
        "learning_rate": 0.01,
        "batches_per_epoch": 15,
    },
}


def events(name, seed):
    split = planted_split(name, TASTE, 150, 3_000, 5, seed)
    pairs = [
        (split.user_ids[u], split.item_ids[i]) for u, i in zip(*split.seen().edges(), strict=True)
    ]
    return pd.DataFrame(pairs, columns=["user", "item"]).replace(ODD)


FILMS, BOOKS = events("film", 1), events("book", 2)
ONLY_FILMS = pd.DataFrame({"user": "viewer", "item": [f"film{i}/intent3" for i in range(3, 40, 5)]})


DAY = 86_400


def shop(seed=0, *, trends=True, again=0.4, users=300, days=200):
    """A log of baskets. Each item sells for a month or so, and some are bought again."""
    random, rows = np.random.default_rng(seed), []
    peaks, kinds = random.uniform(0, days, 400), np.arange(400) % 4
    for user in range(users):
        had = []
        for day in np.sort(random.choice(days, 10, replace=False)):
            appeal = np.exp(-np.abs(peaks - day) / 6) if trends else np.exp(-peaks / 60)
            appeal *= 1 + 5 * (kinds == user % 4)
            basket = [*random.choice(400, 3, replace=False, p=appeal / appeal.sum())]
            basket = [
                random.choice(had[:4]) if had and random.random() < again else i for i in basket
            ]
            start = 1_600_000_000 + day * DAY + random.integers(DAY // 3)
            rows += [(f"u{user}", f"i{i}", start + 60 * n) for n, i in enumerate(basket)]
            had += basket
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def fit(model, data=FILMS, **settings):
    sources = (pd.concat([FILMS, ONLY_FILMS]), BOOKS) if model == "disco" else (data,)
    return disen_ops.fit(*sources, model=model, **{"epochs": 6} | SMALL[model] | settings)


def assert_same_bits(a, b):
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=0)
    assert a.metrics == b.metrics
    assert [r["loss"] for r in a.history] == [r["loss"] for r in b.history]


A, B = (planted_split(name, tastes(300, 5, 0), 150, 3_000, 5, len(name)) for name in ("a", "bb"))
DATA = {1: A, 2: cold_start_split(A, B, seed=0)}
