"""Calls whose results the stand-in must share with the real torch-scatter.

With that package installed, `python -m tests.compat.torch_scatter_cases` stores its results anew.
"""

from pathlib import Path

import torch

from .torch_sparse_cases import numbers, store, with_gradients

STORED = Path(__file__).with_name("torch_scatter_outputs.safetensors")
LAYOUTS = [  # the shapes of src and index, and dim
    ((9,), (9,), -1),
    ((9, 3), (9,), 0),
    ((9, 2, 2), (9,), -3),
    ((9, 3), (9, 1), 0),
    ((2, 9), (9,), -1),
    ((2, 9, 2), (2, 9), 1),
    ((9, 2), (9, 2), 0),
]


def inputs(dtypes=(torch.float32, torch.float64, torch.int64)):
    """With ties, negative entries and empty groups."""
    for place, (shape, of_index, dim) in enumerate(LAYOUTS):
        for dtype in dtypes if place == 1 else dtypes[:1]:
            src = (numbers(*shape, dtype=torch.int64) - 2).to(dtype)
            index = 2 * numbers(*of_index, below=3, dtype=torch.int64, seed=1)
            yield src.requires_grad_(dtype.is_floating_point), index, dim, (None, 7)[place % 2]


def sums_and_means(package):
    for call in (package.scatter_sum, package.scatter_add, package.scatter_mean):
        for src, index, dim, size in inputs():
            yield from with_gradients(call(src, index, dim, dim_size=size), src)


def extremes(package):
    for call in (package.scatter_max, package.scatter_min):
        for src, index, dim, size in inputs():
            out, places = call(src, index, dim, dim_size=size)
            yield from (places, *with_gradients(out, src))
        odd = torch.tensor([-torch.inf, torch.inf, torch.nan, 1, torch.nan])
        yield from call(odd, torch.tensor([0, 1, 2, 2, 3]))


def softmaxes(package):
    for call in (package.scatter_softmax, package.scatter_log_softmax):
        for src, index, dim, size in inputs((torch.float32, torch.float64)):
            yield from with_gradients(call(src, index, dim, dim_size=size), src)
        yield call(torch.tensor([1000.0, 999, -1000, -torch.inf]), torch.tensor([0, 0, 1, 1]))


def by_name(package):
    src, index = numbers(9, 3).detach(), numbers(9, dtype=torch.int64, seed=1)
    for reduce in ("sum", "add", "mean", "max", "min"):
        yield package.scatter(src, index, dim=0, reduce=reduce)
        out = numbers(6, 3, seed=2).detach()
        yield from (package.scatter(src, index, 0, out, reduce=reduce), out)
        for size in (None, 2):
            yield package.scatter(src[:0], index[:0], 0, dim_size=size, reduce=reduce)


CASES = [sums_and_means, extremes, softmaxes, by_name]

if __name__ == "__main__":
    store("torch-scatter", CASES, STORED)
