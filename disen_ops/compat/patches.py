"""Replaces other libraries' functions, and puts them back."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import _builtins

from disen_ops.compat.report import count


class Patches(contextlib.ExitStack):
    """`close` undoes them all."""

    is_open = True

    def close(self) -> None:
        self.is_open = False  # for a wrapper that someone has imported by name
        super().close()
        # torch.compile lists torch's functions at its first use, and may have listed wrappers.
        if rules := sys.modules.get("torch._dynamo.trace_rules"):
            rules.clear_lru_cache()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def divert(
        self,
        owner: Any,
        name: str,
        ours: Callable[..., Tensor | None],
        label: str,
        concerns: Callable[[tuple[Any, ...]], bool] = lambda args: True,
    ) -> None:
        """Offers `ours` each call that `concerns` it. The original gets those that it declines."""
        original, signature = getattr(owner, name), inspect.signature(ours)

        def accepts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                return False
            return not torch._C._is_tracing()

        @functools.wraps(original)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and concerns(args) and self.is_open:
                out = ours(*args, **kwargs) if accepts(args, kwargs) else None
                count(label, sped_up=out is not None)
                if out is not None:
                    return out
            return original(*args, **kwargs)

        if inspect.ismodule(owner):  # for pickle, which finds a function by its name
            diverted.__module__, diverted.__qualname__ = owner.__name__, name
        # TorchScript goes on compiling the original.
        vars(diverted)["__prepare_scriptable__"] = lambda: original
        if op := _builtins._find_builtin(original):
            _builtins._register_builtin(diverted, op)
            self.callback(lambda: _builtins._get_builtin_table().pop(id(diverted)))
        self.replace(owner, name, diverted)
