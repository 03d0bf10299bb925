"""What the tests of `compat` share."""

import subprocess
import sys

import torch

from disen_ops.compat import accelerate


def edges(height=7, width=5, count=40):
    """Unsorted, with repeats, and with the last row and column empty."""
    index = torch.stack([torch.randint(height - 1, (count,)), torch.randint(width - 1, (count,))])
    return index, (torch.rand(count) + 0.5).requires_grad_()


def dense(index, value, *shape):
    return value.new_zeros(shape).index_put(tuple(index), value, accumulate=True)


def matrix_of(index, value):
    return torch.sparse_coo_tensor(index, value, (7, 5), check_invariants=False)


def with_gradients(out, *inputs, **options):
    upstream = torch.arange(out.numel(), dtype=out.dtype).view(out.shape).cos()
    return [out, *torch.autograd.grad(out, inputs, upstream, **options)]


def report_of_same_results(run):
    expected = run()
    with accelerate() as acceleration:
        found = run()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.layout == theirs.layout
        torch.testing.assert_close(ours.to_dense(), theirs.to_dense(), rtol=1e-4, atol=1e-4)
    return acceleration.report()


def sped_up(report):
    return report.splitlines()[1]


def launch(*arguments, **settings):
    command = [sys.executable, "-m", "disen_ops.compat", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
