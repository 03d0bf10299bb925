"""The emulation catches what it should; and on a GPU, the ops behave as CUDA ops must."""

import shutil

import pytest
import torch

import disen_ops
from disen_ops import native
from disen_ops.api.tasks import TASKS
from disen_ops.data.cross_domain import cold_start_split
from disen_ops.data.synthetic import planted_split, tastes
from disen_ops.selfcheck import converted, outcome, samples
from disen_ops.training.trainer import Trainer, seeded

from . import emulation
from .conftest import using
from .parity import assert_parity

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("file", "old", "new", "failure"),
    [
        ("common/tile.cuh", "__syncthreads();  // read", "", "is off by"),
        (
            "unit/unit_cuda.cu",
            "inverse_norm(group.dot(",
            "group.lane() == 3 ? 1 : inverse_norm(group.dot(",
            "not reached by all",
        ),
    ],
    ids=["missing barrier", "divergent shuffle"],
)
def test_a_planted_fault_fails_the_parity_tests(tmp_path, file, old, new, failure):
    csrc = shutil.copytree(emulation.CSRC, tmp_path / "csrc")
    source = (csrc / file).read_text()
    assert old in source
    (csrc / file).write_text(source.replace(old, new))
    with using(emulation.load(csrc)), pytest.raises((AssertionError, RuntimeError), match=failure):
        assert_parity("info_nce", "cpu", **samples()["info_nce"])


@needs_gpu
def test_the_cuda_kernels_are_loaded():
    assert "cuda" in native.device_types


@needs_gpu
@pytest.mark.parametrize("op", samples())
def test_cuda_graph_capture_on_a_side_stream(op):
    """Capture fails on any wait for the device, and misses work on another stream."""
    arguments, function = converted(samples()[op], "cuda"), getattr(disen_ops, op)
    if op in ("propagate", "intent_aggregate"):
        arguments["rows"] = torch.tensor([3, 1, 3], device="cuda")
    variables = [
        value for value in arguments.values() if torch.is_tensor(value) and value.requires_grad
    ]

    def call():
        out = function(**arguments)
        if op in ("topk", "affinity_walk"):  # whose backward passes are torch's
            return [out[0].detach()]
        return [out.detach(), *torch.autograd.grad(out.square().sum(), variables)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        captured = call()
    variables[0].detach().mul_(0.5).add_(0.1)
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = call()
    stream.synchronize()
    torch.testing.assert_close(captured, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", samples())
def test_cuda_device_that_is_not_current(op):
    first, second = (
        outcome(getattr(disen_ops, op), converted(samples()[op], f"cuda:{n}")) for n in (0, 1)
    )
    torch.testing.assert_close(first, second)


@needs_gpu
@pytest.mark.parametrize("model", ["dccf", "disco"])
def test_cuda_training_is_repeatable(model):

    a, b = (
        planted_split(name, tastes(300, 5, 0), 150, 3_000, 5, seed)
        for seed, name in enumerate("ab")
    )
    data = cold_start_split(a, b, seed=0) if model == "disco" else a

    def train():
        config, device = TASKS[model].config_class(dim=16, batch_size=512), torch.device("cuda", 0)
        with seeded(device, 0):
            task = TASKS[model](data, config, 0, device)
        return Trainer(task, config, 0).run_epoch()["score"], task.model.state_dict()

    torch.testing.assert_close(train(), train(), rtol=0, atol=0)
