"""Sampling and evaluation for other people's training loops."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch

from disen_ops import Graph
from disen_ops.compat import ranking_metrics, sample_negatives, sample_triples

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")

SEEN = np.array([[1, 0, 2, 0, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 1]], dtype=np.float32)
KINDS = [
    *(scipy.sparse.coo_matrix, scipy.sparse.csr_array, scipy.sparse.dok_matrix, np.asarray),
    torch.tensor,
    lambda m: torch.tensor(m).to_sparse_csr(),
    lambda m: Graph.from_torch(torch.tensor(m)),
    lambda m: scipy.sparse.csr_array((m.ravel(), np.tile(range(5), 3), range(0, 16, 5))),  # zeros
]


@pytest.mark.parametrize("kind", KINDS)
def test_negatives_are_uniform_over_unseen_items(kind):
    drawn = sample_negatives(kind(SEEN), np.arange(3, dtype=np.int32), 4000)
    shares = torch.stack([row.bincount(minlength=5) / 4000 for row in drawn]).numpy()
    assert ((shares > 0) == (SEEN == 0)).all()
    np.testing.assert_allclose(shares, (SEEN == 0) / (SEEN == 0).sum(1, keepdims=True), atol=0.04)


def test_negatives_follow_the_seed_and_edits():
    matrix, draws = scipy.sparse.csr_array(SEEN), []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(sample_negatives(matrix, [0, 1, 1, 2]))
    assert torch.equal(*draws)
    matrix.indices[-1] = 3
    assert sample_negatives(matrix, [2]).tolist() == [4]


def test_triples():
    matrix = scipy.sparse.coo_matrix(SEEN)
    assert sorted(sample_triples(matrix)[:, :2].tolist()) == np.argwhere(SEEN).tolist()
    for by_user, share in ((False, 1 / 3), (True, 1 / 2)):
        users, items, negatives = sample_triples(matrix, 4000, by_user=by_user).T
        assert SEEN[users, items].all()
        assert not SEEN[users, negatives].any()
        assert (users == 0).float().mean() == pytest.approx(share, abs=0.04)


def literal(scores, held_out, allowed, k):
    rows = []
    for user in np.flatnonzero(held_out.any(axis=1)):
        best = sorted(allowed[user], key=lambda item: -scores[user, item])[:k]
        gains = [
            1 / math.log2(place + 2) for place, item in enumerate(best) if held_out[user, item]
        ]
        relevant = held_out[user].sum()
        ideal = sum(1 / math.log2(place + 2) for place in range(min(k, relevant)))
        rows.append((len(gains) / relevant, sum(gains) / ideal, bool(gains)))
    return dict(zip((f"recall@{k}", f"ndcg@{k}", f"hr@{k}"), np.mean(rows, axis=0), strict=True))


@pytest.mark.parametrize("among", ["all", "shared", "own"])
def test_metrics_match_a_loop(among):
    users, items, draws = torch.randn(30, 8), torch.randn(25, 8), torch.rand(30, 25).numpy()
    held_out, seen = draws < 0.1, draws > 0.7
    own = torch.rand(30, 25).argsort()[:, :12]
    own[::2, -3:] = -1
    candidates = {"all": None, "shared": own[1], "own": own}[among]
    lists = (torch.arange(25) if candidates is None else candidates).expand(30, -1).tolist()
    allowed = [[i for i in ids if i >= 0 and not seen[u, i]] for u, ids in enumerate(lists)]
    found = ranking_metrics(
        *(users.requires_grad_(), items.numpy(), scipy.sparse.coo_matrix(held_out)),
        exclude=scipy.sparse.csr_matrix(seen),
        candidates=candidates,
        k=(3, 40),
    )
    scores = (users @ items.T).detach().numpy()
    expected = literal(scores, held_out, allowed, 3) | literal(scores, held_out, allowed, 40)
    assert found == pytest.approx(expected)


def test_a_repeated_negative_counts_twice_and_a_repeated_hit_once():
    items = torch.tensor([[1.0], [2], [0]])
    found = ranking_metrics(torch.ones(1, 1), items, [0], candidates=[[0, 1, 1, 0, 2]], k=5)
    assert found == {"recall@5": 1, "ndcg@5": 0.5, "hr@5": 1}


def test_equal_scores_do_not_favour_the_first_candidate():
    candidates = torch.rand(2000, 50).argsort()[:, :10]
    tables = torch.zeros(2000, 2), torch.zeros(50, 2)
    found = ranking_metrics(*tables, candidates[:, 0], candidates=candidates, k=1)
    assert found["hr@1"] == pytest.approx(0.1, abs=0.03)


def test_bad_input():
    users, items = torch.ones(3, 2), torch.ones(5, 2)
    for call, message in (
        (lambda: sample_negatives(np.ones((1, 2)), [0]), "user 0 has every item"),
        (lambda: sample_negatives(SEEN, [-1]), r"users must lie in \[0, 3\)"),
        (lambda: sample_negatives(SEEN, [0.5]), "integer ids"),
        (lambda: sample_negatives({0: [1]}, [0]), "matrix, not dict"),
        (lambda: sample_triples(SEEN, -1), "whole number"),
        (lambda: sample_triples(0 * SEEN), "is empty"),
        (lambda: ranking_metrics(users, items, SEEN.T), r"held_out must be \[users, items\]"),
        (lambda: ranking_metrics(users, items, [1]), "one a user"),
        (lambda: ranking_metrics(users, items, 0 * SEEN), "is empty"),
        (lambda: ranking_metrics(users, items.T, SEEN), r"\[U, D\] and \[I, D\]"),
        (lambda: ranking_metrics(users * torch.nan, items, SEEN), "NaN"),
        (lambda: ranking_metrics(users, items, SEEN, k=0), "k must be"),
        (lambda: ranking_metrics(users, items, SEEN, candidates=[[1]]), "candidates must be"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
