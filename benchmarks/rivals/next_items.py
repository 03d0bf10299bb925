"""Rivals for what comes next in a log: ALS and EASE on decayed weights, and two simple counts."""

import functools
import itertools
import math

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits

DAY = 86_400
HALF_LIVES = 1 / 16, 1 / 4, 1, 4, 16, math.inf  # in lengths of the window
EASE_ITEMS = 5000  # those that are most popular of late, as its time is cubic


class Window:
    """A log before a moment, and what the users who were known by then did in the time after."""

    def __init__(self, log, start, length):
        self.start, self.length, self.past = start, length, log[log.time < start]
        self.later = log[(log.time >= start) & (log.time < start + length)]
        self.judged = set(self.past.user)
        self.rows, self.users = pd.factorize(self.past.user)
        self.cols, self.items = pd.factorize(self.past.item)
        self.had = self.past.groupby("user").item.agg(set)

    def wanted(self, repeats):
        later = self.later[self.later.user.isin(self.judged)].groupby("user").item.agg(set)
        if not repeats:
            later = pd.Series({u: items - self.had.get(u, set()) for u, items in later.items()})
        return later[later.map(len) > 0]

    def ways(self):
        has_repeats = self.past.duplicated(["user", "item"]).any()
        return {"new": False} | ({"all": True} if has_repeats else {})

    def recall(self, lists, repeats):
        wanted = self.wanted(repeats)
        return float(np.mean([len(items & lists[u]) / len(items) for u, items in wanted.items()]))

    def counts(self, half_life):
        ages = (self.start - self.past.time.to_numpy()) / self.length
        return scipy.sparse.csr_matrix(
            (0.5 ** (ages / half_life), (self.rows, self.cols)), dtype="f"
        )

    def popularity(self, half_life):
        return np.asarray(self.counts(half_life).sum(axis=0)).ravel()

    def judge(self, repeats):
        """The judged users' rows, or -1 with no history; and Recall@20 from their scores."""
        users = self.wanted(repeats).index
        rows = self.users.get_indexer(users)
        is_had = (self.counts(math.inf)[rows].toarray() > 0) & (rows >= 0)[:, None]

        def recall(scores):
            scores = np.where(is_had & (not repeats), -np.inf, scores)
            best = self.items.to_numpy()[torch.from_numpy(scores).topk(20).indices.numpy()]
            return self.recall(dict(zip(users, map(set, best), strict=True)), repeats)

        return rows, recall


def _recent_popularity(window, rows, half_life):
    return window.popularity(half_life)[None]


def _buy_again(window, rows, half_life):
    return window.counts(half_life)[rows].toarray() + 1e-6 * np.log1p(window.popularity(1))


def _weights(window, half_life):
    return window.counts(half_life).log1p()


def _ease(window, rows, half_life, penalty):
    kept = np.argsort(-window.popularity(4))[:EASE_ITEMS]
    weights = _weights(window, half_life)[:, kept]
    gram = torch.from_numpy((weights.sqrt().T @ weights.sqrt()).toarray())
    gram.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    similar = (-inverse / inverse.diagonal()).fill_diagonal_(0)
    scores = np.zeros((len(rows), len(window.items)), np.float32)
    scores[:, kept] = weights[rows].sqrt() @ similar.numpy()
    return scores


def _als(window, rows, half_life, alpha, regularization):
    from implicit.cpu.als import AlternatingLeastSquares

    confidence = _weights(window, half_life) * alpha
    confidence.data += 1
    with threadpool_limits(1, "blas"):  # as implicit asks; it has threads of its own
        als = AlternatingLeastSquares(64, regularization, iterations=8, random_state=0)
        als.fit(confidence, show_progress=False)
    return als.user_factors[rows] @ als.item_factors.T


def _trends(window, scores):
    """The scores as they are; and times a power of how far each item sells above its usual."""
    yield scores
    for half_life, power in itertools.product(HALF_LIVES[:3], (0.25, 0.5, 1, 2)):
        trend = (window.popularity(half_life) + 0.1) / (window.popularity(math.inf) + 1)
        yield scores.clip(min=0) * trend.astype(np.float32) ** power


def _tuned(method, ladders, before, window, repeats, *, trends=True):
    """Climbs each ladder from its middle on the earlier window, and then scores the later one."""
    rows, recall = before.judge(repeats)

    @functools.cache
    def figures(*settings):
        found = _trends(before, method(before, rows, *settings))
        return [*map(recall, found if trends else [next(found)])]

    best, last = [ladder[len(ladder) // 2] for ladder in ladders], None
    while best != last:
        last = best
        for place, ladder in enumerate(ladders):
            at = ladder.index(best[place])
            values = ladder[max(at - 1, 0) : at + 2] if trends else ladder
            near = ([*best[:place], value, *best[place + 1 :]] for value in values)
            best = max(near, key=lambda settings: max(figures(*settings)))
    rows, recall = window.judge(repeats)
    found = _trends(window, method(window, rows, *best))
    return recall(next(itertools.islice(found, int(np.argmax(figures(*best))), None)))


RIVALS = {
    "recent popularity": functools.partial(_tuned, _recent_popularity, [HALF_LIVES], trends=False),
    "buy again": functools.partial(_tuned, _buy_again, [HALF_LIVES], trends=False),
    "EASE": functools.partial(_tuned, _ease, [HALF_LIVES[1:], (10, 30, 100, 300, 1000, 3000)]),
    "ALS": functools.partial(_tuned, _als, [HALF_LIVES[1:], (1, 3, 10, 30, 100), (3, 10, 30, 100)]),
}
