"""The parity check, and the inputs that the op tests share."""

import torch
from hypothesis import strategies as st

import disen_ops
from disen_ops import Graph, reference
from disen_ops.backends.samples import all_samples
from disen_ops.backends.selfcheck import converted, function, outcome
from disen_ops.graph.sparse import Sparse

EPSILON = torch.finfo(torch.float32).eps

seeds = st.integers(0, 2**16)
widths = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 32, 33, 42, 64, 65, 126, 128, 130, 264])
batches = st.sampled_from([1, 2, 5, 11, 12, 23, 24, 25, 47, 48, 49, 64, 65, 100, 130, 201])
PATTERNS = ["uniform", "skewed", "mostly_empty", "no_edges", "symmetric"]
patterns = st.sampled_from(PATTERNS)


def samples():
    """The public ops' small samples."""
    return {op: arguments for op, arguments in all_samples().items() if op in disen_ops.__all__}


def whole_numbers(*shape):
    """Their sums are exact, and ties are many."""
    return torch.randint(-3, 4, shape).float()


def ragged(rows, columns, density):
    """Whole numbers from 0 to 3, in rows that differ in how many are 0."""
    is_kept = torch.rand(rows, columns) < density * torch.rand(rows, 1) ** 2
    return torch.randint(1, 4, (rows, columns)).float() * is_kept


def sparse(matrix):
    return Sparse.weighted(Graph.from_torch(matrix))


def dense(matrix):
    assert matrix.is_sound()
    return torch.from_numpy(matrix.to_scipy().toarray())


def variable(*shape):
    return torch.randn(shape).requires_grad_()


def random_graph(pattern, height, width):
    edges = {"no_edges": 0, "mostly_empty": 3}.get(pattern, 6 * height)
    power = 4 if pattern == "skewed" else 1
    rows, cols = ((torch.rand(edges) ** power * size).long() for size in (height, width))
    weight = torch.rand(edges) + 0.1
    if pattern == "symmetric" and height == width:
        rows, cols, weight = torch.cat([rows, cols]), torch.cat([cols, rows]), weight.repeat(2)
    return Graph.from_edges(rows, cols, (height, width), weight)


def hub_graph(symmetric=False):
    """Hubs side by side, first and last, with lengths around the kernels' cuts."""
    size = 13_000
    degrees = {0: 10_000, 1: 4_097, 2: 4_096, 3: 8_192, 700: 12_289, size - 1: 8_193}
    rows = [torch.full((count,), row) for row, count in degrees.items()]
    cols = [torch.randperm(size)[:count] for count in degrees.values()]
    rows = torch.cat([*rows, torch.randint(4, size - 1, (9_000,))])
    cols = torch.cat([*cols, torch.randint(size, (9_000,))])
    if symmetric:
        rows, cols = torch.cat([rows, cols]), torch.cat([cols, rows])
    return Graph.from_edges(rows, cols, (size, size)).normalized()


def run(op, device, **arguments):
    """The op's result and gradients by name, back on the CPU."""
    return outcome(function(op), converted(arguments, device))


def assert_parity(op, device, *, terms=1.0, **arguments):
    """The kernel may err four times as much as float32 torch, plus a few roundings.

    Roundings are counted on the result's size or on `terms`, the size of what is summed to get
    it, whichever is larger: a result may be the difference of nearly equal terms.
    """
    twin = getattr(reference, op)
    truth = outcome(twin, converted(arguments, "cpu", torch.float64))
    yardstick = outcome(twin, converted(arguments, "cpu"))
    found = run(op, device, **arguments)
    for name, true in truth.items():
        assert found[name].shape == true.shape, name
        assert found[name].dtype == yardstick[name].dtype, name
        if true.numel() == 0:
            continue
        error = (found[name] - true).abs().max()
        allowed = 4 * (yardstick[name] - true).abs().max() + 8 * EPSILON * max(
            true.abs().max(), terms
        )
        assert error <= allowed, f"{op}: {name} is off by {error:.3g}, above {allowed:.3g}"
    return found


def assert_exact_topk(device, **arguments):
    found = run("topk", device, **arguments)
    expected = outcome(reference.topk, converted(arguments, "cpu"))
    torch.testing.assert_close(found["ids"], expected["ids"], rtol=0, atol=0)
    torch.testing.assert_close(found["out"], expected["out"], rtol=0, atol=0, equal_nan=True)
    return found
