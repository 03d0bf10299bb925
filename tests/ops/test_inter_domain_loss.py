import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import inter_domain_loss
from tests.parity import assert_parity, batches, seeds, variable, widths


def inputs(rows, intents, width):
    return {
        "decoded": variable(rows, intents, width),
        "target": torch.randn(rows, intents, width),
        "log_prior": (3 * torch.randn(rows, intents)).log_softmax(dim=-1).requires_grad_(),
        "walk": (2 * torch.randn(rows, rows)).softmax(dim=-1),
    }


@given(seeds, batches, st.integers(1, 6), widths, st.sampled_from([1, 0.2, 0.03, 0.02, 0.001]))
def test_parity(device, seed, rows, intents, width, temperature):
    torch.manual_seed(seed)
    arguments = inputs(rows, intents, width)
    assert_parity(
        "inter_domain_loss", device, **arguments, temperature=temperature, terms=1 / temperature
    )


def test_many_rows(device, threads):
    assert_parity("inter_domain_loss", device, **inputs(430, 4, 16), temperature=0.2, terms=0)


@pytest.mark.parametrize("temperature", [0.5, 0.01])
def test_priors_far_from_normalised(device, temperature):
    arguments = inputs(30, 3, 8)
    log_prior = torch.tensor([-500.0, -torch.inf, -700.0]).repeat(30, 1)
    arguments["log_prior"] = log_prior.requires_grad_()
    assert_parity("inter_domain_loss", device, **arguments, temperature=temperature)


def test_target_and_walk_are_constants():
    arguments = {name: value.requires_grad_() for name, value in inputs(9, 2, 4).items()}
    inter_domain_loss(**arguments, temperature=0.5).backward()
    assert [name for name, value in arguments.items() if value.grad is None] == ["target", "walk"]
