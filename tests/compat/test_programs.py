"""A deferred tensor never gives another result than torch's."""

import os
import warnings

import pytest
import torch

from disen_ops.compat import accelerate

from . import programs

COUNT = int(os.environ.get("DISEN_OPS_PROGRAMS", 1200))


def assert_same(ours, theirs):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs
        return
    assert ours.requires_grad == theirs.requires_grad
    finite = theirs.detach().double().nan_to_num(0, 0, 0)
    scale = max(1, finite.abs().max().item())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * scale, equal_nan=True)


@pytest.mark.usefixtures("deferring_small")
@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, COUNT), marks=pytest.mark.long)]
)
def test_random_programs(seeds):
    warnings.simplefilter("ignore")
    fused = 0
    for seed in seeds:
        lines = programs.program(seed)
        expected = programs.run(lines)
        with accelerate() as acceleration:
            found = programs.run(lines)
        fused += "Fused into" in acceleration.report()
        try:
            for ours, theirs in zip(found, expected, strict=True):
                assert_same(ours, theirs)
        except (AssertionError, ValueError) as error:
            error.add_note(f"seed {seed}: {lines}")
            raise
    assert fused > len(seeds) / 5
