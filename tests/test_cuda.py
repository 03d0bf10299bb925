"""The emulation catches what it should; and on a GPU, the ops behave as CUDA ops must."""

import shutil

import pytest
import torch

import disen_ops
from disen_ops import native
from disen_ops.selfcheck import converted, outcome, samples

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


@pytest.mark.parametrize("others", [0, 37])
@pytest.mark.parametrize("count", [0, 1, 70, 128, 300])
def test_info_nce_ignores_rows_past_the_count(device, count, others):
    if native.library.current_isa() not in ("baseline", "avx2", "avx512"):
        pytest.skip("the CUDA kernels do not read the count yet")
    views, weights = torch.randn(2, 300, 9, device=device), torch.randn(300, device=device)
    views[:, count:] = weights[count:] = torch.nan
    negatives = torch.randn(others, 9, device=device) if others else None

    def outputs(rows, *count):
        tables, ops = (*views[:, :rows], negatives, 0.2), torch.ops.disen
        return [
            *ops.info_nce(*tables, "mean", False, True, True, *count),
            *ops.info_nce(*tables, "none", False, False, False, *count),
            *ops.info_nce_backward(weights[:rows], *tables, True, *count),
        ]

    padded = outputs(300, torch.tensor(count, device=device))
    for found, expected in zip(padded, outputs(count), strict=True):
        if found.shape[:1] == (300,):
            assert not found[count:].any()
        torch.testing.assert_close(found[:count] if found.shape[:1] == (300,) else found, expected)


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
