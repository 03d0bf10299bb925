"""The emulation catches what it should; and on a GPU, the ops behave as CUDA ops must."""

import contextlib
import ctypes
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import disen_ops
from disen_ops import Graph, native, reference
from disen_ops.backends.selfcheck import converted, outcome
from tests import emulation
from tests.conftest import on_backend, using
from tests.parity import assert_exact_topk, assert_parity, random_graph, samples, whole_numbers

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextlib.contextmanager
def edited(tmp_path, file, old, new):
    """The emulation of the kernels with one change."""
    csrc = shutil.copytree(emulation.CSRC, tmp_path / "csrc")
    source = (csrc / file).read_text()
    assert old in source
    (csrc / file).write_text(source.replace(old, new))
    with on_backend("emulated"), using(emulation.load(csrc)):
        yield


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "file", "old", "new", "failure"),
    [
        (
            "intent_attention",
            "intent_attention/intent_attention_cuda.cu",
            "__syncthreads();  // the rows are staged",
            "",
            "is off by",
        ),
        (
            "info_nce",
            "unit/unit_cuda.cu",
            "inverse_norm(group.dot(",
            "group.lane() == 3 ? 1 : inverse_norm(group.dot(",
            "not reached by all",
        ),
        (
            "info_nce",
            "common/sweep.cu",
            "return pairs.scores();",
            "return lane() == 3 ? Tile{} : pairs.scores();",
            "not reached by all",
        ),
    ],
    ids=["missing barrier", "divergent shuffle", "divergent mma"],
)
def test_a_planted_fault_fails_the_parity_tests(tmp_path, op, file, old, new, failure):
    with (
        edited(tmp_path, file, old, new),
        pytest.raises((AssertionError, RuntimeError), match=failure),
    ):
        assert_parity(op, "cpu", **samples()[op])


def places(rows, lanes, values):
    """The (row, column) of each lane's values, from a layout in CuTe's terms.

    Each mode is a (size, stride), fastest first, into a column-major matrix with that many rows.
    """

    def offsets(modes):
        found = torch.zeros(1, dtype=torch.int64)
        for size, stride in modes:
            found = (stride * torch.arange(size)[:, None] + found).flatten()
        return found

    flat = offsets(lanes)[:, None] + offsets(values)
    return flat % rows, flat // rows


# From MMA_Traits in NVIDIA's CuTe, for SM75_16x8x8 and SM80_16x8x16 with float16 factors.
C_16_8 = A_16_8 = places(16, [(4, 32), (8, 1)], [(2, 16), (2, 8)])
A_16_16 = places(16, [(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)])
B_8_8 = places(8, [(4, 16), (8, 1)], [(2, 8)])
B_8_16 = places(8, [(4, 16), (8, 1)], [(2, 8), (2, 64)])


def emulate_warp(*registers):
    library = ctypes.CDLL(str(emulation.build()))
    library.disen_emulate_warp(*(ctypes.c_void_p(values.data_ptr()) for values in registers))


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
def test_the_emulated_instructions_have_cute_s_layout(architecture):
    a, b, c, square = (
        torch.randint(-99, 100, shape).float() for shape in [(16, 16), (8, 16), (16, 8), (8, 8)]
    )
    if architecture == "sm_80":
        factors = a[A_16_16], b[B_8_16]
    else:  # two instructions, each on half of the registers
        factors = [
            torch.cat([half[at] for half in x.split(8, dim=1)], dim=1)
            for x, at in ((a, A_16_8), (b, B_8_8))
        ]
    sums, moved = c[C_16_8], square[B_8_8]
    emulate_warp(*factors, sums, moved)
    assert sums.equal((c + a @ b.T)[C_16_8])
    assert moved.equal(square.T[B_8_8])


@pytest.mark.long
def test_the_emulated_halves_round_as_torch_s_and_their_sums_truncate():
    square = torch.randn(8, 8) * 2.0 ** torch.linspace(-27, 18, 64).view(8, 8)
    a, b = torch.zeros(32, 8), torch.full((32, 4), 2.0**-12)
    a[::4, 0] = 1.5 * 2**-12  # a product of three quarters of the sum's last place
    sums, moved = torch.ones(32, 4), square[B_8_8]
    emulate_warp(a, b, sums, moved)
    assert moved.equal(square.T[B_8_8].half().float())
    assert (sums == 1).all()


@pytest.mark.parametrize(("others", "width"), [(0, 9), (37, 9), (0, 70)])
@pytest.mark.parametrize("count", [0, 1, 70, 128, 300])
def test_info_nce_ignores_rows_past_the_count(device, count, others, width):
    views, weights = torch.randn(2, 300, width, device=device), torch.randn(300, device=device)
    views[:, count:] = weights[count:] = torch.nan
    negatives = torch.randn(others, width, device=device) if others else None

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


@pytest.fixture(params=["emulated", *["cuda"] * torch.cuda.is_available()])
def gpu(request):
    """Runs a test on the CUDA kernels alone, and gives their device."""
    with on_backend(request.param) as name:
        yield name


