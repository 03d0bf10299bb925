import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import info_nce, reference

from .parity import assert_parity, batches, seeds, variable, widths

reductions = st.sampled_from(["mean", "sum", "none"])
temperatures = st.sampled_from([1.0, 0.2, 0.02, 0.001])


@given(seeds, batches, st.none() | batches, widths, temperatures, reductions)
def test_parity(device, seed, rows, others, width, temperature, reduction):
    torch.manual_seed(seed)
    assert_parity(
        "info_nce",
        device,
        anchor=variable(rows, width),
        positive=variable(rows, width),
        negatives=variable(others, width) if others else None,
        temperature=temperature,
        reduction=reduction,
        terms=1 / temperature,
    )


def test_many_rows(device, threads):
    views = {"anchor": variable(700, 32), "positive": variable(700, 32)}
    assert_parity("info_nce", device, **views, temperature=0.1, reduction="sum")


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("learned", ["anchor", "positive", "negatives"])
def test_one_input_needs_a_gradient(device, learned, reduction):
    views = {name: torch.randn(60, 9) for name in ("anchor", "positive", "negatives")}
    views[learned].requires_grad_()
    assert_parity("info_nce", device, **views, temperature=0.5, reduction=reduction)
    if learned != "negatives":
        del views["negatives"]
        assert_parity("info_nce", device, **views, temperature=0.5, reduction=reduction)


@pytest.mark.parametrize("temperature", [0.01, 1.0])
def test_one_identity_as_both_views(device, temperature):
    view = torch.eye(2, device=device, requires_grad=True)
    loss = info_nce(view, view, temperature=temperature)
    assert loss.item() == pytest.approx(math.log1p(math.exp(-1 / temperature)), abs=1e-7)
    twin = torch.eye(2, dtype=torch.float64, requires_grad=True)
    loss.backward()
    reference.info_nce(twin, twin, temperature=temperature).backward()
    torch.testing.assert_close(view.grad.cpu(), twin.grad.float())


def test_zero_vector_gets_no_gradient(device):
    anchor, positive = torch.randn(2, 10, 8)
    anchor[3], positive[4] = 0, 1e-14
    views = {"anchor": anchor.requires_grad_(), "positive": positive.requires_grad_()}
    found = assert_parity("info_nce", device, **views, temperature=0.2)
    assert not found["anchor"][3].any()
    assert not found["positive"][4].any()
