import pytest
import torch

from disen_ops import reference
from disen_ops.backends.selfcheck import converted, outcome
from disen_ops.ops.unit import unit


@pytest.mark.parametrize("shape", [(5,), (0, 3), (70, 33), (9, 4, 16)])
def test_matches_the_reference(device, shape):
    v = torch.randn(shape)
    if v.dim() > 1:
        v[::3] *= 1e-14
    arguments = {"v": v.requires_grad_()}
    found = outcome(unit, converted(arguments, device))
    torch.testing.assert_close(found, outcome(reference.unit, arguments))


def test_registration_and_bad_calls():
    v = torch.randn(6, 2, 5).transpose(0, 1)
    torch.library.opcheck(torch.ops.disen.unit, (v.requires_grad_(),))
    for bad in (torch.ones(()), torch.ones(3, 0), torch.ones(3, 2).long()):
        with pytest.raises((ValueError, RuntimeError), match="unit: "):
            torch.ops.disen.unit(bad)
    with pytest.raises((ValueError, RuntimeError), match="inverse_norm must have shape"):
        torch.ops.disen.unit_backward(v.detach(), v.detach(), torch.ones(2, 5))
