"""Long rows over a table that outgrows the cache, which the CPU kernels take block by block."""

import functools

import pytest
import torch

import disen_ops
from disen_ops import Graph, backends
from disen_ops.ops.masked_encoder import masked_encoder

USERS, ITEMS, WIDTH = 13_000, 40, 1_024  # 3,072 rows a block


@functools.cache
def interactions():
    """Items that are hubs, merely long, short, and absent from the first or the last block."""
    draw = functools.partial(torch.randperm, generator=torch.Generator().manual_seed(0))
    users = [draw(USERS)[:count] for count in [USERS] * 3 + [4_500] * 6 + [70, 300, 5] * 9]
    users += [3_100 + draw(9_900)[:2_000], draw(9_900)[:2_000], torch.tensor([0, USERS - 1])]
    items = torch.repeat_interleave(torch.tensor([len(ids) for ids in users]))
    return Graph.from_edges(torch.cat(users), items, (USERS, ITEMS))


def adjacency():
    return interactions().bipartite().normalized()


def table(*shape):
    return torch.randn(*shape).mul_(0.1).requires_grad_()


def propagate():
    graph = interactions().T
    inputs = table(USERS, WIDTH), table(graph.num_edges)
    return inputs, functools.partial(disen_ops.propagate, graph)


def masked_propagate():
    inputs = table(USERS + ITEMS, WIDTH), table(USERS + ITEMS, WIDTH)
    return inputs, functools.partial(disen_ops.masked_propagate, adjacency())


def intent_aggregate():
    inputs = table(USERS + ITEMS, WIDTH), table(1, WIDTH, 4), table(1, WIDTH, 4)
    return inputs, functools.partial(disen_ops.intent_aggregate, adjacency(), negative_slope=1.0)


def softmax_loss():
    settings = {"temperature": 0.2, "user_weight": torch.rand(USERS)}
    inputs = table(USERS, WIDTH), table(ITEMS, WIDTH)
    return inputs, functools.partial(disen_ops.softmax_loss, interactions(), **settings)


def encoder():
    inputs = table(USERS, WIDTH), table(ITEMS, WIDTH), table(WIDTH, 3), table(WIDTH, 3)
    return inputs, lambda *tensors: masked_encoder(adjacency(), tensors[:2], tensors[2:], 1)[0]


@pytest.mark.long
@pytest.mark.parametrize(
    "case", [propagate, masked_propagate, intent_aggregate, softmax_loss, encoder]
)
def test_results_agree_with_torch_on_any_threads(case):
    inputs, op = case()

    def outcome(backend, threads):
        torch.set_num_threads(threads)
        with backends.using(backend):
            out = op(*inputs)
            return [out, *torch.autograd.grad(out, inputs, out.detach().sin())]

    before = torch.get_num_threads()
    try:
        found, again, expected = outcome("native", 3), outcome("native", 1), outcome("torch", 2)
    finally:
        torch.set_num_threads(before)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()
    if case in (propagate, masked_propagate):  # the others add each thread's dense sums
        assert all(map(torch.equal, found, again))
