import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disen_ops import backends, info_nce, intra_domain_loss, native, reference
from disen_ops.backends.selfcheck import converted, outcome
from tests.conftest import on_backend, rounds_products
from tests.parity import assert_parity, batches, seeds, variable, widths

reductions = st.sampled_from(["mean", "sum", "none"])
temperatures = st.sampled_from([1.0, 0.2, 0.02, 0.001])


@given(seeds, batches, st.none() | batches, widths, temperatures, reductions)
def test_parity(device, seed, rows, others, width, temperature, reduction):
    torch.manual_seed(seed)
    assert_parity(
        "info_nce",
        device,
        anchor=variable(rows, width),
        positive=variable(rows, width),
        negatives=variable(others, width) if others else None,
        temperature=temperature,
        reduction=reduction,
        terms=1 / temperature,
    )


@given(
    seeds, batches, widths, temperatures, reductions, st.sampled_from([0.01, 1, 30]), st.booleans()
)
def test_inner_products(device, seed, rows, width, temperature, reduction, size, apart):
    torch.manual_seed(seed)
    views = {"anchor": variable(rows, width), "positive": variable(rows, width)}
    views |= {"negatives": variable(37, width)} if apart else {}
    views["anchor"].detach().mul_(size)
    temperature *= size * width**0.5
    settings = {"temperature": temperature, "reduction": reduction, "normalize": False}
    terms = max(size * width, 4 * size, 4) / temperature
    assert_parity("info_nce", device, **views, **settings, terms=terms)


@given(seeds, batches, widths, temperatures, reductions)
def test_parity_without_the_positive(device, seed, rows, width, temperature, reduction):
    torch.manual_seed(seed)
    views = {"anchor": variable(rows, width), "positive": variable(rows, width)}
    settings = {"temperature": temperature, "reduction": reduction, "exclude_positive": True}
    assert_parity("info_nce", device, **views, **settings, terms=1 / temperature)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("count", [0, 1, 2, 67])
def test_an_excluded_positive_may_dwarf_the_rest(device, normalize, count):
    view = torch.randn(70, 40)
    view[count:] = torch.nan
    rows = reference.unit(view[:count].double()) if normalize else view[:count].double()
    logits = rows @ rows.T / 0.04
    expected = torch.zeros(70)
    if count > 1:
        others = logits.clone().fill_diagonal_(-torch.inf)
        expected[:count] = others.logsumexp(dim=1) - logits.diagonal()
    arguments = {"anchor": view.requires_grad_(), "positive": view, "count": torch.tensor(count)}
    arguments |= {"temperature": 0.04, "normalize": normalize, "exclude_positive": True}
    for function, where in ((info_nce, device), (reference.info_nce, "cpu")):
        found = outcome(function, converted(arguments | {"reduction": "none"}, where))
        torch.testing.assert_close(found["out"], expected)
        assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_positive": True, "negatives": torch.ones(5, 3)},
        {"exclude_positive": True, "method": "moments"},
        {"normalize": False, "method": "moments"},
        {"normalize": "no"},
    ],
)
def test_options_that_cannot_hold_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=f"^info_nce: .*{next(iter(options))}"):
        info_nce(*torch.ones(2, 5, 3), temperature=1, **options)


def test_many_rows(device, threads):
    views = {"anchor": variable(700, 32), "positive": variable(700, 32)}
    assert_parity("info_nce", device, **views, temperature=0.1, reduction="sum")


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("learned", ["anchor", "positive", "negatives"])
def test_one_input_needs_a_gradient(device, learned, reduction):
    views = {name: torch.randn(60, 9) for name in ("anchor", "positive", "negatives")}
    views[learned].requires_grad_()
    assert_parity("info_nce", device, **views, temperature=0.5, reduction=reduction)
    if learned != "negatives":
        del views["negatives"]
        assert_parity("info_nce", device, **views, temperature=0.5, reduction=reduction)


@pytest.mark.parametrize("temperature", [0.01, 1.0])
def test_one_identity_as_both_views(device, temperature):
    view = torch.eye(2, device=device, requires_grad=True)
    loss = info_nce(view, view, temperature=temperature)
    assert loss.item() == pytest.approx(math.log1p(math.exp(-1 / temperature)), abs=1e-7)
    twin = torch.eye(2, dtype=torch.float64, requires_grad=True)
    loss.backward()
    reference.info_nce(twin, twin, temperature=temperature).backward()
    torch.testing.assert_close(view.grad.cpu(), twin.grad.float())


