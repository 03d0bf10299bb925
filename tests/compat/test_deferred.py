"""The ways in which published code spells its losses and layers reach the fused ops."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from disen_ops.compat import accelerate, torch_scatter
from disen_ops.compat.deferred import fusing
from disen_ops.compat.deferred.tensor import Deferred
from tests.parity import variable

from .helpers import report_of_same_results, sped_up, with_gradients

N, D = 96, 8
LABELS = torch.arange(N)
small = pytest.mark.usefixtures("deferring_small")


def over_norms(a, b):
    norms = torch.einsum("i,j->ij", a.norm(dim=1), b.norm(dim=1))
    weights = torch.exp(torch.einsum("ik,jk->ij", a, b) / norms / 0.5)
    positives = weights[np.arange(N), np.arange(N)]
    return -torch.log(positives / (weights.sum(dim=1) - positives))


def in_blocks(a, b):
    weights = torch.cat([(a @ half.t()).exp() for half in (b, a)], dim=-1)
    return weights[:, N:].diag() / weights.sum(1)


def positive_first(a, b):
    logits = torch.cat([(a * b).sum(1, keepdim=True), a @ b.T], dim=1)
    logits /= 0.2
    return F.cross_entropy(logits, torch.zeros_like(LABELS))


def both_directions(a, b):
    logits = a[0, 0].exp() * a @ b.t() * b[0, 0].exp()
    return F.cross_entropy(logits, LABELS) + nn.CrossEntropyLoss()(logits.T, LABELS)


def diagonal_assigned(a, b):
    logits = a @ b.T
    logits[range(N), range(N)] = -1e9
    return logits.logsumexp(dim=0)


def by_hand(a, b):
    weights = (a @ b.T).exp()
    return (weights / (weights.sum(1, keepdim=True) + 1e-8)).diagonal().log().mean()


SCORES = {
    "exp and sum": lambda a, b: torch.sum(torch.exp(torch.mm(a, b.T) / 0.2), axis=1).log(),
    "all nodes": lambda a, b: torch.exp(a[:70].matmul(b.transpose(0, 1)) * 2).sum(-1),
    "log_softmax": lambda a, b: torch.diag(F.log_softmax((a @ b.T) / 0.2, dim=1)),
    "softmax": lambda a, b: (a @ b.T).softmax(0).gather(1, LABELS.flip(0)[:, None]),
    "a column": lambda a, b: -(a @ b.T).log_softmax(-1)[:, 0],
    "linear": lambda a, b: F.cross_entropy(F.linear(a, b, b[:, 0]), LABELS - 1, ignore_index=-1),
    "cosine": lambda a, b: F.cosine_similarity(a[:, None], b[None], dim=2).logsumexp(1),
    "uniformity": lambda a, b: torch.pdist(F.normalize(a + b)).pow(2).mul(-2).exp().mean().log(),
    "filled": lambda a, b: (a @ b.T).fill_diagonal_(-torch.inf).exp().mean(),
    "masked": lambda a, b: (a @ b.T).masked_fill(torch.eye(N).bool(), -9e15).logsumexp(1),
    "shifted": lambda a, b: (1 - a @ b.T - a[:, :1]).logsumexp((0, 1)),
    **{f.__name__: f for f in (over_norms, in_blocks, positive_first, both_directions, by_hand)},
    "diagonal_assigned": diagonal_assigned,
}


def assert_fused(op, run):
    report = report_of_same_results(run)
    assert op in sped_up(report)
    assert "Computed in full" not in report


@small
@pytest.mark.parametrize("name", SCORES)
def test_scores(name):
    a, b = ((0.4 * torch.randn(N, D)).requires_grad_() for _ in range(2))

    def run():
        """The rows' gradients are equal and then unequal, as a line learns which they are."""
        outs = (reduce(SCORES[name](a, b)) for reduce in (torch.mean, *[torch.clone] * 3))
        return [each for out in outs for each in with_gradients(out, a, b)]

    assert_fused("logsumexp_scores", run)


