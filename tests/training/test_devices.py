"""Training and serving away from the CPU."""

from pathlib import Path

import pytest
import torch

import disen_ops
from disen_ops.models import MODELS
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer
from tests.processes import python
from tests.samples import DATA

PRESETS = [(name, preset) for name, kind in MODELS.items() for preset in kind.config_class.PRESETS]


@pytest.mark.long
@pytest.mark.parametrize("what", ["ops", *MODELS])
def test_no_step_waits_and_no_call_mixes_devices(what):
    result = python("-m", "tests.training.pretend_device", what, cwd=Path(__file__).parents[2])
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_the_step_of_fixed_shapes_is_the_same_step(name, preset, monkeypatch):
    kind, data = MODELS[name], DATA[MODELS[name].domain_count]
    config = kind.config_class.preset(preset, dim=8, batch_size=200)
    model = built(kind, data, config, 0, torch.device("cpu")).eval()
    batch = next(iter(Trainer(model, data, config, 0).batches))

    def outcome():
        torch.manual_seed(0)
        terms, learned = model(*batch), [p for p in model.parameters() if p.requires_grad]
        return terms, torch.autograd.grad(sum(terms.values()), learned, materialize_grads=True)

    expected = outcome()
    monkeypatch.setattr("disen_ops.functional.runs_ahead", lambda tensor: True)
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:steps run without a CUDA graph")
@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_cuda_replays_resumes_and_repeats_with_the_same_bits(name, preset, tmp_path, monkeypatch):
    def fit(**changes):
        data, settings = DATA[MODELS[name].domain_count], {"dim": 16, "batches_per_epoch": 4}
        run = disen_ops.fit(data, model=name, preset=preset, device="cuda", **settings, **changes)
        return run.model.state_dict()

    fit(epochs=1, out=tmp_path)
    whole = fit(epochs=3)
    torch.testing.assert_close(fit(epochs=3, out=tmp_path, resume=True), whole, rtol=0, atol=0)
    monkeypatch.setattr(Trainer, "_replay", None)
    torch.testing.assert_close(fit(epochs=3), whole, rtol=0, atol=0)