def test_zero_vector_gets_no_gradient(device):
    anchor, positive = torch.randn(2, 10, 8)
    anchor[3], positive[4] = 0, 1e-14
    views = {"anchor": anchor.requires_grad_(), "positive": positive.requires_grad_()}
    found = assert_parity("info_nce", device, **views, temperature=0.2)
    assert not found["anchor"][3].any()
    assert not found["positive"][4].any()


def under_autocast(op):
    return torch.autocast("cpu", torch.bfloat16)(op)


def assert_bf16_parity(op, **arguments):
    """Each factor is rounded to 8 bits, and the temperature magnifies a cosine's error."""
    truth = outcome(getattr(reference, op.__name__), converted(arguments, "cpu", torch.float64))
    found = outcome(under_autocast(op), converted(arguments, "cpu"))
    scale = 1 / arguments["temperature"]
    for name, true in truth.items():
        assert found[name].dtype == torch.float32
        assert (found[name] - true).norm() <= 2**-8 * (1 + scale) * true.norm() + 1e-6, name


@given(seeds, batches, batches, widths, st.sampled_from([1.0, 0.2, 0.05]), reductions)
def test_bf16_parity(device, seed, rows, others, width, temperature, reduction):
    torch.manual_seed(seed)
    views = {"anchor": variable(rows, width + 2), "positive": variable(rows, width + 2)}
    views["negatives"] = variable(others + 4, width + 2)
    assert_bf16_parity(info_nce, **views, temperature=temperature, reduction=reduction)


def test_bf16_on_many_rows_and_intents(device, threads):
    assert_bf16_parity(
        info_nce, anchor=variable(701, 33), positive=variable(701, 33), temperature=1
    )
    views = {"anchor": variable(201, 33), "positive": variable(201, 33)}
    assert_bf16_parity(info_nce, **views, temperature=0.2, exclude_positive=True)
    assert_bf16_parity(
        intra_domain_loss,
        online=variable(131, 3, 17),
        target=torch.randn(131, 3, 17),
        temperature=0.2,
        steps=2,
        affinity_temperature=0.5,
        alpha=0.5,
    )


def test_bf16_needs_autocast_and_a_mild_temperature(device):
    if device == "cuda" or backends.choices("cpu")["info_nce"] != "native":
        pytest.skip("only the kernels that take CPU tensors follow the CPU's autocast")
    views = torch.randn(2, 100, 32)
    for temperature, is_rounded in ((0.2, rounds_products()), (0.01, False)):
        settings = {"temperature": temperature, "reduction": "none"}
        plain, cast = info_nce(*views, **settings), under_autocast(info_nce)(*views, **settings)
        assert torch.equal(plain, cast) != is_rounded
        torch.testing.assert_close(plain, cast, rtol=0, atol=0.01)


@pytest.mark.parametrize("view", [0, 1])
def test_bf16_keeps_a_nan(device, view):
    views = torch.randn(2, 60, 8)
    views.view(torch.int32)[view, 7, 3] = 2**31 - 1  # rounding this NaN up would give -0
    losses = under_autocast(info_nce)(*views, temperature=0.2, reduction="none")
    assert losses.isnan().sum() == (60 if view else 1)


@given(seeds, batches, batches, st.sampled_from([1.0, 2.5]), reductions)
def test_moments_are_the_second_order_expansion(seed, rows, others, temperature, reduction):
    torch.manual_seed(seed)
    a, p, n = (variable(count, 9).double() for count in (rows, rows, others))
    logits = reference.unit(a) @ reference.unit(n).T / temperature
    losses = math.log(others) + logits.mean(1) + logits.var(1, correction=0) / 2
    losses = losses - torch.cosine_similarity(a, p) / temperature
    expected = losses if reduction == "none" else getattr(losses, reduction)()
    found = info_nce(a, p, n, temperature=temperature, reduction=reduction, method="moments")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), (a, p, n)) for x in (found, expected))
    )


def test_moments_are_close_on_spread_rows_and_refuse_low_temperatures():
    views = {"anchor": variable(900, 32), "positive": variable(900, 32), "temperature": 1}
    exact, rough = (outcome(info_nce, views | {"method": m}) for m in ("exact", "moments"))
    assert all((rough[name] - true).norm() < 0.01 * true.norm() for name, true in exact.items())
    assert info_nce(*torch.ones(2, 0, 4), temperature=1, method="moments") == 0
    with pytest.raises(ValueError, match=r"temperature of 1 or more, not 0\.99"):
        info_nce(**views | {"temperature": 0.99}, method="moments")
    with pytest.raises(ValueError, match="'exact' or 'moments', not 'fast'"):
        info_nce(**views, method="fast")