@small
@pytest.mark.parametrize(
    "reduce", [lambda s: (s**2).mean(), lambda s: s.sum(0), lambda s: s.sigmoid().diag(3)]
)
def test_scores_that_need_no_kernel(reduce):
    a, b = variable(N, D), variable(N, D)
    report = report_of_same_results(lambda: with_gradients(reduce(a @ b.T), a, b))
    assert "Computed in full" not in report


@small
def test_the_fused_ops_on_every_back_end(device):
    a, x = (variable(rows, D).detach().to(device).requires_grad_() for rows in (N, 20))
    rows, cols = torch.randint(20, (2, 200), device=device)

    def run():
        dots = masks(x, a[:D], rows, cols)
        loss = over_norms(a, a.cos()).mean() + messages(x, a[:D], rows, cols).sum() * dots.mean()
        return with_gradients(loss, a, x)

    assert_fused("logsumexp_scores", run)


@small
def test_a_diagonal_that_dwarfs_its_row_cancels():
    a = F.normalize(torch.randn(N, D))
    with accelerate():
        weights = torch.exp(a @ a.T / 0.02)
        assert (weights.sum(1) - weights.diag() >= 0).all()


@small
@pytest.mark.parametrize("fill", [-torch.inf, -1024, 0.99])
def test_ranking_has_torch_s_order_of_ties(fill):
    users, items = torch.randn(N, D), torch.randn(90, D)
    users[3], items[7] = 0, items[8]
    seen = torch.rand(N, 90) < torch.linspace(0, 0.8 if fill < -1e9 else 1, N)[:, None]

    def run():
        scores = torch.sigmoid(users @ items.t()).view(-1).view(-1, 90)
        scores[:, 0] = -torch.inf
        scores[tuple(ids.tolist() for ids in seen.nonzero().T)] = fill
        best = torch.topk(scores, k=5)
        return best.values, best.indices

    assert_fused("topk", run)


def attention(x, w, rows, cols):
    left, right = (F.relu(F.linear(x[ids, :], w), inplace=True) for ids in (rows, cols))
    return F.linear(torch.concat([left, right], axis=1), w[:2].reshape(1, -1), w[0, :1])


def masks(x, w, rows, cols):
    heads, tails = (F.normalize(torch.index_select(x @ w, 0, ids)) for ids in (rows, cols))
    return torch.sum(heads * tails, dim=1)


def messages(x, w, rows, cols):
    weighted = w[0, rows % D].view(-1, 1) * x.index_select(-2, cols)
    return weighted.new_zeros(x.shape).scatter_add_(0, rows[:, None].expand_as(weighted), weighted)


