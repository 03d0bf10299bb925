"""Sees the script's torch calls, and offers some to our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from disen_ops.compat import masks, setting, torch_calls
from disen_ops.compat.deferred import rules
from disen_ops.compat.deferred.fusing import Fuser, compute_all
from disen_ops.compat.deferred.tape import mapped
from disen_ops.compat.deferred.tensor import Deferred, ordinary, reshape_in_place
from disen_ops.compat.profile import Profile
from disen_ops.compat.report import count

_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_RESHAPES_IN_PLACE = Tensor.t_, Tensor.transpose_, Tensor.squeeze_, Tensor.unsqueeze_
_GRADIENT_READERS = Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Interceptor(TorchFunctionMode):
    """Like any mode of torch's, it holds for the thread that entered it."""

    def __init__(self, profile: Profile, fuser: Fuser, *, defer: bool) -> None:
        super().__init__()
        self._profile, self._fuser = profile, fuser
        self._starts = rules.STARTS if defer else {}
        self._handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(torch_calls.RULES, self._sparse),
            **dict.fromkeys(_GRADIENT_READERS, self._read_gradient),
            **dict.fromkeys(_RESHAPES_IN_PLACE, reshape_in_place),
            Tensor.__getitem__: self._index,
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
        }
        self.idle_steps = 0
        """The optimizer steps since a call was last sped up."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if self._profile.is_tracing:
            self._profile.trace()
        if func in _BACKWARD:
            return self._backward(func, args, kwargs)
        if Deferred in types:
            if (out := self._fuser.follow(func, args, kwargs)) is not NotImplemented:
                if not isinstance(out, Deferred):
                    self.idle_steps = 0
                return out
            if func in rules.PRODUCTS or func in torch_calls.RULES:  # they take ordinary factors
                args = mapped(Deferred, lambda each: ordinary(each, func), args)
        can_start = func in self._starts and all(issubclass(Deferred, kind) for kind in types)
        if can_start and (out := self._fuser.start(func, args, kwargs)) is not NotImplemented:
            return out
        handler = self._handlers.get(func)
        if handler is not None and (out := handler(func, args, kwargs)) is not None:
            return out
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._fuser.settle()

    def _offer(self, label: str, rule: setting.Rule, args: Any, kwargs: Any) -> Any:
        out = None
        if setting.is_plain():
            with torch._C.DisableTorchFunction():
                out = setting.attempt(rule, *args, **kwargs)
        count(label, sped_up=out is not None)
        if out is not None:
            self.idle_steps = 0
        return out

    def _sparse(self, func: Any, args: Any, kwargs: Any) -> Any:
        label, rule = torch_calls.RULES[func]
        if not torch_calls.concerns(func, args):
            return None
        return self._offer(label, rule, args, kwargs)

    def _index(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not masks.is_long_mask(args[1]):
            return None
        return self._offer("indexing by a mask", masks.masked, args, kwargs)

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_grad = func is torch.autograd.grad
        inputs = args[1] if is_grad else kwargs.get("inputs")
        compute_all(inputs, func)
        with torch_calls.backward_pass(inputs), self._profile.backward_pass(args[0]):
            return func(*args, **kwargs)

    def _set_data(self, func: Any, args: Any, kwargs: Any) -> None:
        """`x.data = y` asks nothing of `y`, and takes its memory."""
        compute_all(args, func)

    def _read_gradient(self, func: Any, args: Any, kwargs: Any) -> None:
        if torch_calls.is_sparse(args[0]):
            torch_calls.SparseGradients.are_read = True
