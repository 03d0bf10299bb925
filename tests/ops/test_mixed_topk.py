import pytest
import torch

from disen_ops import Graph, backends, native, reference
from disen_ops.graph.terms import ItemTable, Terms, Walk
from disen_ops.ops.mixed_topk import mixed_topk
from disen_ops.scoring.mixture import Mixture
from tests.conftest import on_backend
from tests.ops.screening import CASES, spoiled
from tests.parity import ragged, run, sparse


def only(bias):
    return Terms(bias, torch.empty(0, 0), torch.empty(0), ItemTable(torch.empty(len(bias), 0)))


@pytest.mark.parametrize(("count", "items", "k"), [(1, 1, 3), (3, 47, 60), (101, 1_000, 20)])
@pytest.mark.parametrize(
    ("width", "weight", "is_timed"),
    [(0, 1.0, False), (5, 0.0, True), (129, 3.0, False), (33, 3.0, True), (128, None, False)],
)
def test_ranks_as_its_formula_does(device, count, items, k, width, weight, is_timed):
    """A timed log has weights on its histories, a rooted walk, and boosts. Others may have
    neighbours of either sign."""
    queries, table, scale = torch.randn(60, width), torch.randn(items, width), torch.rand(60) / 4
    histories, near = ragged(60, 30, 0.5), ragged(30, items, 0.3)
    bias, allowed, seen = torch.randn(items), torch.rand(items) < 0.8, ragged(9, items, 0.9)
    users, rows = torch.randint(60, (count,)), torch.randint(-1, 9, (count,))
    order, walk, boosts = torch.randperm(items), None, None
    truth = (queries * scale[:, None]) @ table.T + bias
    if weight is not None:
        histories = histories if is_timed else histories.sign()
        near = near if is_timed else near * torch.randn_like(near).sign()
        walk = Walk(sparse(histories), sparse(near), weight, root=is_timed)
        truth += weight * reference.unit(histories @ near) ** (0.5 if is_timed else 1)
    if is_timed:
        boosts = sparse(added := ragged(60, items, 0.3) * torch.randn(60, items))
        truth += added
    others, truth = (queries, scale, ItemTable(table), walk, boosts), truth[users]
    torch.testing.assert_close(Mixture(bias, *others).scores(users), truth)

    terms, exclude = Mixture(bias, *others).restricted(allowed), Graph.from_torch(seen)
    call = {"terms": terms, "users": users, "k": k, "exclude": exclude, "rows": rows}
    found = [run("mixed_topk", device, **call, order=order)]
    with backends.using("reference"):
        found.append(run("mixed_topk", "cpu", **call, order=order))
    is_out = ~allowed[order] | ((seen[rows] > 0) & (rows >= 0)[:, None])
    truth = truth[:, order].masked_fill(is_out, -torch.inf)
    truth = torch.cat([truth, torch.full((count, k), -torch.inf)], dim=1)
    for scores, ids in (each.values() for each in found):
        torch.testing.assert_close(scores, truth.topk(k).values)
        torch.testing.assert_close(scores, truth.gather(1, ids % truth.shape[1]))
        assert torch.equal(ids < 0, scores.isinf())


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("width", "k"), [(16, 20), (37, 1)])
def test_screening_many_users_loses_nothing(isa, case, width, k):
    """A few users at a time are not screened. Whole numbers make both ways exact."""
    tables = (torch.randint(-300, 301, (rows, width)).float() for rows in (230, 2_101))
    queries, items = spoiled(case, *tables).values()
    size = 2.0 ** {"tiny": -120, "huge": 90}.get(case, 0)
    bias = size * torch.randint(-9_000, 9_000, (len(items),))
    bias[torch.rand(len(items)) < 0.1] = -torch.inf
    walk = Walk(sparse(ragged(230, 30, 0.2)), sparse(ragged(30, len(items), 0.1)), size * 1e6)
    terms = Terms(bias, queries, torch.ones(230), ItemTable(items), walk)
    seen = ragged(230, len(items), 0.1)
    seen[7, 3:] = 1
    users, order, exclude = torch.randperm(230), torch.randperm(len(items)), Graph.from_torch(seen)
    with on_backend(isa):
        found = mixed_topk(terms, users, k, exclude, users, order)
        parts = [mixed_topk(terms, some, k, exclude, some, order) for some in users.split(50)]
    expected = tuple(map(torch.cat, zip(*parts, strict=True)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_ties_go_to_the_lower_place(device):
    def best(**more):
        terms, user = only(torch.arange(900).float() % 2), torch.tensor([0])
        return run("mixed_topk", device, terms=terms, users=user, k=3, **more)["ids"].tolist()

    exclude, order = Graph.from_edges([0], [2], (1, 900)), torch.arange(900).flip(0)
    assert best(exclude=exclude) == [[1, 3, 5]]
    assert best(exclude=exclude, order=order) == [[0, 4, 6]]
    assert best(order=order) == [[0, 2, 4]]


def test_nan_is_never_listed(device):
    terms = only(torch.tensor([torch.nan, 1, -torch.inf, torch.inf]))
    found = run("mixed_topk", device, terms=terms, users=torch.tensor([0]), k=3)
    assert found["ids"].tolist() == [[3, 1, -1]]


@pytest.mark.parametrize(("users", "items", "k"), [(0, 5, 2), (2, 0, 2), (2, 5, 0)])
def test_an_empty_axis(device, users, items, k):
    found = run("mixed_topk", device, terms=only(torch.ones(items)), users=torch.arange(users), k=k)
    assert found["ids"].equal(torch.full((users, k), -1))


def test_the_spread_needs_no_scores():
    queries, items = torch.randn(9, 5), torch.randn(300, 5) + 100
    expected = 1 / (queries.double() @ items.double().T).std(dim=1, correction=0)
    torch.testing.assert_close(ItemTable(items).inverse_spread(queries), expected.float())