def in_heads(x, w, rows, cols):
    queries, keys = ((x[ids] @ w).view([-1, 2, D // 2]) for ids in (rows, cols))
    weights = torch.einsum("ehd, ehd -> eh", queries, keys).clamp(-1, 1).exp()
    values = torch.einsum("eh, ehd -> ehd", weights, x[cols].view(-1, 2, D // 2))
    return torch.zeros(x.shape).index_add_(0, rows, values.view([-1, D]))


ROWS = {
    "heads": ("propagate", in_heads),
    "masks": ("edge_dot", masks),
    "cosine": ("edge_dot", lambda x, w, r, c: F.cosine_similarity(x[r], x[c] @ w)),
    "embedding": ("edge_dot", lambda x, w, r, c: (F.embedding(r, x) * w[0] * x[c] / 3).sum(-1)),
    "attention": ("rows of a table", attention),
    "norms": ("rows of a table", lambda x, w, r, c: (x[r] @ w).tanh().norm(dim=1)),
    "messages": ("propagate", messages),
    "index_add": ("propagate", lambda x, w, r, c: x.index_add(0, r, x[c] @ w)),
    "mean": ("propagate", lambda x, w, r, c: torch_scatter.scatter_mean(x[c] @ w, r, dim=0)),
}


@small
@pytest.mark.parametrize("order", ["repeats", "distinct", "sorted"])
@pytest.mark.parametrize("name", ROWS)
def test_rows(name, order):
    x, w, (op, layer) = variable(20, D), variable(D, D), ROWS[name]
    keys = torch.randint(380, (200,)) if order == "repeats" else torch.randperm(380)[:200]
    keys = keys.sort().values if order == "sorted" else keys
    assert_fused(op, lambda: with_gradients(layer(x, w, keys // 20, keys % 20), x, w))


@small
def test_a_row_that_is_never_gathered_may_hold_anything():
    x, w, ids = torch.randn(20, D), variable(D, D), torch.randint(19, (200,))
    x[19] = torch.nan
    assert_fused("edge_dot", lambda: with_gradients(((x[ids] @ w) * x[ids]).sum(1), w))


@small
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("layer", ["LGConv", "GCNConv", "SimpleConv"])
def test_pyg_s_layers(layer):
    pyg = pytest.importorskip("torch_geometric.nn")
    conv = pyg.GCNConv(D, D) if layer == "GCNConv" else getattr(pyg, layer)()
    x, edges = variable(20, D), torch.randint(20, (2, 200))
    assert_fused("propagate", lambda: with_gradients(conv(x, edges), x))


def test_only_large_tensors_are_deferred():
    a, ids = torch.randn(512, 32), torch.randint(512, (8192,))
    with accelerate():
        assert type(a @ a.T) is type(a[ids]) is Deferred
        assert type(a[:500] @ a.T) is type(a[ids[:8000]]) is torch.Tensor
    with accelerate(defer=False):
        assert type(a @ a.T) is torch.Tensor


@small
def test_a_line_that_never_fuses_stops_deferring():
    a, kinds = torch.randn(N, D), []
    with accelerate():
        for _ in range(fusing.PATIENCE + 1):
            kinds.append(type(scores := a @ a.T))
            scores.max()
    assert kinds == [Deferred] * fusing.PATIENCE + [torch.Tensor]


@small
def test_a_tensor_that_is_used_in_every_step_does_not_grow(monkeypatch):
    monkeypatch.setattr(fusing, "MAX_CALLS", 4)
    a = torch.randn(N, D)
    with accelerate() as acceleration:
        scores = a @ a.T
        for _ in range(5):
            scores.logsumexp(1)
    assert "Computed in full for `logsumexp`" in acceleration.report()


@small
def test_a_deferred_tensor_shows_as_torch_s():
    a = variable(N, D)
    expected = repr(a @ a.T), f"{a.detach() @ a.detach().T}"
    with accelerate():
        assert (repr(a @ a.T), f"{a.detach() @ a.detach().T}") == expected
        constant = a.detach() @ a.detach().T
        constant.max()
        assert type(constant) is torch.Tensor


@small
@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["script", "trace", "compile"])
def test_torch_s_compilers_take_a_deferred_tensor(tool):
    a = variable(N, D)
    compiled = {
        "script": lambda: torch.jit.script(sines),
        "trace": lambda: torch.jit.trace(sines, a @ a.T, check_trace=False),
        "compile": lambda: torch.compile(sines, backend="aot_eager", fullgraph=True),
    }[tool]
    report_of_same_results(lambda: with_gradients(compiled()(a @ a.T), a))


def sines(x):
    return x.sin().sum(0)


@small
def test_a_saved_view_of_an_edited_tensor_is_torch_s_error():
    a, ids = variable(20, D), torch.randint(20, (200,))
    with accelerate():
        rows = a[ids]
        dots = torch.einsum("ehd,ehd->eh", rows.view(200, 2, -1), rows.view(200, 2, -1))
        rows.retain_grad()
        rows.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            dots.sum().backward()


@small
def test_an_edit_that_autograd_cannot_follow_is_refused():
    with accelerate():
        view = (variable(N, D) @ variable(N, D).T).T
        of_the_view = view.T
        view.t_().mul_(2)
        with pytest.raises(RuntimeError, match="--no-defer"):
            (view.sum() + of_the_view.sum()).backward()