@pytest.mark.parametrize("width", [12, 70])
@pytest.mark.parametrize(
    "op",
    ["info_nce", "intent_attention", "intent_aggregate", "intra_domain_loss", "inter_domain_loss"],
)
def test_one_product_has_half_precision(gpu, op, width):
    def resized(name, value):
        if not torch.is_tensor(value) or name in ("log_prior", "walk"):
            return value
        shape = list(value.shape)
        shape[{"prototypes": 0, "w1": 1, "w2": 1}.get(name, -1)] = width
        return (torch.randn(shape) / width**0.25).requires_grad_(value.requires_grad)

    arguments = {name: resized(name, value) for name, value in samples()[op].items()}
    if op == "intent_aggregate":
        arguments["negative_slope"] = 1.0  # a rounded output near 0 could take the other slope

    class AllowHalves(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            if any(a.name == "bf16" for a in func._schema.arguments):
                return func(**named | {"bf16": True})
            return func(*args, **(kwargs or {}))

    truth = outcome(getattr(reference, op), converted(arguments, "cpu", torch.float64))
    with AllowHalves():
        found = outcome(getattr(disen_ops, op), converted(arguments, gpu))
    errors = [(found[name] - true).norm() / true.norm() for name, true in truth.items()]
    assert 2**-17 < max(errors) < 2**-9


@pytest.mark.parametrize(("x", "weights"), [(1e-15, 1e15), (1e12, 1e-12), (1e-9, 1e-9)])
@pytest.mark.parametrize("op", ["intent_attention", "intent_aggregate"])
def test_magnitudes_beyond_float16(gpu, op, x, weights):
    arguments = samples()[op]
    for name in arguments.keys() - {"graph"}:
        arguments[name].detach().mul_(x if name == "x" else weights)
    assert_parity(op, gpu, terms=0, **arguments)


@pytest.mark.parametrize("op", ["intent_attention", "intent_aggregate"])
def test_a_small_row_keeps_its_accuracy_beside_large_ones(gpu, op):
    sizes, upstream = 10.0 ** -(torch.arange(53.0) % 20), torch.randn(53, 21)

    def gradient(module, device, dtype):
        arguments = converted(samples()[op], device, dtype)
        if "graph" in arguments:
            arguments["graph"] = Graph.from_edges(range(53), range(53), (53, 53)).to(device)
        out = getattr(module, op)(**arguments).flatten(1)
        grad = (sizes[:, None] * upstream[:, : out.shape[1]]).to(out)
        return torch.autograd.grad(out, arguments["x"], grad)[0].cpu()

    true = gradient(reference, "cpu", torch.float64)
    errors = (gradient(disen_ops, gpu, torch.float32) - true).norm(dim=1) / true.norm(dim=1)
    assert errors.max() < 1e-4


@pytest.mark.parametrize("op", samples())
def test_tensors_that_start_off_a_16_byte_boundary(gpu, op):
    def widened(value):
        if not torch.is_tensor(value) or value.dim() < 2 or value.shape[-1] in (3, 53):
            return value
        shape = [32 if size in (12, 20, value.shape[-1]) else size for size in value.shape]
        return torch.randn(shape).requires_grad_(value.requires_grad)

    def shifted(value):
        if not torch.is_tensor(value):
            return value
        moved = value.new_empty(value.numel() + 1)[1:].view(value.shape).copy_(value.detach())
        return moved.requires_grad_(value.requires_grad)

    arguments = converted({k: widened(v) for k, v in samples()[op].items()}, gpu)
    found = outcome(getattr(disen_ops, op), {k: shifted(v) for k, v in arguments.items()})
    torch.testing.assert_close(
        found, outcome(getattr(disen_ops, op), arguments), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(("items", "k"), [(3_000, 100), (3_000, 1_100), (40_000, 3), (40_000, 200)])
def test_topk_at_each_size_of_selection(gpu, items, k):
    tables = {"queries": whole_numbers(3, 8), "items": whole_numbers(items, 8)}
    assert_exact_topk(gpu, **tables, k=k, exclude=random_graph("skewed", 3, items))


def test_topk_when_the_best_items_are_excluded_or_not_finite(gpu):
    queries, items = whole_numbers(40, 5), whole_numbers(2_000, 5)
    items[torch.randint(2_000, (60,)), 0] = -torch.inf
    items[7], items[1_500] = 2.0**100, 2.0**-100
    queries[3, 1], queries[4, 2] = torch.nan, torch.inf
    best = reference.topk(queries, items, 300)[1]
    rows = torch.arange(40).repeat_interleave(300)
    exclude = Graph.from_edges(rows[6_000:], best.flatten()[6_000:], (40, 2_000))
    assert_exact_topk(gpu, queries=queries, items=items, k=3, exclude=exclude)


@pytest.mark.long
def test_emulated_topk_in_batches_of_queries(tmp_path):
    tables = {"queries": whole_numbers(75, 8), "items": whole_numbers(500, 8)}
    with edited(tmp_path, "topk/topk_cuda.cu", "kMostBytes = 64 << 20", "kMostBytes = 1"):
        assert_exact_topk("cpu", **tables, k=9, exclude=random_graph("uniform", 75, 500))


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
