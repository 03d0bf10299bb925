import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import Graph, backends, native
from disen_ops.ops.masked_encoder import masked_encoder
from tests.conftest import on_backend
from tests.parity import EPSILON, batches, hub_graph, patterns, random_graph, seeds, widths

ABLATIONS = [
    {},
    {"local_mask": False},
    {"intent_mask": False},
    {"intents": 0},
    {"local_mask": False, "intent_mask": False},
]


def leaves(users, items, width, intents=5):
    """Shifted away from opposite directions, where a row's masks could all vanish."""
    shift = 4 if width < 7 else 0
    tables = [torch.randn(size, width) + shift for size in (users, items)]
    return tables + [
        (torch.randn(width, intents) + shift) / width for _ in range(2 * bool(intents))
    ]


def outcome(graph, tensors, layers=2, rows=None, device="cpu", dtype=torch.float32, **masks):
    """The total, the views, and the gradients under a fixed upstream gradient."""
    tensors = [t.detach().to(device, dtype).requires_grad_() for t in tensors]
    rows = None if rows is None else rows.to(device)
    total, views = masked_encoder(
        graph.to(device), tensors[:2], tensors[2:], layers, rows=rows, **masks
    )
    found = {"total": total}
    found |= {f"{name}{at}": v for at, layer in enumerate(views) for name, v in layer.items()}
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(v.shape, generator=generator).to(v) for v in found.values()]
    grads = torch.autograd.grad(list(found.values()), tensors, upstream)
    found |= {f"grad{at}": grad for at, grad in enumerate(grads)}
    return {name: value.detach().cpu() for name, value in found.items()}


def assert_parity(graph, tensors, device, **settings):
    truth = outcome(graph, tensors, dtype=torch.float64, **settings)
    with backends.using("reference"):
        yardstick = outcome(graph, tensors, **settings)
    found = outcome(graph, tensors, device=device, **settings)
    assert list(found) == list(truth)
    for name, true in truth.items():
        assert found[name].shape == true.shape, name
        if true.numel():
            allowed = 4 * (yardstick[name] - true).abs().max()
            allowed += 32 * EPSILON * max(true.abs().max(), 1)  # for some ten ops in a row
            assert (found[name] - true).abs().max() <= allowed, name


@given(seeds, patterns, batches, batches, widths, st.integers(1, 4), st.sampled_from(ABLATIONS))
def test_parity(device, seed, pattern, users, items, width, layers, ablation):
    torch.manual_seed(seed)
    graph = random_graph(pattern, users, items).bipartite().normalized("sym" if seed % 3 else "row")
    masks = dict(ablation)
    tensors = leaves(users, items, width, masks.pop("intents", 1 + seed % 70))
    rows = torch.randint(users + items, (seed % 11,)) if seed % 5 else None
    assert_parity(graph, tensors, device, layers=layers, rows=rows, **masks)


@pytest.mark.long
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("users", [0, 3_000, 9_000])
def test_hubs_loops_and_edges_within_a_side(device, threads, symmetric, users):
    rows = torch.tensor([0, 700, 12_999, 5, 700])
    assert_parity(hub_graph(symmetric), leaves(users, 13_000 - users, 9), device, rows=rows)


@pytest.mark.parametrize("masks", [{}, {"local_mask": False}])
@pytest.mark.parametrize("kind", ["apart", "shared", "equal entries", "one zero"])
def test_wide_rows_with_few_intents(device, masks, kind):
    """The intents' mask is then computed within the prototypes' span, whatever its rank is."""
    graph = random_graph("skewed", 70, 40).bipartite().normalized()
    *tables, first, second = leaves(70, 40, 96, intents=3)
    first, second = 8 * first, 8 * second
    if kind == "shared":
        second = first
    if kind == "equal entries":
        first[:, 0], first[:, 1], second[:, 2] = 0.1, 0.03, 0.07
    if kind == "one zero":
        first[:, 1] = 0
    assert_parity(graph, [*tables, first, second], device, rows=torch.tensor([7, 99]), **masks)


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("width", [64, 128, 192, 256, 320])
def test_autocast_reads_neighbours_in_bfloat16(isa, width):
    graph = Graph.from_torch((torch.rand(150, 130) < 0.5).float()).bipartite().normalized()
    inputs = graph, leaves(150, 130, width), 2, torch.tensor([7, 200])
    with on_backend(isa):
        exact = outcome(*inputs)
        with torch.autocast("cpu", torch.bfloat16):
            rough = outcome(*inputs)
    assert not torch.equal(rough["total"], exact["total"])
    for name, value in exact.items():
        assert rough[name].dtype == torch.float32
        assert (rough[name] - value).norm() < 2**-7 * value.norm(), name


def test_runs_repeat_exactly(threads):
    inputs = hub_graph(True), leaves(6_000, 7_000, 40), 2, torch.randint(13_000, (500,))
    torch.testing.assert_close(outcome(*inputs), outcome(*inputs), rtol=0, atol=0)


def test_a_nan_reaches_what_it_does_in_the_reference(device):
    graph = Graph.from_edges(range(20), range(20), (30, 20)).bipartite()
    tensors, rows = leaves(30, 20, 8), torch.tensor([3, 33, 4])
    tensors[0][3, 1] = torch.nan
    truth = outcome(graph, tensors, rows=rows, dtype=torch.float64)
    for name, value in outcome(graph, tensors, rows=rows, device=device).items():
        assert torch.equal(value.isnan(), truth[name].isnan()), name


def test_inference_gives_the_same_bits():
    graph, tensors = random_graph("skewed", 40, 30).bipartite().normalized(), leaves(40, 30, 16)
    with torch.inference_mode():
        total, views = masked_encoder(graph, tensors[:2], tensors[2:], 3)
    assert not views
    assert torch.equal(total, outcome(graph, tensors, 3)["total"])


def test_the_kernel_runs_only_on_the_native_back_end():
    graph, tensors = random_graph("uniform", 9, 7).bipartite(), leaves(9, 7, 8)

    def is_fused():
        with torch.profiler.profile(acc_events=True) as profile:
            outcome(graph, tensors)
        return any(event.name == "disen::masked_encoder" for event in profile.events())

    assert is_fused() == (backends.choices("cpu")["masked_propagate"] == "native")
    with backends.using({"masked_propagate": "torch"}):
        assert not is_fused()


def test_transforms_follow_the_reference():
    graph = random_graph("uniform", 9, 7).bipartite().normalized()
    users, items, *prototypes = leaves(9, 7, 8)

    def loss(users):
        return masked_encoder(graph, (users, items), prototypes, 2)[0].square().mean()

    found = torch.func.grad(loss)(users)
    torch.testing.assert_close(found, torch.autograd.grad(loss(users.requires_grad_()), users)[0])


def test_bad_input():
    graph, tensors = random_graph("uniform", 9, 7).bipartite(), leaves(9, 7, 8)
    with pytest.raises((ValueError, IndexError, RuntimeError), match=r"must lie in|out of range"):
        masked_encoder(graph, tensors[:2], tensors[2:], 2, rows=torch.tensor([16]))
    with pytest.raises((ValueError, RuntimeError), match=r"must have shape|16 columns"):
        masked_encoder(graph, (tensors[0], tensors[1][1:]), tensors[2:], 2)
