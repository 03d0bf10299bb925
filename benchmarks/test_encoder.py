"""DCCF's encoder as one kernel, against the same layers from our separate ops."""

import pytest
import torch

from disen_ops.backends import scope
from disen_ops.data.synthetic import planted_graph, tastes
from disen_ops.models.base import adjacency
from disen_ops.ops.masked_encoder import masked_encoder

from . import graphs
from .race import OURS, Workload

LAYERS, INTENTS, CONTRAST_ROWS = 2, 128, 1_024


def encoder(width, interactions, *, bf16=False):
    graph = adjacency(interactions).graph
    torch.manual_seed(0)
    shapes = [(size, width) for size in interactions.shape] + [(width, INTENTS)] * 2
    variables = [(0.1 * torch.randn(shape)).requires_grad_() for shape in shapes]
    rows = torch.randperm(graph.shape[0])[:CONTRAST_ROWS]

    def fused(*tensors):
        return masked_encoder(graph, tensors[:2], tensors[2:], LAYERS, rows=rows)

    composed = scope.forcing({"masked_encoder": "torch"})(fused)
    upstream = torch.randn(graph.shape[0], width)

    def passes(encode):
        def call():
            total, views = encode(*variables)
            outputs = [total, *(view for layer in views for view in layer.values())]
            grads = [upstream[: len(output)] for output in outputs]
            return [total.detach(), *torch.autograd.grad(outputs, variables, grads)]

        return call

    calls = {OURS: passes(fused), "our separate ops": passes(composed)}
    name = f"DCCF's encoder, D {width}, {interactions.num_edges:,} edges"
    if not bf16:
        return Workload(name, calls, 2)
    calls = {OURS: torch.autocast("cpu", torch.bfloat16)(calls[OURS]), "our float32": calls[OURS]}
    return Workload(f"{name}, autocast", calls, None, tolerance=0.01)


@pytest.mark.parametrize("width", [64, 128])
def test_encoder(race, width):
    race(encoder(width, graphs.interactions("lightgcn_gowalla")), brief=True)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_encoder_on_many_edges(race, bf16):
    interactions = planted_graph(tastes(69_000, 16, 0), 27_000, 10_000_000, 16, 0, skew=1)
    race(encoder(128, interactions, bf16=bf16), brief=True)
