import pytest

from . import workloads

OPS = [
    workloads.propagate,
    workloads.propagate_intents,
    workloads.masked_propagate,
    workloads.intent_attention,
    workloads.info_nce,
    workloads.logsumexp_scores,
    workloads.softmax_loss,
    workloads.edge_dot,
    workloads.edge_sum,
    workloads.edge_softmax,
    workloads.intent_routing,
    workloads.topk,
    workloads.intent_aggregate,
    workloads.affinity_walk,
    workloads.intra_domain_loss,
    workloads.inter_domain_loss,
]


def test_propagate_forward(race):
    race(workloads.propagate(backward=False, slow_rivals=True))


@pytest.mark.parametrize("workload", OPS)
def test_op(race, workload):
    race(workload())


def test_bf16(race):
    race(workloads.info_nce_bf16())


def test_moments(race):
    race(workloads.info_nce_moments())
