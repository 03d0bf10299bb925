"""A graph is sound wherever it came from, and an edit gives the new result or an error."""

import contextlib
import copy
import dataclasses
import io
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import _pytree

from disen_ops import Graph, nn, propagate
from disen_ops.graph import seal
from tests.parity import random_graph, variable
from tests.processes import INDUCTOR

NAMES = [field.name for field in dataclasses.fields(Graph)]


def fresh():
    return random_graph("uniform", 7, 9)


def flipped(tensor, bit, place=3):
    """A copy with one bit of one element flipped."""
    tensor = tensor.clone()
    (tensor.view(torch.int32) if tensor.is_floating_point() else tensor)[place] ^= 1 << bit
    return tensor


def damaged(graph, parts):
    """As a fault of the memory or the disk would, which no version counter sees."""
    for name, part in parts.items():
        getattr(graph, name).numpy()[:] = part.numpy()
    return graph


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


class Tagged(torch.Tensor):
    pass


ROUTES = {
    "constructor": lambda graph, parts: Graph(**parts),
    "replace": lambda graph, parts: dataclasses.replace(graph, **parts),
    "subclass": lambda graph, parts: Graph(*(t.as_subclass(Tagged) for t in parts.values())),
    "pickle": lambda graph, parts: pickle.loads(pickle.dumps(damaged(graph, parts))),
    "deepcopy": lambda graph, parts: copy.deepcopy(damaged(graph, parts)),
    "torch.load": lambda graph, parts: saved_and_loaded(damaged(graph, parts)),
    "pytree": lambda graph, parts: _pytree.tree_structure(graph).unflatten(parts.values()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_lets_a_flipped_bit_in(route):
    graph, x = fresh(), variable(9, 2)
    assert torch.equal(ROUTES[route](graph, dict(vars(graph))) @ x, graph @ x)
    for name in NAMES:
        for bit in (0, 1, 30):
            graph = fresh()
            with pytest.raises(ValueError, match=r"^Graph: "):
                ROUTES[route](graph, vars(graph) | {name: flipped(getattr(graph, name), bit)})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t[:-1],
        lambda t: t[:0],
        lambda t: t[None],
        lambda t: t.double(),
        lambda t: t.to("meta"),
        lambda t: t.tolist(),
    ],
)
def test_tensors_of_the_wrong_kind(name, change):
    graph = random_graph("uniform", 30, 4)
    with pytest.raises(ValueError, match=r"^Graph: "):
        dataclasses.replace(graph, **{name: change(getattr(graph, name))})


def test_sound_oddities_pass():
    nan = Graph.from_edges([0, 1], [1, 1], (2, 3), [torch.nan, -0.0])
    for graph in (nan, nan.bipartite(), nan.to("meta"), Graph.from_edges([], [], (0, 0))):
        assert copy.deepcopy(graph).shape == graph.shape


def test_replacing_the_weights_points_to_with_weight():
    graph = fresh()
    with pytest.raises(ValueError, match="use with_weight"):
        dataclasses.replace(graph, weight=graph.weight * 2)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", NAMES)
def test_an_edit_is_an_error_for_the_graph_and_its_relatives(name, mode):
    with mode():
        graph = fresh()
        relatives = [graph, graph.T, graph.T.T, copy.copy(graph)]
        if "weight" not in name:
            relatives += [graph.with_weight(graph.weight * 2), graph.binary()]
        getattr(graph, name)[2] = 10**9
        for relative in relatives:
            with pytest.raises(ValueError, match="edited in place"):
                propagate(relative, torch.ones(relative.shape[1], 2))


@pytest.mark.parametrize(
    "use",
    [
        *(lambda g: g.T, Graph.binary, Graph.bipartite, Graph.normalized, Graph.edges),
        *(Graph.to_scipy, Graph.to_torch, copy.deepcopy, _pytree.tree_leaves),
        lambda g: g.to("meta"),
        lambda g: g.with_weight(g.weight),
        lambda g: g.filtered(g.weight > 0),
        lambda g: g.select(torch.tensor([0])),
        lambda g: g.reached(torch.tensor([0])),
    ],
)
def test_nothing_is_derived_from_an_edited_graph(use):
    graph = fresh()
    graph.t_cols.add_(1)
    with pytest.raises(ValueError, match="edited in place"):
        use(graph)


