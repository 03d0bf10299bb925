"""Keeps the mode on torch's stack, except where its presence would cost or change something."""

import contextlib
import threading
from typing import Any

import torch
from torch import nn, overrides
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook

from disen_ops.compat.mode import Interceptor

WATCHED_STEPS = 8
"""After this many optimizer steps with nothing to speed up, the mode rests."""
RESTING_STEPS = 1000


class Presence(contextlib.ExitStack):
    """Enters the mode in this thread, until `close`."""

    def __init__(self, mode: Interceptor) -> None:
        super().__init__()
        self._mode = mode
        self._thread = threading.get_ident()
        self._is_aside = False
        self._beneath: object = None
        self._left_for: nn.Module | None = None
        self._knows_transformers = False
        self.enter_context(register_optimizer_step_post_hook(self._after_step))
        self.enter_context(modules.register_module_module_registration_hook(self._on_new_module))
        mode.__enter__()  # type: ignore[no-untyped-call]
        self.callback(self._remove)

    def _remove(self) -> None:
        """From any depth of the stack, as the script may have entered modes of its own since."""
        stack = overrides._get_current_function_mode_stack()
        for _ in stack:
            overrides._pop_mode()
        for mode in stack:
            overrides._push_mode(mode)
            if mode is self._mode:
                mode.__exit__(None, None, None)

    def _step_aside(self) -> bool:
        if overrides._get_current_function_mode() is not self._mode:
            return False
        self._mode.__exit__(None, None, None)
        self._is_aside, self._beneath = True, overrides._get_current_function_mode()
        return True

    def _return(self) -> None:
        """Not inside a mode of the script's, whose exit would take ours off in its place."""
        is_level = overrides._get_current_function_mode() is self._beneath
        if self._is_aside and is_level and threading.get_ident() == self._thread:
            self._is_aside, self._mode.idle_steps = False, 0
            self._mode.__enter__()  # type: ignore[no-untyped-call]

    def _after_step(self, *_: Any) -> None:
        """Seeing a call costs microseconds, which a model of many small calls would notice."""
        if torch.compiler.is_compiling():
            return
        self._mode.idle_steps += 1
        if self._is_aside and self._mode.idle_steps >= RESTING_STEPS:
            self._return()
        elif self._mode.idle_steps >= WATCHED_STEPS:
            self._step_aside()

    def _on_new_module(self, parent: nn.Module, *_: Any) -> None:
        """Under any mode a `TransformerEncoder` leaves its fast path, which zeroes the padding."""
        if isinstance(parent, nn.TransformerEncoder) and not self._knows_transformers:
            self._knows_transformers = True
            self.enter_context(modules.register_module_forward_pre_hook(self._before_module))
            after = modules.register_module_forward_hook(self._after_module, always_call=True)
            self.enter_context(after)

    def _before_module(self, module: nn.Module, *_: Any) -> None:
        is_concerned = isinstance(module, nn.TransformerEncoder) and not module.training
        if is_concerned and not torch.compiler.is_compiling() and self._step_aside():
            self._left_for = module

    def _after_module(self, module: nn.Module, *_: Any) -> None:
        if module is self._left_for:
            self._left_for = None
            self._return()
