"""Every op at sizes, widths and graph shapes that it was not tuned on, against its quick rivals."""

import inspect

import pytest
import torch

from . import workloads

pytestmark = pytest.mark.slow

U, HUB, SMALL = "uniform", "hub", "small"
DISCO_SIZES = {
    "rows": [64, 256, 256, 300, 1024, 1000, 2048],
    "intents": [2, 1, 6, 64, 1, 2, 6],
    "width": [5, 128, 21, 4, 8, 256, 32],
}
SWEEP = {  # a case is one place in each of an op's lists
    "propagate": {"dim": [8, 33, 100, 256, 8, 33, 64], "data": [U, U, U, U, HUB, HUB, SMALL]},
    "propagate_intents": {
        "intents": [1, 8, 2, 4, 256],
        "width": [33, 5, 128, 4, 1],
        "data": [U, U, U, HUB, SMALL],
    },
    "masked_propagate": {"dim": [8, 33, 100, 256, 17, 64], "data": [U, U, U, U, HUB, SMALL]},
    "intent_aggregate": {
        "dim": [8, 33, 64, 256, 16, 128],
        "intents": [1, 3, 6, 256, 2, 1],
        "data": [U, U, U, U, HUB, SMALL],
    },
    "intent_attention": {
        "nodes": [50_000, 50_000, 50_000, 50_000, 20_000, 300],
        "dim": [8, 256, 33, 8, 256, 64],
        "intents": [2, 4, 17, 256, 256, 128],
    },
    "info_nce": {"rows": [64, 500, 4000, 4000, 4000, 20_000], "dim": [64, 256, 8, 33, 256, 16]},
    "softmax_loss": {
        "dim": [33, 64, 128, 128, 32],
        "negatives": [512, 2048, 512, 512, 64],
        "present": [None, None, 300, 3000, None],
        "data": [U, HUB, U, U, SMALL],
    },
    "edge_dot": {"intents": [1, 8, 3], "width": [64, 4, 33], "data": [U, HUB, SMALL]},
    "edge_sum": {"intents": [1, 3, 32], "data": [U, HUB, SMALL]},
    "edge_softmax": {"intents": [1, 3, 32], "data": [U, HUB, SMALL]},
    "intent_routing": {"intents": [2, 8, 3], "width": [32, 8, 20], "data": [U, HUB, SMALL]},
    "topk": {
        "queries": [1, 1, 7, 2000, 2000, 2000, 50_000],
        "items": [100_000, 1000, 100_000, 20_000, 20_000, 20_000, 200],
        "dim": [64, 32, 256, 8, 33, 256, 32],
        "k": [10, 10, 100, 1, 1000, 20, 10],
    },
    "affinity_walk": DISCO_SIZES,
    "intra_domain_loss": DISCO_SIZES,
    "inter_domain_loss": DISCO_SIZES,
}
CASES = [
    pytest.param(op, dict(zip(lists, sizes, strict=True)), id="-".join(map(str, (op, *sizes))))
    for op, lists in SWEEP.items()
    for sizes in zip(*lists.values(), strict=True)
]


def quick(op, **sizes):
    workload = getattr(workloads, op)
    has_choice = "slow_rivals" in inspect.signature(workload).parameters
    return workload(**sizes, **{"slow_rivals": False} if has_choice else {})


@pytest.mark.parametrize(("op", "sizes"), CASES)
def test_sizes(race, op, sizes):
    race(quick(op, **sizes), brief=True)


@pytest.mark.parametrize("op", SWEEP)
def test_one_thread(race, op):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        workload = quick(op)
        workload.name += ", one thread"
        race(workload, brief=True)
    finally:
        torch.set_num_threads(before)
