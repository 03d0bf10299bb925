import pytest
import torch

from disen_ops.common.adam import Adam
from tests.processes import python


@pytest.mark.parametrize("extra", [{}, {"amsgrad": True, "weight_decay": 0.1, "lr": 0.3}])
def test_it_takes_the_steps_of_torchs_adam(extra):
    def trained(make, scale):
        torch.manual_seed(0)
        a, b, unused = (torch.randn(5, 3, requires_grad=True) for _ in range(3))
        adam = make([{"params": [unused, a]}, {"params": b, **extra}], lr=0.1, betas=(0.5, 0.8))
        for share in (1.0, 0.5, 0.25):
            scale(adam, share)
            adam.zero_grad()
            (a @ b.T).sin().sum().backward()
            adam.step()
        return torch.cat([a, b, unused])

    def scale(adam, share):
        for group in adam.param_groups:
            group["lr"] = share * group.setdefault("given", group["lr"])

    theirs = trained(lambda *groups, **given: torch.optim.Adam(*groups, **given, fused=True), scale)
    assert torch.equal(trained(Adam, Adam.scale_rates), theirs)


@pytest.mark.long
def test_training_imports_no_compiler():
    code = "import sys; from tests.samples import fit; fit('lightgcn', epochs=1)"
    assert python("-c", code + "; print('torch._dynamo' in sys.modules)").stdout == "False\n"
