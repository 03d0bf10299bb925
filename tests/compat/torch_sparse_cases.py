"""Calls whose results the stand-in must share with the real torch-sparse.

With that package installed, `python -m tests.compat.torch_sparse_cases` stores its results anew.
"""

import importlib
import random
from pathlib import Path

import safetensors.torch
import torch

STORED = Path(__file__).with_name("torch_sparse_outputs.safetensors")
DTYPES = [(torch.float32,) * 2, (torch.float64, torch.float32), (torch.float32, torch.float64)]
DTYPES += [(torch.int64, torch.float32), (torch.float32, torch.int64), (torch.int64,) * 2]


def numbers(*shape, below=4.0, dtype=torch.float32, seed=0):
    """From Python's generator, whose stream never changes."""
    draw = random.Random(seed + sum(shape)).random
    values = torch.tensor([draw() * below for _ in range(torch.Size(shape).numel())])
    return values.view(shape).to(dtype).requires_grad_(dtype.is_floating_point)


def edges(height, width, count=30, *, distinct=False):
    """Unsorted and with repeats, unless `distinct`. The last row and column are empty."""
    sizes = enumerate((height, width))
    index = torch.stack([numbers(count, below=n - 1, dtype=torch.int64, seed=i) for i, n in sizes])
    return index.unique(dim=1) if distinct else index


def with_gradients(out, *inputs):
    inputs = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    upstream = numbers(*out.shape, dtype=out.dtype)
    return [out, *(torch.autograd.grad(out, inputs, upstream) if out.requires_grad else ())]


def matrix(sparse, value):
    row, col = edges(7, 5)
    return sparse.SparseTensor(row=row, col=col, value=value, sparse_sizes=(7, 5))


def spmm(sparse):
    for shape in ((5, 3), (2, 5, 3), (2, 2, 5, 1)):
        for of_value, of_x in DTYPES if len(shape) == 2 else DTYPES[:1]:
            value, x = numbers(30, dtype=of_value), numbers(*shape, dtype=of_x)
            yield from with_gradients(sparse.spmm(edges(7, 5), value, 7, 5, x), value, x)


def matmul(sparse):
    for of_value, of_x in [*DTYPES, (None, torch.float32), (None, torch.float64)]:
        value, x = of_value and numbers(30, dtype=of_value), numbers(2, 5, 3, dtype=of_x)
        yield from with_gradients(matrix(sparse, value) @ x, value, x)
    value, y = numbers(30), numbers(7, 3)
    yield from with_gradients(sparse.matmul(matrix(sparse, value).t(), y), value, y)


def sums(sparse):
    for dim in (0, 1, -1, None):
        for value in (numbers(30), None):
            yield from with_gradients(matrix(sparse, value).sum(dim=dim), value)
    yield matrix(sparse, numbers(30)).to(torch.float64).sum(dim=0)


def constructors(sparse):
    index = edges(7, 5, distinct=True)
    value, rowptr = numbers(index.shape[1]), torch.searchsorted(index[0].clone(), torch.arange(8))
    for made in (
        sparse.SparseTensor.from_edge_index(index.flip(1), value),
        sparse.SparseTensor.from_edge_index(index, value, (7, 5), is_sorted=True, trust_data=True),
        sparse.SparseTensor.from_edge_index(index, None, (None, 9), True),
        sparse.SparseTensor(rowptr=rowptr, col=index[1], value=value).to("cpu").t(),
    ):
        yield from (*made.coo(), torch.tensor([*made.sparse_sizes(), made.size(1), made.nnz()]))


def spspmm(sparse):
    a, b = edges(7, 5, 12, distinct=True), edges(5, 6, 12, distinct=True)
    for of_a in (numbers(a.shape[1]).detach(), None):
        for of_b in (numbers(b.shape[1]).detach(), None):
            yield from sparse.spspmm(a, of_a, b, of_b, 7, 5, 6)
            left = sparse.SparseTensor.from_edge_index(a, of_a, (7, 5))
            yield from (left @ sparse.SparseTensor.from_edge_index(b, of_b, (5, 6))).coo()


def parts(made):
    return *made.coo(), made.csr()[0], torch.tensor(made.sizes())


def conversions(sparse):
    kind, index = sparse.SparseTensor, edges(7, 5, distinct=True).flip(1)
    for value in (numbers(index.shape[1]).detach(), None):
        made = kind.from_edge_index(index, value, (7, 5))
        has_value, storage = made.has_value(), made.storage
        yield from (made.to_dense(), storage.row(), storage.col(), storage.value())
        yield from (storage.rowcount(), storage.colcount(), storage.rowptr(), storage.colptr())
        for again in (
            kind.from_dense(made.to_dense(), has_value),
            kind.from_torch_sparse_coo_tensor(made.to_torch_sparse_coo_tensor(), has_value),
            kind.from_torch_sparse_csr_tensor(made.to_torch_sparse_csr_tensor(), has_value),
            *(kind.from_scipy(made.to_scipy(layout), has_value) for layout in ("coo", "csc")),
            kind.eye(4, 3, has_value),
            kind(rowptr=made.csr()[0], col=made.csr()[1], sparse_sizes=(None, 9)),
        ):
            yield from parts(again)
    yield from sparse.from_scipy(sparse.to_scipy(index, numbers(index.shape[1]).detach(), 7, 5))
    yield from sparse.eye(3)


def edits(sparse):
    index = edges(7, 5, distinct=True).flip(1)
    other = numbers(index.shape[1], seed=3).detach()
    for value in (numbers(index.shape[1]).detach(), None):
        made = sparse.SparseTensor.from_edge_index(index, value, (7, 5))
        for edited in (
            *(made.set_value(other, layout) for layout in ("coo", "csc")),
            made.clone().set_value_(None),
            made.fill_value(2.0).detach(),
            made.to_symmetric(),
            *(sparse.remove_diag(made), sparse.set_diag(made), sparse.fill_diag(made, 3.0)),
            made.set_diag(numbers(5).detach()),
            sparse.mul(made, numbers(7, 1).detach()) * numbers(1, 5).detach(),
        ):
            yield from parts(edited)
        yield from (sparse.sum(made, dim=1), made.matmul(numbers(5, 3), "mean"))


def repeats(sparse):
    for op in ("add", "mean", "max"):
        value = numbers(30)
        index, merged = sparse.coalesce(edges(7, 5), value, 7, 5, op)
        yield from (index, *with_gradients(merged, value))
    for value in (numbers(30).detach(), None):
        yield from parts(matrix(sparse, value).coalesce())
        for coalesced in (False, True):
            yield from sparse.transpose(edges(7, 5), value, 7, 5, coalesced)


CASES = [spmm, matmul, sums, constructors, spspmm, conversions, edits, repeats]


def results(case, sparse):
    """By name. A result that is None is left out."""
    found = {f"{case.__name__}/{place}": out for place, out in enumerate(case(sparse))}
    return {
        name: out.detach().contiguous().clone() for name, out in found.items() if out is not None
    }


def store(package, cases, file):
    real = importlib.import_module(package.replace("-", "_"))
    tensors = {name: out for case in cases for name, out in results(case, real).items()}
    safetensors.torch.save_file(tensors, file, {package: real.__version__})


if __name__ == "__main__":
    store("torch-sparse", CASES, STORED)
