"""What docs/serving.md reports: `python -m benchmarks.serving [PATTERN]`.

It stores results/serving.json and rewrites the page's tables.
"""

import dataclasses
import functools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import scipy.sparse
import torch

import disen_ops
from benchmarks.rivals.full_walk import FullWalk
from disen_ops import Graph
from disen_ops.data.synthetic import planted_graph, tastes
from disen_ops.evaluation.comparison import tested, validated
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.scoring.neighbours import WITHIN, Hop
from disen_ops.scoring.walk import WalkConfig
from disen_ops.training.run import all_scorers

from . import commands, graphs, stored
from .markdown import ROOT, filled, number, table
from .scale import EDGES, ITEMS, USERS

SPARSE = "rlmrec_amazon", "rlmrec_yelp", "lightgcn_gowalla"
OURS = "disen_ops"


def seconds(call, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def build(library, file):
    """Each library gets the matrices in its own form, scaled and transposed, before the clock."""
    matrix, threads = scipy.sparse.load_npz(file), torch.get_num_threads()
    if library == OURS:
        graph = Graph.from_scipy(matrix)
        del matrix
        call = lambda: Hop(graph, graph).strongest(WalkConfig(), WITHIN, skip_own=True)  # noqa: E731
    elif library == "sparse_dot_topn":
        from sparse_dot_topn import sp_matmul_topn

        by_user, by_item = (matrix.sum(axis).clip(min=1) for axis in (1, 0))
        a, b = (
            scipy.sparse.csr_matrix(matrix * by_user[:, None] ** -0.5 * by_item**-power)
            for power in (0.5, 0.25)
        )
        call = functools.partial(sp_matmul_topn, a.T.tocsr(), b, WITHIN, n_threads=threads)
    else:
        from implicit.nearest_neighbours import all_pairs_knn, normalize

        scaled = scipy.sparse.csr_matrix(
            normalize(scipy.sparse.csr_matrix(matrix).T).T, dtype=float
        )
        call = functools.partial(all_pairs_knn, scaled, WITHIN, threads, show_progress=False)
    Path(file).with_suffix(".seconds").write_text(str(seconds(call)))


def building():
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        matrix = planted_graph(tastes(USERS, 16, 0), ITEMS, EDGES, 16, 0, skew=1).to_scipy()
        matrix.indptr, matrix.indices = (a.astype("int32") for a in (matrix.indptr, matrix.indices))
        scipy.sparse.save_npz(file := Path(folder, "edges.npz"), matrix, compressed=False)
        for library in (OURS, "sparse_dot_topn", "implicit"):
            code = f"from benchmarks.serving import build; build({library!r}, {str(file)!r})"
            found[library] = commands.python("-c", code)
            found[library]["seconds"] = float(file.with_suffix(".seconds").read_text())
    return found


@functools.cache
def trained(name):
    return disen_ops.fit(graphs.published(name) or name, refit=False)


def choosing(name):
    """The recall that the neighbours keep, and the time from a trained model to its figures."""
    run = trained(name)
    problem, judge, chosen = run.problems[0], run.judges[0], run.metrics["selection"][0]

    def compare():
        (scorers,) = all_scorers(run.data, run.tables, None, run.device)
        validated(scorers, 0, baselines=True)
        tested(scorers, 0, baselines=True)

    full = FullWalk.on(problem, WalkConfig(**chosen["walk"]))
    found = {
        part: {
            "full": judge(full, part)[0]["recall@20"],
            "kept": run.metrics["baselines"]["walk"][part]["recall@20"],
        }
        for part in ("valid", "test")
    }
    return found | {"seconds": seconds(compare)}


def asking(recommend, users):
    """Milliseconds: the median call alone, and the time for each call when four threads ask."""
    alone = statistics.median(seconds(functools.partial(recommend, user)) for user in users)
    with ThreadPoolExecutor(4) as pool:
        shares = [users[first::4] for first in range(4)]
        total = seconds(lambda: list(pool.map(lambda own: [*map(recommend, own)], shares)), 3)
    return {"one_ms": 1e3 * alone, "threads_ms": 1e3 * total / len(users)}


def lists(name):
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    run, found = trained(name), {}
    users = list(range(0, len(run.data.user_ids), 5))
    with tempfile.TemporaryDirectory() as folder:
        run.save(folder)
        for using in ("model", "blend"):
            recommend = functools.partial(run.recommend, using=using)
            command = commands.disen_ops("recommend", folder, "--all", "--using", using, repeats=3)
            found[using] = asking(recommend, users) | {
                "all_seconds": seconds(recommend, 5),
                "command_seconds": command["seconds"],
            }
    with threadpool_limits(1, "blas"):  # as implicit asks
        matrix = scipy.sparse.csr_matrix(run.data.train.to_scipy())
        als = AlternatingLeastSquares(128, iterations=2)
        als.fit(matrix, show_progress=False)
        rows = {user: matrix[user] for user in users}
        found["implicit ALS"] = asking(lambda user: als.recommend(user, rows[user]), users) | {
            "all_seconds": seconds(
                lambda: als.recommend(torch.arange(matrix.shape[0]).numpy(), matrix), 3
            )
        }
    return found


def updating(name):
    """Means over seeds, as two trainings differ by as much as an update gains."""
    runs = [one_update(name, seed) for seed in range(1 if name == "lightgcn_gowalla" else 3)]
    return {
        kind: {how: statistics.mean(run[kind][how] for run in runs) for how in found}
        for kind, found in runs[0].items()
    } | {"each": [run["recall"] for run in runs]}


def one_update(name, seed):
    """The new events are a random 2%. No run here ever sees the test part."""
    data = graphs.split(name)
    draws = torch.rand(data.train.num_edges, generator=torch.Generator().manual_seed(seed))
    is_new, fit = draws < 0.02, functools.partial(disen_ops.fit, seed=seed)
    whole = dataclasses.replace(data, test=Graph.from_edges([], [], data.test.shape))
    users, items = (ids.numpy() for ids in data.train.filtered(is_new).edges())
    events, runs = pd.DataFrame({"user": users, "item": items}), {}
    runs["before"] = fit(dataclasses.replace(whole, train=data.train.filtered(~is_new)))
    times = {
        "update": seconds(lambda: runs.update(update=runs["before"].update(events))),
        "retraining": seconds(lambda: runs.update(retraining=fit(whole))),
    }
    ranking = AllItemRanking(data.test, whole.seen())
    sides = {how: run.catalogues[0] for how, run in runs.items()}
    recalls = {
        how: ranking(side.scorers[side.pick(None)])["recall@20"].mean().item()
        for how, side in sides.items()
    }
    return {"recall": recalls, "seconds": times}


def tables(found):
    def cases(kind):
        return [
            (f"`{n.split()[1]}`", each) for n, each in found.items() if n.startswith(f"{kind} ")
        ]

    built, columns = (
        found.get("building", {}),
        ["one_ms", "threads_ms", "all_seconds", "command_seconds"],
    )
    return {
        "building": table(
            ["Library", "Seconds", "Times ours", "Peak GB"],
            (
                [
                    n,
                    number(r["seconds"]),
                    f"{r['seconds'] / built[OURS]['seconds']:.1f}",
                    f"{r['peak_gb']:.2f}",
                ]
                for n, r in built.items()
            ),
        ),
        "choosing": table(
            ["Data", "Validation", "Test", "Whole comparison, seconds"],
            (
                [
                    n,
                    *(
                        f"{x['kept']:.4f} of {x['full']:.4f}: {x['kept'] / x['full']:.1%}"
                        for x in (r["valid"], r["test"])
                    ),
                    f"{r['seconds']:.1f}",
                ]
                for n, r in cases("choosing")
            ),
        ),
        "lists": table(
            [
                "Data",
                "Scorer",
                "One user, ms",
                "Four threads, ms",
                "Everyone, seconds",
                "`--all`, seconds",
            ],
            (
                [n, scorer, *(number(r[key]) if key in r else "" for key in columns)]
                for n, each in cases("lists")
                for scorer, r in each.items()
            ),
        ),
        "updating": table(
            ["Data", "Before", "Updated", "Retrained", "Update, seconds", "Retraining, seconds"],
            (
                [
                    n,
                    *(f"{x:.4f}" for x in r["recall"].values()),
                    *map(number, r["seconds"].values()),
                ]
                for n, r in cases("updating")
            ),
        ),
    }


if __name__ == "__main__":
    plan = {"building": building}
    for case, names in ((choosing, SPARSE), (lists, SPARSE[::2]), (updating, SPARSE)):
        plan |= {f"{case.__name__} {name}": functools.partial(case, name) for name in names}
    stored.measure("serving", plan)
    (ROOT / "docs/serving.md").write_text(filled("docs/serving.md", tables(stored.read("serving"))))
