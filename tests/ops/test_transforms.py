"""`torch.func` and forward mode give the derivative. These also guard the private calls in
transforms.py, ops/registry.py and backends/kernels.py, which a new torch could change."""

import pytest
import torch
from torch.autograd import forward_ad

import disen_ops
from disen_ops import reference
from disen_ops.backends.samples import all_samples
from disen_ops.backends.selfcheck import converted, function

# The encoder has its own test, and the other two have no gradient.
OPS = [op for op in all_samples() if op not in ("masked_encoder", "sparse_topk", "mixed_topk")]


@pytest.fixture(params=OPS)
def case(request, backend):
    """An op as a function of its last variable, its twin in float64, and that variable."""
    op, arguments = request.param, all_samples()[request.param]
    name = [k for k, v in arguments.items() if torch.is_tensor(v) and v.requires_grad][-1]

    def of_one(call, arguments):
        def result(value):
            out = call(**arguments | {name: value})
            return out[0] if isinstance(out, tuple) else out

        return result

    twin = of_one(getattr(reference, op), converted(arguments, "cpu", torch.float64))
    return of_one(function(op), arguments), twin, arguments[name].detach()


def assert_close(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() < 1e-4 * expected.norm()


def slope(twin, x, tangent):
    x, step = x.double(), 1e-8 * tangent.double()
    return (twin(x + step) - twin(x - step)) / 2e-8


def gradient(twin, x):
    x = x.double().requires_grad_()
    return torch.autograd.grad(twin(x).sin().sum(), x)[0]


def test_jvp_and_dual_tensors(case):
    op, twin, x = case
    tangent = torch.randn_like(x)
    expected = slope(twin, x, tangent)
    assert_close(torch.func.jvp(op, (x,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        out = op(forward_ad.make_dual(x, tangent))
        assert_close(forward_ad.unpack_dual(out).tangent, expected)


def test_jacfwd(case):
    op, twin, x = case
    tangents = torch.randn(*x.shape, 2)
    found = torch.func.jacfwd(lambda mix: op(x + tangents @ mix))(torch.zeros(2))
    assert_close(found, torch.stack([slope(twin, x, t) for t in tangents.unbind(-1)], dim=-1))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_with_grad_inside_and_outside(case):
    op, twin, x = case
    batch = torch.stack([x, x.flip(0)])
    expected = torch.stack([gradient(twin, each) for each in batch])
    assert_close(torch.vmap(torch.func.grad(lambda v: op(v).sin().sum()))(batch), expected)
    torch.vmap(op)(batch.requires_grad_()).sin().sum().backward()
    assert_close(batch.grad, expected)


def test_a_tangent_on_the_upstream_gradient_is_an_error(case):
    op, _, x = case
    out = op(x.requires_grad_())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="second derivative"):
        out.backward(forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))


def test_jvp_inside_compiled_code(backend):
    torch.compiler.reset()
    x, prototypes, tangent = torch.randn(5, 3), torch.randn(3, 4), torch.randn(5, 3)

    def derivative(op):
        return torch.func.jvp(lambda v: op(v, prototypes), (x,), (tangent,))[1]

    found = torch.compile(derivative, backend="aot_eager")(disen_ops.intent_attention)
    assert_close(found, derivative(reference.intent_attention))


def test_the_eager_shortcut_builds_one_node_and_only_when_needed(backend):
    x, prototypes = torch.randn(5, 3), torch.randn(3, 4)
    assert disen_ops.intent_attention(x, prototypes).grad_fn is None
    out = disen_ops.intent_attention(x, prototypes.requires_grad_())
    node = out.grad_fn  # which in torch 2.10 lives only as long as `out`
    assert node.name() == "intent_attentionBackward"
    assert [parent and parent.variable for parent, _ in node.next_functions] == [None, prototypes]