@pytest.mark.parametrize("method", ["exact", "moments"])
@pytest.mark.parametrize("others", [None, 9])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("count", [0, 1, 37, 70])
def test_only_the_first_count_rows_exist(device, method, others, reduction, count):
    views = {"anchor": variable(70, 12), "positive": variable(70, 12)}
    settings = {"temperature": 1.0, "method": method, "reduction": reduction}
    settings["negatives"] = variable(others, 12) if others else None
    for view in views.values():
        view.detach()[count:] = torch.nan

    def sliced(anchor, positive, **rest):
        loss = reference.info_nce(anchor[:count], positive[:count], **rest)
        return torch.cat([loss, torch.zeros(70 - len(loss))]) if loss.dim() else loss

    arguments = views | settings | {"count": torch.tensor(count)}
    expected = outcome(sliced, views | settings)
    torch.testing.assert_close(outcome(reference.info_nce, arguments), expected)
    torch.testing.assert_close(outcome(info_nce, converted(arguments, device)), expected)


def test_a_bad_count_is_refused(backend):
    views = torch.randn(2, 5, 3)
    for count in (3, torch.tensor(3.0), torch.tensor([3]), torch.tensor(-1), torch.tensor(6)):
        with pytest.raises((TypeError, ValueError), match=r"^info_nce: count must"):
            info_nce(*views, temperature=1, count=count)


def test_count_compiles(backend):
    torch.compiler.reset()
    compiled = torch.compile(info_nce, fullgraph=True, backend="aot_eager")
    arguments = {"anchor": variable(9, 4), "positive": variable(9, 4), "temperature": 0.5}
    for reduction in ("mean", "none"):
        arguments |= {"count": torch.tensor(4), "reduction": reduction}
        torch.testing.assert_close(outcome(compiled, arguments), outcome(info_nce, arguments))


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("distinct", [1, 2, 70, 400])
@pytest.mark.parametrize("temperature", [0.2, 0.02])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("form", ["paired", "excluded", "apart", "products"])
def test_rows_that_repeat(isa, distinct, temperature, reduction, form):
    """Some rows share an anchor but not a positive, and so are no repeats."""
    ids = (torch.rand(530) ** 2 * distinct).long()
    anchor = torch.randn(distinct, 9)[ids // 2 * 2].requires_grad_()
    positive = torch.randn(distinct, 9)[ids].requires_grad_()
    options = {
        "paired": {},
        "excluded": {"exclude_positive": True},
        "apart": {"negatives": variable(520, 9)},
        "products": {"normalize": False, "exclude_positive": True},
    }[form]
    temperature *= 9 if form == "products" else 1
    settings = {"temperature": temperature, "reduction": reduction, **options}
    terms = (9 if form == "products" else 1) / temperature
    with on_backend(isa) as device:
        assert_parity("info_nce", device, anchor=anchor, positive=positive, **settings, terms=terms)


@pytest.mark.parametrize("exclude", [False, True])
def test_repeats_under_autocast(exclude):
    ids = torch.randint(100, (600,))
    views = {name: torch.randn(100, 16)[ids].requires_grad_() for name in ("anchor", "positive")}
    arguments = {**views, "temperature": 0.2, "exclude_positive": exclude}
    expected = outcome(reference.info_nce, arguments)
    found = outcome(torch.autocast("cpu", torch.bfloat16)(info_nce), arguments)
    for name, true in expected.items():
        assert (found[name] - true).norm() < 0.01 * true.norm(), name


@pytest.mark.parametrize("isa", native.library.available_isas())
@pytest.mark.parametrize("temperature", [1.0, 0.2, 0.05])
def test_a_cpu_s_integers_err_less_than_bfloat16(isa, temperature):
    """Equal rows of equal values fill the integers' range."""
    anchor, positive = torch.randn(2, 301, 48)
    anchor[:100], positive[:130] = 1, 1
    anchor[-1, 1:], positive[-1, 1:] = 0, 0
    views = {"anchor": anchor.requires_grad_(), "positive": positive.requires_grad_()}
    arguments = views | {"temperature": temperature}
    truth = outcome(reference.info_nce, converted(arguments, "cpu", torch.float64))
    with on_backend(isa):
        found = outcome(under_autocast(info_nce), arguments)
    for name, true in truth.items():
        assert (found[name] - true).norm() < 2**-10 * true.norm(), name
