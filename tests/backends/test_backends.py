"""Which back end runs, and that the torch one never waits for a GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import disen_ops
from disen_ops import Graph, backends, reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.samples import all_samples, variants
from disen_ops.backends.selfcheck import converted, function, outcome, repeatable
from tests.conftest import on_backend
from tests.parity import assert_parity, samples, variable


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.setattr(choice, "override", None)


def operators(call):
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    with Record():
        call()
    return seen


def runs_kernels(call):
    return any(func.namespace == "disen" for func, *_ in operators(call))


def attend():
    return disen_ops.intent_attention(variable(5, 3), variable(3, 4))


def test_kernels_serve_where_they_exist_and_torch_elsewhere(monkeypatch):
    assert set(backends.choices("cpu").values()) == {"native"}
    assert set(backends.choices("mps").values()) == {"torch"}
    monkeypatch.setitem(kernels.device_types, "intent_attention", frozenset())
    assert backends.choices("cpu")["intent_attention"] == "torch"
    assert not runs_kernels(attend)


def test_recorded_choices_give_the_same_bits():
    arguments = samples()["info_nce"]
    with backends.using({"info_nce": "torch"}):
        record = json.dumps(backends.choices("cpu"))
        first = outcome(disen_ops.info_nce, arguments)
    assert not outcome(disen_ops.info_nce, arguments)["anchor"].equal(first["anchor"])
    with backends.using(json.loads(record), "cpu"):
        torch.testing.assert_close(outcome(disen_ops.info_nce, arguments), first, rtol=0, atol=0)


@pytest.mark.parametrize("op", all_samples())
def test_the_reference_can_be_chosen(op):
    with backends.using("reference"):
        found = outcome(function(op), all_samples()[op])
    expected = outcome(getattr(reference, op), all_samples()[op])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_choice_is_its_thread_s_and_lasts_through_backward():
    with backends.using("torch"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(runs_kernels, attend).result()
        loss = attend().sum()
    assert runs_kernels(attend)
    assert not runs_kernels(loss.backward)


def test_compiled_code_follows_the_choice():
    torch.compiler.reset()
    graphs = []

    def compiler(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(disen_ops.intent_attention, fullgraph=True, backend=compiler)
    for name in ("native", "torch"):
        with backends.using(name):
            compiled(torch.ones(5, 3), torch.ones(3, 4))
    assert ["disen_traced" in code for code in graphs] == [False, True]


@pytest.mark.parametrize(
    ("chosen", "device", "message"),
    [
        ({"topk": "native"}, "mps", "topk: the native back end has no kernel for mps"),
        ({"topk": "triton"}, None, "the back ends are native, torch, reference, not 'triton'"),
        ({"top_k": "torch"}, None, "there is no op 'top_k'"),
    ],
)
def test_an_unavailable_choice_is_refused(chosen, device, message):
    with pytest.raises(ValueError, match=message):
        backends.using(chosen, device)


def test_a_missing_kernel_is_refused_at_the_call_too(monkeypatch):
    tensors = torch.ones(5, 3, device="meta"), torch.ones(3, 4, device="meta")
    with backends.using("native"), pytest.raises(ValueError, match="no kernel for meta"):
        disen_ops.intent_attention(*tensors)
    monkeypatch.setattr(choice, "override", "native")
    with pytest.raises(ValueError, match="DISEN_OPS_BACKEND is native, but there are no kernels"):
        disen_ops.intent_attention(*tensors)


@pytest.mark.long
@pytest.mark.parametrize(
    ("value", "expected"), [("torch", "{'torch'}"), ("fast", "DISEN_OPS_BACKEND must be one of")]
)
def test_the_environment_overrides(value, expected):
    code = "from disen_ops import backends; print(set(backends.choices('cpu').values()))"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"DISEN_OPS_BACKEND": value},
        capture_output=True,
        text=True,
    )
    assert expected in result.stdout + result.stderr


def test_out_of_memory_in_a_kernel_has_torch_s_type():
    with pytest.raises(torch.OutOfMemoryError, match="topk: out of memory"):
        disen_ops.topk(torch.ones(4, 2), torch.ones(4, 2), 2**55)


IN_TRAINING = [op for op in all_samples() if op not in ("sparse_topk", "mixed_topk")]
VARIANTS = [
    *((op, changes) for op in IN_TRAINING for changes in [{}, *variants(op)]),
    ("info_nce", {"count": torch.tensor(9), "method": "moments", "temperature": 1}),
    ("topk", {"items": variable(900, 12), "exclude": Graph.from_edges([2], [7], (53, 900))}),
]


@pytest.mark.parametrize(("op", "changes"), VARIANTS)
def test_on_a_gpu_the_torch_back_end_reads_no_value(op, changes):
    """A tensor on the meta device has none to read, and does not mix with the CPU's."""
    arguments = all_samples()[op] | changes
    with on_backend("torch_as_gpu"):
        seen = operators(repeatable(function(op), arguments))
    for func, args, kwargs in seen:
        has_size = kwargs.get("output_size") is not None
        assert has_size or torch.Tag.dynamic_output_shape not in func.tags, func
        assert torch.Tag.data_dependent_output not in func.tags, func
        assert not any(torch.is_tensor(a) and a.layout != torch.strided for a in args), func
    with backends.using("torch"):
        found = repeatable(function(op), converted(arguments, "meta"))()
    assert all(value.is_meta for value in found.values())


@pytest.mark.parametrize("degrees", [[128], [0, 128, 0, 0, 256, 1, 127], [127, 1, 129, 0]])
def test_rows_that_end_where_a_gpu_s_bags_are_cut(degrees):
    rows = torch.repeat_interleave(torch.tensor(degrees))
    graph = Graph.from_edges(rows, torch.cat([torch.arange(n) for n in degrees]), (300, 300))
    with on_backend("torch_as_gpu"):
        assert_parity(
            "masked_propagate", "cpu", graph=graph, keys=variable(300, 9), x=variable(300, 4)
        )


def test_on_a_gpu_torch_s_edge_products_take_the_edges_in_blocks():
    """Its kernel reads out of bounds above 2^26 edges. Here a block has 2^16."""
    graph = Graph.from_torch(torch.ones(300, 300))
    tables = {"a": variable(300, 2), "b": variable(300, 2)}
    with on_backend("torch_as_gpu"):
        seen = operators(lambda: assert_parity("edge_dot", "cpu", graph=graph, **tables))
    sizes = [len(args[2]) for func, args, _ in seen if "per_sample_weights" in func.name()]
    assert sizes == [2**16, 300 * 300 - 2**16]


@pytest.mark.long
def test_the_torch_back_end_warns_of_nothing():
    code = "from disen_ops import selfcheck; selfcheck.relative_errors()"
    environment = os.environ | {"DISEN_OPS_BACKEND": "torch"}
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code], env=environment, check=True
    )
