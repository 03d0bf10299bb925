"""What the default models are measured against: implicit's ALS, and LightGCN on a joint graph."""

import functools
import time

import scipy.sparse
import torch
from threadpoolctl import threadpool_limits

from disen_ops.data.joint import joint_graph
from disen_ops.data.problem import problems_of
from disen_ops.data.split import union
from disen_ops.evaluation.protocols import Validation, judge_of
from disen_ops.models import Embeddings, LightGCN, LightGCNConfig, Model
from disen_ops.models.recipe import RECIPE

CPU = torch.device("cpu")
LADDERS = {"alpha": (1, 3, 10, 30, 100), "regularization": (3, 10, 30, 100, 300, 1000)}
LADDERS["factors"] = (32, 64, 128, 256)


def _als(train, settings, iterations, each=None):
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):  # as implicit asks; it has threads of its own
        als = AlternatingLeastSquares(**settings, iterations=iterations, random_state=0)

        def tables():
            return Embeddings(*map(torch.from_numpy, (als.user_factors, als.item_factors)))

        matrix = scipy.sparse.csr_matrix(train.binary().to_scipy())
        als.fit(matrix, show_progress=False, callback=each and (lambda *_: each(tables())))
    return tables()


def als_settings(data):
    """Climbs each ladder on validation, until no neighbour is better."""
    data = data.with_validation(0)
    validate = Validation(problems_of(data, CPU), 0, RECIPE["validation_users"])

    @functools.cache
    def score(*values):
        return validate([_als(data.train, dict(zip(LADDERS, values, strict=True)), 6)])["score"]

    best, before = (10, 100, 128), None
    while best != before:
        before = best
        for place, ladder in enumerate(LADDERS.values()):
            at = ladder.index(best[place])
            near = ((*best[:place], v, *best[place + 1 :]) for v in ladder[max(at - 1, 0) : at + 2])
            best = max(near, key=lambda values: score(*values))
    return dict(zip(LADDERS, best, strict=True))


def als(whole, settings, iterations=15):
    """Its curve, without the time of validation; and its test figures at its best iteration. Like
    our models, it then learns any validation edges that were taken from training."""
    data, curve, marks = whole.with_validation(0), [], [time.perf_counter()]
    (problem,) = problems_of(data, CPU)
    validate = Validation([problem], 0, RECIPE["validation_users"])

    def each(tables):
        seconds = time.perf_counter() - marks[-1] + (curve[-1][0] if curve else 0)
        curve.append([seconds, validate([tables])["score"]])
        marks.append(time.perf_counter())

    marks.append(time.perf_counter())
    _als(data.train, settings, iterations, each)
    best = max(range(iterations), key=lambda at: curve[at][1])
    train = data.train if data is whole else union(data.train, data.valid)
    return {
        "curve": curve,
        "test": judge_of(problem, 0)(_als(train, settings, best + 1), "test")[0],
    }


class JointLightGCN(Model):
    """One graph of both domains, in which a shared user is one node; with DisCo's popularity."""

    config_class, domain_count = LightGCNConfig, 2

    def __init__(self, a, b, overlap, config):
        super().__init__(config)
        graph, self.places = joint_graph(a, b, overlap)
        self.inner, self.users = LightGCN(graph, config), (a.shape[0], b.shape[0])
        self.newcomers = torch.nn.ModuleList(
            config.objective_on(each).for_newcomers(ids)
            for each, ids in zip((a, b), overlap.T, strict=True)
        )

    def start(self, *graphs):
        self.inner.start(joint_graph(*graphs)[0])

    def batches(self, a, *_):
        return self.inner.batches(a)

    def loss(self, *batch):
        return self.inner.loss(*batch)

    def calibrate(self, score):
        for objective in self.newcomers:
            objective.calibrate(score)

    def embeddings(self):
        total = self.inner.encode()
        sides = [
            total[nodes].tensor_split([n]) for nodes, n in zip(self.places, self.users, strict=True)
        ]
        return [
            Embeddings(
                objective.scoring_users(sides[side][0]),
                objective.scoring_items(sides[side][1]),
                objective.scoring_users(sides[1 - side][0]),
            )
            for side, objective in enumerate(self.newcomers)
        ]
