import torch
from hypothesis import given
from hypothesis import strategies as st

from .parity import assert_parity, batches, seeds, variable, widths


@given(seeds, batches, widths, st.sampled_from([1, 2, 5, 63, 64, 65, 128, 300]))
def test_parity(device, seed, rows, width, intents):
    torch.manual_seed(seed)
    prototypes = (torch.randn(width, intents) / width**0.5).requires_grad_()
    assert_parity("intent_attention", device, x=variable(rows, width), prototypes=prototypes)


def test_many_rows(device, threads):
    assert_parity("intent_attention", device, x=variable(3_001, 32), prototypes=variable(32, 128))


def test_large_logits(device):
    x = (300 * torch.randn(50, 8)).requires_grad_()
    assert_parity("intent_attention", device, x=x, prototypes=variable(8, 200))
