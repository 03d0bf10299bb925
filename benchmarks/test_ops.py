import pytest

from . import workloads

OPS = [
    workloads.propagate,
    workloads.propagate_intents,
    workloads.masked_propagate,
    workloads.intent_attention,
    workloads.info_nce,
    workloads.topk,
    workloads.intent_aggregate,
    workloads.affinity_walk,
    workloads.intra_domain_loss,
    workloads.inter_domain_loss,
]


def test_propagate_forward(race):
    race(workloads.propagate(backward=False, compiled=False))


@pytest.mark.parametrize("workload", OPS)
def test_op(race, workload):
    race(workload())


@pytest.mark.slow
@pytest.mark.parametrize("intents", [1, 6])
def test_sweep_of_intents(race, intents):
    race(workloads.intent_aggregate(intents=intents, compiled=False))


@pytest.mark.slow
@pytest.mark.parametrize("intents", [1, 6])
@pytest.mark.parametrize("rows", [256, 1024, 4096])
@pytest.mark.parametrize("workload", OPS[-3:], ids=lambda workload: workload.__name__)
def test_sweep_of_batches(race, workload, rows, intents):
    race(workload(rows=rows, intents=intents, compiled=False))
