"""What every op promises, checked on one sample call of each."""

import contextlib
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import disen_ops
from disen_ops import Graph, backends, reference
from disen_ops.backends.samples import all_samples
from disen_ops.backends.selfcheck import converted, outcome
from tests.parity import assert_parity, run, samples
from tests.processes import INDUCTOR

LOSSES = {"info_nce", "intra_domain_loss", "inter_domain_loss", "softmax_loss", "logsumexp_scores"}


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


@backends.using("native")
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
    public = {name for name in disen_ops.__all__ if inspect.isfunction(getattr(disen_ops, name))}
    assert set(samples()) == public
    assert set(all_samples()) == set(backends.choices("cpu"))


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
def test_half_types_sum_in_float32(op, arguments, backend, dtype):
    halves = converted(arguments, "cpu", dtype)
    found = first(getattr(disen_ops, op)(**halves))
    expected = first(getattr(disen_ops, op)(**converted(halves, "cpu", torch.float32)))
    assert_same(found, expected.to(dtype))
    assert first(getattr(reference, op)(**halves)).dtype == dtype
    assert all(value.dtype in (dtype, torch.int64) for value in run(op, "cpu", **halves).values())


@pytest.mark.parametrize("module", [disen_ops, reference])
def test_but_for_16_bit_products_autocast_changes_only_a_loss_s_dtype(
    op, arguments, backend, module, monkeypatch
):
    monkeypatch.setattr("disen_ops.backends.kernels.reduces_precision", lambda _: False)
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


def test_expanded_inputs_and_gradient(op, arguments, backend):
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
def test_result_may_be_edited_before_backward(op, arguments, backend, module):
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


def test_gradient_modes(op, arguments, backend):
    function = getattr(disen_ops, op)
    expected = outcome(function, arguments)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(first(function(**arguments)), expected["out"])
    again = outcome(lambda **a: checkpoint(function, use_reentrant=False, **a), arguments)
    assert_same(again, expected)


def test_backward_twice(op, arguments, backend):
    out = first(getattr(disen_ops, op)(**arguments)).square().sum()
    variable = arguments[tensor_names(arguments)[0]]
    assert_same(*(torch.autograd.grad(out, variable, retain_graph=True) for _ in range(2)))


def test_second_derivative_is_a_clear_error(op, arguments, backend):
    out = first(getattr(disen_ops, op)(**arguments)).sum()
    with pytest.raises(NotImplementedError, match=f"use disen_ops.reference.{op}"):
        torch.autograd.grad(out, arguments[tensor_names(arguments)[0]], create_graph=True)


def test_bad_arguments_name_the_op_and_the_argument(op, arguments):
    function = getattr(disen_ops, op)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            wrong = [value.long(), value[None, None], value.tolist(), None]
            wrong = wrong[:-1] if name in ("weight", "user_weight", "item_bias") else wrong
        elif isinstance(value, Graph):
            wrong = [torch.eye(53), Graph.from_edges([], [], (53, 7)), value.to("meta")]
        else:
            wrong = [-1, float("nan"), "1"]
        for bad in wrong:
            with pytest.raises((TypeError, ValueError), match=f"^{op}: .*{name}"):
                function(**arguments | {name: bad})


@pytest.mark.long
def test_opcheck(op, arguments):
    (forward, args), *backward = native_calls(getattr(disen_ops, op), arguments)
    torch.library.opcheck(forward, args)
    for func, args in backward:
        torch.library.opcheck(func, [a.detach() if torch.is_tensor(a) else a for a in args])


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(op, arguments, backend, dynamic):
    torch.compiler.reset()
    function = getattr(disen_ops, op)
    compiler = "aot_eager" if dynamic else INDUCTOR
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=compiler)
    torch.testing.assert_close(outcome(compiled, arguments), outcome(function, arguments))


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "compiler"),
    [(op, "aot_eager") for op in samples() if "temperature" in samples()[op]]
    + [("info_nce", INDUCTOR)],
)
def test_nine_temperatures_compile(op, arguments, backend, compiler):
    torch.compiler.reset()
    function = getattr(disen_ops, op)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    arguments |= {"reduction": "none"} if op == "info_nce" else {}  # so that backward needs it too
    for step in range(9):
        arguments |= {name: 0.3 + step / 7 for name in arguments if name.endswith("temperature")}
        torch.testing.assert_close(outcome(compiled, arguments), outcome(function, arguments))


def test_a_float64_default_changes_nothing(op, arguments, device):
    expected = run(op, device, **arguments)
    torch.set_default_dtype(torch.float64)
    try:
        found, fresh = run(op, device, **arguments), run(op, device, **samples()[op])
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(found, expected)
    assert_same(fresh, expected)


def spoiled(tensor):
    yield from {
        "double": tensor.double(),
        "bool": tensor.bool(),
        "scalar": tensor.flatten()[0],
    }.items()
    yield "extra axis", tensor[None]
    for axis, size in enumerate(tensor.shape):
        yield f"empty {axis}", tensor.narrow(axis, 0, 0)
        yield f"half {axis}", tensor.narrow(axis, 0, size // 2)
        yield f"twice {axis}", torch.cat([tensor, tensor], dim=axis)


ROWS, WIDTH = ["empty 0", "half 0", "twice 0"], ["half 1", "twice 1"]
TYPE = ["double", "bool", "extra axis"]
UNREAD = ["double", "bool", "scalar", "extra axis", *ROWS]
TRANSPOSE = {"t_offsets": TYPE, "t_cols": UNREAD, "t_order": UNREAD}
ACCEPTED = {
    "propagate": {"x": WIDTH, "offsets": ["twice 0"], **TRANSPOSE},
    "masked_propagate": {"keys": WIDTH, "x": WIDTH, **TRANSPOSE},
    "masked_propagate_backward": {"units": WIDTH},
    "intent_aggregate": {"t_weight": UNREAD, **TRANSPOSE},
    "intent_attention": {"x": ROWS, "prototypes": WIDTH},
    "intent_attention_backward": {"prototypes": WIDTH},
    "affinity_walk": {"z": [*ROWS, "empty 1", *WIDTH, "half 2", "twice 2"]},
    "logsumexp_scores": {"a": ROWS, "b": ROWS[1:]},
    "logsumexp_scores_backward": {"b": ROWS[1:]},
    "topk": {"items": ROWS},
    "edge_sum": {"values": WIDTH, "offsets": ["twice 0"]},
    "edge_sum_backward": {"grad": WIDTH},
    "edge_softmax": {"scores": WIDTH, "offsets": ["twice 0"]},
    "edge_softmax_backward": {"offsets": ["twice 0"]},
}
"""The changes that a raw op cannot see: in a size that no other argument shares, in the order of
a graph's offsets, which `Graph` checks, or in the transpose, which a forward pass only hands on to
the backward one. Every other change must be refused."""


def test_raw_ops_refuse_mismatched_tensors(op, arguments):
    for func, args in native_calls(getattr(disen_ops, op), arguments):
        accepted = {}
        for place, value in enumerate(args):
            for fault, bad in spoiled(value.detach()) if torch.is_tensor(value) else ():
                with contextlib.suppress(ValueError):
                    func(*args[:place], bad, *args[place + 1 :])
                    accepted.setdefault(func._schema.arguments[place].name, []).append(fault)
        assert accepted == ACCEPTED.get(func.name().removeprefix("disen::"), {}), func
