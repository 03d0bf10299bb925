"""What every op promises, checked on one sample call of each."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import disen_ops
from disen_ops import Graph, reference
from disen_ops.selfcheck import converted, outcome, samples

from .parity import assert_parity, run

LOSSES = {"info_nce", "intra_domain_loss", "inter_domain_loss"}


@pytest.fixture(params=list(samples()))
def op(request):
    return request.param


@pytest.fixture
def arguments(op):
    return samples()[op]


def tensor_names(arguments):
    return [name for name, value in arguments.items() if torch.is_tensor(value)]


def changed(arguments, change):
    return arguments | {
        name: change(arguments[name].detach()).requires_grad_(arguments[name].requires_grad)
        for name in tensor_names(arguments)
    }


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def native_calls(function, arguments):
    """The calls to torch.ops.disen that a forward and backward pass make."""
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "disen":
                calls.append((func, args))
            return func(*args, **(kwargs or {}))

    with Record():
        outcome(function, arguments)
    return calls


def test_every_op_has_a_sample():
    assert set(samples()) == set(disen_ops.__all__) - {"Graph", "reference"}


def test_twin_has_the_same_signature(op):
    assert inspect.signature(getattr(disen_ops, op)) == inspect.signature(getattr(reference, op))


def test_parity(op, arguments, device):
    assert_parity(op, device, **arguments)


def test_float32_is_native_and_float64_is_not(op, arguments):
    function = getattr(disen_ops, op)
    assert native_calls(function, arguments)
    doubles = converted(arguments, "cpu", torch.float64)
    assert not native_calls(function, doubles)
    assert_same(outcome(function, doubles), outcome(getattr(reference, op), doubles))


def test_same_bits_each_time(op, arguments, device, threads):
    assert_same(run(op, device, **arguments), run(op, device, **arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_sum_in_float32(op, arguments, dtype):
    halves = converted(arguments, "cpu", dtype)
    found = first(getattr(disen_ops, op)(**halves))
    expected = first(getattr(disen_ops, op)(**converted(halves, "cpu", torch.float32)))
    assert_same(found, expected.to(dtype))
    assert first(getattr(reference, op)(**halves)).dtype == dtype
    assert all(value.dtype in (dtype, torch.int64) for value in run(op, "cpu", **halves).values())


@pytest.mark.parametrize("module", [disen_ops, reference])
def test_without_bf16_dots_autocast_changes_only_a_loss_s_dtype(op, arguments, module, monkeypatch):
    monkeypatch.setattr("disen_ops.native.bf16_dots", False)
    function = getattr(module, op)
    expected = first(function(**arguments))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = first(function(**arguments))
        half = first(function(**converted(arguments, "cpu", torch.bfloat16)))
    assert_same(found, expected)
    assert half.dtype == (torch.float32 if op in LOSSES else torch.bfloat16)
    (found.sum() + half.sum()).backward()


def test_strided_inputs(op, arguments, device):
    def strided(tensor):
        backwards = list(range(tensor.dim()))[::-1]
        return torch.stack([tensor.permute(backwards)] * 2, dim=-1)[..., 1].permute(backwards)

    arguments = converted(arguments, device)
    function = getattr(disen_ops, op)
    torch.testing.assert_close(
        outcome(function, changed(arguments, strided)), outcome(function, arguments)
    )


def test_expanded_inputs_and_gradient(op, arguments):
    def gradients(arguments, upstream):
        out = first(getattr(disen_ops, op)(**arguments))
        variables = [arguments[n] for n in tensor_names(arguments) if arguments[n].requires_grad]
        return out, torch.autograd.grad(out, variables, upstream(torch.ones(()).expand(out.shape)))

    expanded = changed(arguments, lambda tensor: tensor[:1].expand(tensor.shape))
    dense = changed(expanded, torch.Tensor.contiguous)
    torch.testing.assert_close(
        gradients(expanded, lambda g: g), gradients(dense, torch.Tensor.contiguous)
    )


@pytest.mark.parametrize("module", [disen_ops, reference])
def test_result_may_be_edited_before_backward(op, arguments, module):
    function = getattr(module, op)
    edited = outcome(lambda **a: first(function(**a)).mul_(-2), arguments)
    assert_same(edited, outcome(lambda **a: first(function(**a)) * -2, arguments))


def test_nan_reaches_what_depends_on_it(op, arguments, device):
    for name in tensor_names(arguments):
        poisoned = converted(arguments, "cpu")
        poisoned[name].detach().view(-1)[40] = torch.nan
        expected = first(getattr(reference, op)(**poisoned)).isnan()
        assert expected.any()
        assert run(op, device, **poisoned)["out"].isnan().equal(expected), name


@pytest.mark.parametrize("fill", [torch.zeros_like, torch.ones_like, torch.clone])
def test_finite_on_degenerate_input(op, arguments, device, fill):
    arguments = changed(arguments, fill)
    arguments |= {name: 0.001 for name in arguments if name.endswith("temperature")}
    assert all(value.isfinite().all() for value in run(op, device, **arguments).values())


def test_no_rows(op, arguments, device):
    def emptied(name, value):
        if isinstance(value, Graph):
            return Graph.from_edges([], [], (0, 0))
        if not torch.is_tensor(value) or name in ("w1", "w2", "prototypes"):
            return value
        return (
            (value[:0, :0] if name == "walk" else value[:0])
            .detach()
            .requires_grad_(value.requires_grad)
        )

    assert_parity(op, device, **{name: emptied(name, value) for name, value in arguments.items()})


def test_gradient_modes(op, arguments):
    function = getattr(disen_ops, op)
    expected = outcome(function, arguments)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(first(function(**arguments)), expected["out"])
    again = outcome(lambda **a: checkpoint(function, use_reentrant=False, **a), arguments)
    assert_same(again, expected)


def test_backward_twice(op, arguments):
    out = first(getattr(disen_ops, op)(**arguments)).square().sum()
    variable = arguments[tensor_names(arguments)[0]]
    assert_same(*(torch.autograd.grad(out, variable, retain_graph=True) for _ in range(2)))


def test_second_derivative_is_a_clear_error(op, arguments):
    out = first(getattr(disen_ops, op)(**arguments)).sum()
    with pytest.raises(NotImplementedError, match=f"use disen_ops.reference.{op}"):
        torch.autograd.grad(out, arguments[tensor_names(arguments)[0]], create_graph=True)


def test_bad_arguments_name_the_op_and_the_argument(op, arguments):
    function = getattr(disen_ops, op)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            wrong = [value.long(), value[None, None], value.tolist(), None]
            wrong = wrong[:-1] if name == "weight" else wrong
        elif isinstance(value, Graph):
            wrong = [torch.eye(53), Graph.from_edges([], [], (53, 7)), value.to("meta")]
        else:
            wrong = [-1, float("nan"), "1"]
        for bad in wrong:
            with pytest.raises((TypeError, ValueError), match=f"^{op}: .*{name}"):
                function(**arguments | {name: bad})


def test_opcheck(op, arguments):
    (forward, args), *backward = native_calls(getattr(disen_ops, op), arguments)
    torch.library.opcheck(forward, args)
    for func, args in backward:
        torch.library.opcheck(func, [a.detach() if torch.is_tensor(a) else a for a in args])


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(op, arguments, dynamic):
    torch.compiler.reset()
    function = getattr(disen_ops, op)
    backend = "aot_eager" if dynamic else "inductor"
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    torch.testing.assert_close(outcome(compiled, arguments), outcome(function, arguments))


def test_raw_ops_refuse_mismatched_tensors(op, arguments):
    def spoiled(tensor):
        yield from (tensor.double(), tensor.bool(), tensor.flatten()[0], tensor[None])
        for axis in range(tensor.dim()):
            yield from (tensor.narrow(axis, 0, 0), tensor.narrow(axis, 0, tensor.shape[axis] // 2))
            yield torch.cat([tensor, tensor], dim=axis)

    for func, args in native_calls(getattr(disen_ops, op), arguments):
        places = [place for place, value in enumerate(args) if torch.is_tensor(value)]
        refused = 0
        for place in places:
            for bad in spoiled(args[place].detach()):
                try:
                    func(*args[:place], bad, *args[place + 1 :])
                except ValueError:
                    refused += 1
        assert refused >= 4 * min(len(places), 2)
