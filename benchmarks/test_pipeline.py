"""What surrounds the kernels: reading, building graphs, sampling and evaluation."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

from disen_ops import Graph
from disen_ops.data.loading import load_split
from disen_ops.data.options import DataOptions
from disen_ops.data.sampling import NegativeSampler
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import Walk
from disen_ops.models.embeddings import Embeddings
from disen_ops.scoring.mixture import Mixture
from disen_ops.scoring.neighbours import WITHIN, Hop
from disen_ops.scoring.scorer import best_items
from disen_ops.scoring.walk import WalkConfig

from . import graphs, workloads
from .race import OURS, Workload
from .workloads import GOWALLA, variables

each_size = pytest.mark.parametrize("data", ["small", GOWALLA])


def shuffled_edges(graph):
    order = torch.randperm(graph.num_edges, generator=torch.Generator().manual_seed(0))
    return [ids[order] for ids in graph.edges()]


def titled(work, graph, calls):
    return Workload(f"{work}, {graph.num_edges:,} edges", calls, None)


@each_size
def test_reading(race, data, tmp_path):
    graph, file = graphs.interactions(data), tmp_path / "events.csv"
    users, items = (ids.numpy().astype(str) for ids in shuffled_edges(graph))
    pd.DataFrame({"user": "u" + users, "item": "i" + items}).to_csv(file, index=False)

    def ours():
        train = load_split(file, DataOptions(valid_share=0, test_share=0)).train
        return [train.degrees().float(), train.T.degrees().float()]

    def with_pandas():
        table = pd.read_csv(file, dtype=str, engine="pyarrow")
        codes = [table[name].str.strip().factorize(sort=True)[0] for name in table]
        matrix = scipy.sparse.csr_array((np.ones(len(table), np.float32), codes))
        return [torch.tensor(np.diff(m.indptr)).float() for m in (matrix, matrix.tocsc())]

    race(titled("CSV to a graph", graph, {OURS: ours, "pandas and scipy": with_pandas}), brief=True)


@each_size
def test_adjacency(race, data):
    graph = graphs.interactions(data)
    rows, cols = shuffled_edges(graph)

    def with_scipy():
        ones = np.ones(len(rows), np.float32)
        matrix = scipy.sparse.csr_array((ones, (rows.numpy(), cols.numpy())), graph.shape)
        by_row, by_col = (np.maximum(matrix.sum(axis), 1) ** -0.5 for axis in (1, 0))
        matrix.data *= by_row.repeat(np.diff(matrix.indptr)) * by_col[matrix.indices]
        return [torch.from_numpy(np.concatenate([matrix.data, matrix.tocsc().data]))]

    def ours():
        return [Graph.from_edges(rows, cols, graph.shape).bipartite().normalized().weight]

    race(titled("edges to an adjacency", graph, {OURS: ours, "scipy": with_scipy}), brief=True)


@each_size
def test_negatives(race, data):
    graph = graphs.interactions(data)
    (rows, cols), items, sampler = graph.edges(), graph.shape[1], NegativeSampler(graph)
    keys, users = rows * items + cols, shuffled_edges(graph)[0][:10_240]

    def by_rejection():
        picks, open_rows = torch.empty_like(users), torch.arange(len(users))
        while len(open_rows):
            picks[open_rows] = drawn = torch.randint(items, open_rows.shape)
            asked = users[open_rows] * items + drawn
            found = keys[torch.searchsorted(keys, asked).clamp_(max=len(keys) - 1)]
            open_rows = open_rows[found == asked]
        return picks

    calls = {  # the draws differ, so only their number is compared
        name: lambda draw=draw: [torch.tensor(float(len(draw())))]
        for name, draw in {OURS: lambda: sampler.sample(users), "rejection": by_rejection}.items()
    }
    race(titled(f"{len(users):,} negatives", graph, calls), brief=True)


def masked_topk(scores_of, train, users):
    best = []
    for block in users.split(128):
        owner, edges = train.row_edges(block)
        scores = scores_of(block)
        scores[owner, train.cols[edges]] = -torch.inf
        best.append(scores.topk(40))
    return [torch.cat(part) for part in zip(*best, strict=True)]


@each_size
def test_evaluation(race, data):
    graph = graphs.interactions(data)
    held = torch.arange(graph.num_edges) % 10 == 0
    train, test = graph.filtered(~held), graph.filtered(held)
    tables = [t.detach() for t in variables("cpu", *[(size, 32) for size in graph.shape])]
    ranking = AllItemRanking(test, train, [40])

    def plain():
        ranked = masked_topk(lambda b: tables[0][b] @ tables[1].T, train, ranking.users)[1]
        return [ranking.hits(ranked).sum(dim=1) / test.degrees()[ranking.users]]

    calls = {OURS: lambda: [ranking(Embeddings(*tables))["recall@40"]], "expert torch": plain}
    race(titled("Recall@40 of all users", graph, calls), brief=True)


@each_size
def test_walk(race, data):
    graph = graphs.interactions(data)
    near, users = Hop(graph, graph).strongest(WalkConfig(), WITHIN), torch.arange(288)
    nothing = Mixture.of_bias(torch.zeros(graph.shape[1]))
    walk = dataclasses.replace(nothing, walk=Walk(Sparse.pattern(graph), near))
    histories, matrix = graph.to_scipy(), near.to_scipy()
    seen = graph.select(users)

    def scores(block):
        return F.normalize(torch.from_numpy((histories[block.numpy()] @ matrix).toarray()))

    calls = {
        OURS: lambda: best_items(walk, users, 40, seen)[:1],
        "scipy": lambda: masked_topk(scores, graph, users)[:1],
    }
    race(titled(f"the walk's top 40 for {len(users)} users", graph, calls), brief=True)


@pytest.mark.parametrize("workload", [workloads.neighbours, workloads.blend])
def test_serving_op(race, workload):
    race(workload(), brief=True)
