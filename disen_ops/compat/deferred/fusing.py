"""Applies a rule to a call, and keeps torch's own way open beside it."""

import functools
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from disen_ops.common import transforms
from disen_ops.compat import report, setting
from disen_ops.compat.deferred import rules
from disen_ops.compat.deferred.forms import Form, require
from disen_ops.compat.deferred.tape import Copies, Tape, found, listed, mapped
from disen_ops.compat.deferred.tensor import Deferred, Recording, compute, promise_of
from disen_ops.compat.lines import Line

MAX_CALLS = 256
"""On one tape. A tensor that is used in every step would have it grow without end."""
PATIENCE = 3
"""A line stops deferring when this many of its tensors, and over half, had to be computed."""

Site = tuple[Line | None, bool]
"""A line of the script, and whether it ran with gradients: it may serve training and evaluation."""


class Fuser:
    """Each method gives NotImplemented for a call that it leaves to torch."""

    def __init__(self) -> None:
        self._started: Counter[Site] = Counter()
        self._computed: Counter[Site] = Counter()
        self._tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self._earlier_compilations = setting.compilations()

    def start(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Defers a call of `rules.STARTS`, if its result would be large."""
        is_large, rule = rules.STARTS[func]
        try:
            if not is_large(*args, **kwargs):
                return NotImplemented
        except (TypeError, AttributeError, IndexError):  # arguments of another kind
            return NotImplemented
        site = report.current_line(), torch.is_grad_enabled()
        is_futile = self._computed[site] >= max(PATIENCE, self._started[site] / 2)
        is_compiled = setting.compilations() - self._earlier_compilations  # it cannot trace ours
        if is_futile or is_compiled or not _can_defer(found(Tensor, (args, kwargs))):
            return NotImplemented
        self._started[site] += 1
        tape = Tape(found(Tensor, args)[0].device, functools.partial(self._on_replay, site))
        self._tapes.add(tape)
        return _apply(rule, tape, func, args, kwargs)

    def follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Applies the rule for a call on deferred tensors, if there is one."""
        if func in rules.ACCUMULATIONS:
            return self._accumulate(func, *args, **kwargs)
        return self._follow(func, args, kwargs)

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = found(Tensor, (args, kwargs))
        promises = [promise for tensor in tensors if (promise := promise_of(tensor))]
        rule = rules.RULES.get((type(promises[0].form), func)) if promises else None
        if rule is None or not _can_defer(tensors):
            return NotImplemented
        tape = promises[0].tape
        for promise in promises:
            tape.absorb(promise.tape)
        if len(tape.calls) > MAX_CALLS:
            return NotImplemented
        return _apply(rule, tape, func, args, kwargs)

    def _accumulate(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """`out.index_add_(...)` is `out.add_(zeros.index_add(...))`, and only that sum waits."""
        into_zeros, add = rules.ACCUMULATIONS[func]
        if not args or not setting.is_dense(out := args[0]):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            zeros = out.new_zeros(()).expand(out.shape)
        sums = self._follow(into_zeros, (zeros, *args[1:]), kwargs)
        return sums if sums is NotImplemented else add(out, sums)

    def settle(self) -> None:
        """Computes what has not been used yet, before the mode stops seeing the script's calls."""
        for tape in list(self._tapes):
            if not tape.current().is_fused:
                tape.current().replay("the end of deferring")

    def _on_replay(self, site: Site, cause: str) -> None:
        self._computed[site] += 1
        report.note_computed(site[0], cause)


def _can_defer(tensors: list[Tensor]) -> bool:
    with torch._C.DisableTorchFunction():
        return (
            setting.is_plain()
            and not torch.is_inference_mode_enabled()
            and all(promise_of(t) or setting.is_dense(t, t.dtype) for t in tensors)
            and not any(t.is_inference() for t in tensors)
            and all(setting.is_on_default_stream(t) for t in tensors)
        )


def _apply(rule: setting.Rule, tape: Tape, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the rule on forms and copies, and records the call itself."""
    copies, is_start = Copies(), not tape.calls

    def as_seen_by_rule(tensor: Tensor) -> Any:
        if (promise := promise_of(tensor)) is None:
            return copies.of(tensor) if is_start or tensor.is_floating_point() else tensor
        require(promise.form is not None and promise.version == tensor._version)
        require(tensor.shape == promise.form.shape or func in rules.RESHAPES)
        return promise.form

    with torch._C.DisableTorchFunction():
        try:
            seen_args, seen_kwargs = mapped(Tensor, as_seen_by_rule, (args, kwargs))
            if "axis" in seen_kwargs and "dim" not in seen_kwargs:
                seen_kwargs["dim"] = seen_kwargs.pop("axis")
            result = rule(*seen_args, **seen_kwargs)
            if isinstance(result, Form):  # which would keep a history that torch's tensor lacks
                has_history = any(t.requires_grad for t in found(Deferred, (args, kwargs)))
                require(torch.is_grad_enabled() or not has_history)
            else:  # where torch overflows, its own infinities and NaNs are wanted
                require(not (value := listed(result)[0]).is_cpu or value.sum().isfinite())
            with tape.trying(), Recording(tape, copies):
                out = func(*args, **kwargs)
                require(isinstance(result, Form) or value.shape == listed(out)[0].shape)
        except Exception:  # if the call is at fault, torch says so next
            return NotImplemented
        if not isinstance(result, Form):
            return _joined(result, out, tape)
        holder = args[0] if out is None else out
        if (promise := promise_of(holder)) is not None:
            promise.form, promise.version = result, holder._version
            vars(holder)["_is_original"] = True
        return out


def _joined(result: Any, recorded: Any, tape: Tape) -> Any:
    """The rule's result, with the history of the recorded one."""
    (fused, *rest), shadow = listed(result), listed(recorded)[0]
    tape.is_fused = True
    out = Fused.apply(fused, shadow) if shadow.requires_grad else fused.detach()  # type: ignore[no-untyped-call]
    return type(recorded)((out, *rest)) if rest else out


class Fused(torch.autograd.Function):
    """Sends the gradient back through the fused op, or through torch's own nodes if it must.

    Those nodes run either way, with no gradient to compute, and so raise torch's own errors.
    """

    @staticmethod
    def forward(ctx: Any, fused: Tensor, shadow: Tensor) -> Tensor:
        out = fused.clone()
        ctx.set_materialize_grads(False)
        forbids_edits = hasattr(type(shadow.grad_fn), "_saved_result")
        ctx.save_for_backward(shadow, out if forbids_edits else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        # A hook, `retain_grad` or a request for its gradient has computed a deferred tensor.
        promise = promise_of(ctx.saved_tensors[0])
        if grad is None or promise is None or not promise.tape.sources_are_intact():
            return None, grad
        is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
        if torch.is_grad_enabled() or is_batched or transforms.are_transformed(grad):
            return None, grad
        return grad, None


def compute_all(value: Any, func: Any) -> None:
    for tensor in found(Deferred, value):
        compute(tensor, func)
