"""What the kernels must not allocate, and what training must not keep."""

import itertools
import platform

import psutil
import pytest
import torch

import disen_ops
from disen_ops import Graph
from disen_ops.cli import host
from tests.conftest import on_backend
from tests.parity import variable


def allocated(call, backend):
    """The bytes that a forward and a backward pass take from torch: all that the kernels are ever
    handed, or the most that the torch back end, whose blocks come and go, holds at once."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call().sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    if backend == "native":
        return sum(change for change in changes if change > 0)
    return max(itertools.accumulate(changes))


@pytest.fixture(params=["native", "torch", "torch_as_gpu"])
def backend(request):
    with on_backend(request.param):
        yield request.param


def test_memory_per_edge_does_not_grow_with_width(backend):
    nodes = 5_000
    few, many = (
        Graph.from_edges(*torch.randint(nodes, (2, e)), (nodes, nodes)) for e in (10_000, 1_030_000)
    )
    for dim in (32, 128):
        x, weights = variable(nodes, dim), variable(2, dim, dim // 2)
        for op in (
            lambda graph, x=x: disen_ops.masked_propagate(graph, x, x),
            lambda graph, x=x: disen_ops.propagate(graph, x, variable(graph.num_edges)),
            lambda graph, x=x: disen_ops.edge_dot(graph, x, x),
            lambda graph, x=x, w=weights: disen_ops.intent_aggregate(graph, x, w, w),
        ):
            small, large = (
                allocated(lambda graph=graph, op=op: op(graph), backend) for graph in (few, many)
            )
            per_edge = (large - small) / (many.num_edges - few.num_edges)
            assert per_edge < (20 if backend == "native" else 32)  # an [E, D] takes 128 or more
            assert 0 < small < 4 * nodes * nodes / 2


def test_no_score_matrix(backend):
    torch.set_num_threads(min(2, before := torch.get_num_threads()))  # each thread has a block
    a, b = variable(4_000, 16), variable(4_000, 16)
    graph = Graph.from_edges(*torch.randint(4_000, (2, 9_000)), (4_000, 4_000))
    calls = [
        lambda: disen_ops.softmax_loss(graph, a, b, temperature=0.2),
        lambda: disen_ops.info_nce(a, b, temperature=0.2),
        lambda: disen_ops.info_nce(a, b, temperature=0.01, reduction="none"),
        lambda: disen_ops.topk(a, b, 3)[0],
    ]
    used = [allocated(call, backend) for call in calls]
    torch.set_num_threads(before)
    assert all(0 < size < 4 * 4_000**2 / 5 for size in used), used


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_freed_tables_are_kept_only_up_to_a_bound():
    with host.keeping_freed_memory() as bound_growth:
        bound_growth()
        start = psutil.Process().memory_info().rss
        for count, is_kept in ((8, True), (24, False)):
            tables = [torch.ones(2**22) for _ in range(count)]
            del tables
            bound_growth()
            assert (psutil.Process().memory_info().rss - start > 2**26) == is_kept
