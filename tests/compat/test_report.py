"""The report names lines that can be acted on. Its samples are given here, not taken."""

import sys

import pytest
import torch

from disen_ops.compat import accelerate, lines
from disen_ops.compat.profile import Profile
from tests.parity import variable


@pytest.fixture
def acceleration(monkeypatch):
    monkeypatch.setattr(Profile, "_sample", lambda _: None)
    with accelerate() as active:
        yield active


def spend(acceleration, seconds):
    """As if the caller's line had taken that long."""
    acceleration._report.profile._charge(list(lines.outwards(sys._getframe(1))), seconds)


@pytest.mark.usefixtures("deferring_small")
def test_what_was_fused_and_what_was_computed(acceleration):
    a, first = variable(96, 8), sys._getframe().f_lineno
    (a @ a.T).logsumexp(1)
    scores = a @ a.T
    scores.max()
    fused, computed = acceleration.report().splitlines()[2:]
    assert fused.startswith("Fused into logsumexp_scores at ")
    assert fused.endswith(f"test_report.py:{first + 1}  (a @ a.T).logsumexp(1)")
    assert computed.startswith("Computed in full for `max` (deferred at ")
    assert f"test_report.py:{first + 2}) at " in computed
    assert computed.endswith(f"test_report.py:{first + 3}  scores.max()")


def test_start_up_is_left_out(acceleration):
    spend(acceleration, 7)
    variable(2).sum().backward()
    spend(acceleration, 2)
    assert acceleration.report().startswith("disen_ops: 2.0 s, after 7.0 s of start-up")


def test_the_backward_pass_is_charged_to_its_forward_lines(acceleration):
    x = variable(2)
    x.register_hook(lambda _: spend(acceleration, 5))
    for _ in range(2):
        sines = x.sin()
        loss = sines.sum()
        loss.backward()
    seconds = {line.text(): spent for line, spent in acceleration._report.profile.lines().items()}
    assert seconds["sines = x.sin()"] > 0
    assert sum(seconds.values()) == pytest.approx(5)


@pytest.mark.parametrize(
    ("name", "recipe"), [("draw_negatives", "sample_triples"), ("evaluate", "ranking_metrics")]
)
def test_a_hot_loop_gets_its_recipe(acceleration, name, recipe):
    torch.ones(1, requires_grad=True).backward()
    names = {"__name__": "script", "sys": sys}
    exec(compile(f"def {name}(): return sys._getframe()", "script.py", "exec"), names)
    acceleration._report.profile._charge([names[name]()], 3)
    assert f"in {name}: disen_ops.compat.{recipe}" in acceleration.report()
