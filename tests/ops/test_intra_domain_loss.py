import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import intra_domain_loss
from tests.parity import assert_parity, batches, seeds, variable, widths

SETTINGS = {"temperature": 0.2, "steps": 4, "affinity_temperature": 0.3, "alpha": 0.5}


@given(
    seeds, batches, st.integers(1, 6), widths, st.integers(0, 5), st.sampled_from([1, 0.2, 0.001])
)
def test_parity(device, seed, rows, intents, width, steps, temperature):
    torch.manual_seed(seed)
    assert_parity(
        "intra_domain_loss",
        device,
        online=variable(rows, intents, width),
        target=torch.randn(rows, intents, width),
        temperature=temperature,
        steps=steps,
        affinity_temperature=[1, 0.2, 0.001][seed % 3],
        alpha=seed % 4 / 4,
        terms=1 / temperature,
    )


def test_many_rows(device, threads):
    views = {"online": variable(430, 3, 16), "target": torch.randn(430, 3, 16)}
    assert_parity("intra_domain_loss", device, **views, **SETTINGS, terms=0)


def test_target_is_a_constant():
    online, target = variable(9, 2, 4), variable(9, 2, 4)
    intra_domain_loss(online, target, **SETTINGS).backward()
    assert target.grad is None
    assert online.grad.any()
