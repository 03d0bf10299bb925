import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, native
from tests.conftest import on_backend
from tests.ops.screening import CASES, spoiled
from tests.parity import (
    assert_exact_topk,
    assert_parity,
    batches,
    patterns,
    random_graph,
    run,
    seeds,
    variable,
    whole_numbers,
    widths,
)


@given(
    seeds, batches, batches, widths, st.sampled_from([0, 1, 2, 10, 40, 300]), st.none() | patterns
)
def test_parity(device, seed, queries, items, width, k, pattern):
    torch.manual_seed(seed)
    exclude = random_graph(pattern, queries, items) if pattern else None
    tables = {"queries": whole_numbers(queries, width), "items": whole_numbers(items, width)}
    assert_exact_topk(device, **tables, k=k, exclude=exclude)


@pytest.mark.parametrize(
    ("queries", "width"), [(1, 5), (1, 16), (2, 33), (4, 64), (3, 300), (50, 16), (300, 16)]
)
def test_many_items(device, threads, queries, width):
    tables = {"queries": whole_numbers(queries, width), "items": whole_numbers(9_000, width)}
    assert_exact_topk(device, **tables, k=40, exclude=random_graph("skewed", queries, 9_000))


def test_the_reference_in_blocks():
    tables = {"queries": whole_numbers(900, 4), "items": whole_numbers(20_000, 4)}
    assert_exact_topk("cpu", **tables, k=3, exclude=random_graph("skewed", 900, 20_000))


def test_scores_have_gradients(device):
    assert_parity("topk", device, queries=variable(30, 9), items=variable(200, 9), k=7)


def test_k_above_the_unseen_items(device):
    seen = Graph.from_edges([0, 0, 1, 1, 1], [0, 2, 0, 1, 2], (2, 3))
    found = run("topk", device, queries=variable(2, 4), items=variable(3, 4), k=4, exclude=seen)
    assert found["ids"].tolist() == [[1, -1, -1, -1], [-1] * 4]
    assert (found["out"] == -torch.inf).equal(found["ids"] < 0)
    assert not found["queries"][1].any()
    assert not found["items"][[0, 2]].any()


def test_ties_go_to_the_lower_id(device):
    found = run("topk", device, queries=torch.zeros(1, 3), items=torch.randn(500, 3), k=4)
    assert found["ids"].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("width", [1, 32])
def test_nan_ranks_first_and_minus_infinity_is_still_an_item(device, width):
    items = torch.tensor([[1.0], [-torch.inf], [torch.nan], [torch.inf], [torch.nan]])
    found = assert_exact_topk(
        device, queries=torch.ones(1, width), items=items.repeat(1, width), k=6
    )
    assert found["ids"].tolist() == [[2, 4, 3, 0, 1, -1]]


@pytest.mark.long
@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("case", CASES)
def test_screening_loses_nothing(isa, case):
    for width, k in ((16, 20), (37, 1), (128, 10)):
        tables = (torch.randint(-300, 301, (rows, width)).float() for rows in (250, 4_001))
        with on_backend(isa):
            exclude = random_graph("skewed", 250, 4_001)
            assert_exact_topk("cpu", **spoiled(case, *tables), k=k, exclude=exclude)
