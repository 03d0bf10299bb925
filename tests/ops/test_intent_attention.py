import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.parity import assert_parity, batches, seeds, variable, widths


@given(seeds, batches, widths, st.sampled_from([1, 2, 5, 63, 64, 65, 128, 300]))
def test_parity(device, seed, rows, width, intents):
    torch.manual_seed(seed)
    prototypes = (torch.randn(width, intents) / width**0.5).requires_grad_()
    assert_parity("intent_attention", device, x=variable(rows, width), prototypes=prototypes)


@pytest.mark.parametrize(("rows", "width"), [(3_001, 32), (1_021, 128)])
def test_many_rows(device, threads, rows, width):
    arguments = {"x": variable(rows, width), "prototypes": variable(width, 128)}
    assert_parity("intent_attention", device, **arguments)


def test_kept_probabilities_have_the_declared_shape():
    torch.library.opcheck(
        torch.ops.disen.intent_attention, (variable(50, 64), variable(64, 9), True)
    )


def test_large_logits(device):
    x = (300 * torch.randn(50, 8)).requires_grad_()
    assert_parity("intent_attention", device, x=x, prototypes=variable(8, 200))