def test_an_edit_that_keeps_it_sound_gives_the_new_gradient():
    graph, x = fresh().bipartite(), variable(16, 2)
    (before,) = torch.autograd.grad((graph @ x).sum(), x)
    graph.weight.mul_(0.5)  # the transpose shares it
    assert torch.equal(torch.autograd.grad((graph @ x).sum(), x)[0], before / 2)


def test_an_edit_that_torch_does_not_count_is_unseen_and_said_to_be():
    graph = fresh()
    graph.weight.numpy()[0] += 1
    graph.verify()
    assert "`.numpy()` or `.data` is not seen" in Graph.__doc__


def test_an_edit_before_the_backward_pass():
    graph = fresh()
    out = graph @ variable(9, 2)
    graph.t_cols.fill_(10**9)
    with pytest.raises((RuntimeError, ValueError), match=r"in ?place"):
        out.sum().backward()


def test_one_made_under_inference_mode_can_train():
    with torch.inference_mode():
        graph = fresh().bipartite()
    x = variable(16, 2)
    (graph @ x).sum().backward()
    torch.testing.assert_close(x.grad[:, 0], graph.to_dense().sum(dim=0))
    assert graph.t_cols is graph.cols


def test_only_a_foreign_or_edited_graph_is_read_in_full():
    def hop(graph, x):
        return propagate(graph.binary().T, propagate(graph, x))

    with mock.patch.object(seal, "_check_values", side_effect=AssertionError):
        graph = fresh().bipartite().normalized().select(torch.tensor([1, 2]))
        hop(_pytree.tree_map(lambda part: part, graph), variable(16, 2))
        torch.compile(hop, fullgraph=True, backend="aot_eager")(graph, variable(16, 2))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param(INDUCTOR, marks=pytest.mark.long)])
def test_compiled_code_sees_an_edit(backend):
    graph, x = fresh(), variable(9, 2)
    compiled = torch.compile(nn.LightConv(graph), fullgraph=True, backend=backend)
    assert torch.equal(compiled(x), graph @ x)
    graph.cols.fill_(2 * 10**9)
    with pytest.raises(ValueError, match="edited in place"):
        compiled(x)


def test_one_made_in_compiled_code():
    def rebuilt(graph, weight, x):
        copied = _pytree.tree_map(torch.clone, graph)
        return copied.T, propagate(dataclasses.replace(graph, weight=weight), x)

    graph, x = fresh(), variable(9, 2)
    compiled = torch.compile(rebuilt, fullgraph=True, backend="aot_eager")
    transpose, out = compiled(graph, graph.weight.clone(), x)
    assert torch.equal(transpose @ out, graph.T @ (graph @ x))
    with pytest.raises(ValueError, match="use with_weight"):
        compiled(graph, graph.weight * 2, x)


@pytest.mark.parametrize("strict", [False, True])
def test_exports(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.held = nn.LightConv(fresh())

        def forward(self, graph, x):
            return propagate(graph.T, self.held(x))

    model, graph, x = Model(), fresh(), torch.randn(9, 2)
    program = torch.export.export(model, (graph, x), strict=strict).module()
    assert torch.equal(program(graph, x), model(graph, x))
    graph.t_cols.fill_(2 * 10**9)
    with pytest.raises(ValueError, match="edited in place"):
        program(graph, x)


def test_a_tree_of_other_things_is_refused_only_when_used():
    shapes = _pytree.tree_map(len, fresh())
    assert _pytree.tree_leaves(shapes)[0] == 8
    with pytest.raises(ValueError, match="offsets must be a tensor"):
        shapes.verify()


def test_a_graph_stored_by_the_first_release():
    graph = torch.load(Path(__file__).with_name("graph_v1.pt"))
    assert graph.to_dense().tolist() == [[0, 0, 2], [3, 4, 0]]
