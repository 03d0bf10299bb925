"""The figures of docs/intents.md, for a run that was trained with --no-refit.

python -m benchmarks.intents RUN [GENRES]    GENRES is a CSV file with `item` and `genres`
"""

import csv
import itertools
import statistics
import sys
from pathlib import Path

import numpy as np

import disen_ops

from .markdown import table

TOP, SHELVES, LENGTH, MOST_USERS = 10, 3, 7, 1000


def coherence(data, items):
    """The mean NPMI of a user's having one of these items in training and another in validation."""
    had, held = (part.binary().to_scipy()[:, items] for part in (data.train, data.valid))
    users, together = had.shape[0], (had.T @ held).toarray()
    by_chance = np.outer(had.sum(axis=0), held.sum(axis=0)) / users
    together, by_chance = (each + each.T + 0.5 for each in (together, by_chance))  # smoothed
    npmi = np.log(together / by_chance) / -np.log(together / (2 * users))
    return npmi[~np.eye(len(items), dtype=bool)].mean()


def genre_index(genres, items):
    pairs = itertools.combinations((genres[item] for item in items), 2)
    return statistics.mean(len(a & b) / len(a | b) for a, b in pairs)


def group_rows(run, groups, genres):
    """Beside the same items, dealt at random into groups of the same sizes."""
    counts, groups = run.data.train.T.degrees().numpy(), [each for each in groups if each[1:]]
    shuffled = np.random.default_rng(0).permutation(np.concatenate(groups))
    at_random = np.split(shuffled, np.cumsum([*map(len, groups)])[:-1])
    kinds = {
        "intents, most telling": groups,
        "intents, most popular": [sorted(each, key=lambda i: -counts[i]) for each in groups],
        "random, most popular": [sorted(each, key=lambda i: -counts[i]) for each in at_random],
    }
    for name, lists in kinds.items():
        tops = [each[:TOP] for each in lists]
        npmi = statistics.mean(coherence(run.data, top) for top in tops)
        index = f"{statistics.mean(genre_index(genres, top) for top in tops):.3f}" if genres else ""
        yield name, f"{npmi:.3f}", index


def shelf_rows(run, intent_of):
    data, figures = run.data, {"one list": [], "shelves": []}
    users = np.flatnonzero(data.test.degrees() * data.train.degrees())
    offsets, cols = data.test.offsets.tolist(), data.test.cols.tolist()
    for number in np.random.default_rng(0).permutation(users)[:MOST_USERS]:
        user = data.user_ids[number]
        held = {data.item_ids[item] for item in cols[offsets[number] : offsets[number + 1]]}
        wanted = {intent_of[item] for item in held if item in intent_of}
        plain = {row.item for row in run.recommend(user, SHELVES * LENGTH)}
        shelved = {item for shelf in run.shelves(user, SHELVES, LENGTH) for item in shelf.items}
        for rows, items in zip(figures.values(), (plain, shelved), strict=True):
            shown = {intent_of.get(item) for item in items}
            rows.append([len(shown), len(shown & wanted), len(items & held) / len(held)])
    for name, rows in figures.items():
        yield name, *(f"{mean:.3f}" for mean in np.mean(rows, axis=0))


def main(folder, genres_file=None):
    run, genres = disen_ops.load(folder), {}
    numbers, intents = run.catalogues[0].item_numbers, run.intents()
    run.catalogues[0].own.seen = run.data.masked("test")  # else the test's items are never offered
    if genres_file:
        with Path(genres_file).open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file)
            genres = {numbers.get(row["item"]): set(row["genres"].split("|")) for row in rows}
    groups = [[numbers[item] for item in row.items] for row in intents]
    print(
        table(["Ten items of each group", "NPMI", "Genre index"], group_rows(run, groups, genres))
    )
    intent_of = {item: row.intent for row in intents for item in row.items}
    header = ["21 items", "Intents shown", "Held-out intents among them", "Recall"]
    print("\n" + table(header, shelf_rows(run, intent_of)))


if __name__ == "__main__":
    main(*sys.argv[1:])
