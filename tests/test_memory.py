"""What the kernels must not allocate, and what training must not keep."""

import torch

import disen_ops
from disen_ops import Graph
from disen_ops.api import resources

from .parity import variable


def allocated(call):
    """All the bytes that torch hands out during a forward and a backward pass."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call().sum().backward()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def test_memory_per_edge_does_not_grow_with_width():
    nodes = 5_000
    few, many = (
        Graph.from_edges(*torch.randint(nodes, (2, e)), (nodes, nodes)) for e in (10_000, 1_030_000)
    )
    for dim in (32, 128):
        x, weights = variable(nodes, dim), variable(2, dim, dim // 2)
        for op in (
            lambda graph, x=x: disen_ops.masked_propagate(graph, x, x),
            lambda graph, x=x: disen_ops.propagate(graph, x, variable(graph.num_edges)),
            lambda graph, x=x, w=weights: disen_ops.intent_aggregate(graph, x, w, w),
        ):
            small, large = (
                allocated(lambda graph=graph, op=op: op(graph)) for graph in (few, many)
            )
            assert (large - small) / (many.num_edges - few.num_edges) < 20
            assert 0 < small < 4 * nodes * nodes / 2


def test_no_score_matrix():
    torch.set_num_threads(min(2, before := torch.get_num_threads()))  # each thread has a block
    a, b = variable(4_000, 16), variable(4_000, 16)
    used = [
        allocated(lambda: disen_ops.info_nce(a, b, temperature=0.2)),
        allocated(lambda: disen_ops.info_nce(a, b, temperature=0.01, reduction="none")),
        allocated(lambda: disen_ops.topk(a, b, 3)[0]),
    ]
    torch.set_num_threads(before)
    assert all(0 < size < 4 * 4_000**2 / 5 for size in used)


def test_freed_tables_are_kept_only_up_to_a_bound():
    with resources.keeping_freed_memory() as bound_growth:
        bound_growth()
        start = resources._resident_bytes()
        for count, is_kept in ((8, True), (24, False)):
            tables = [torch.ones(2**22) for _ in range(count)]
            del tables
            bound_growth()
            assert (resources._resident_bytes() - start > 2**26) == is_kept
