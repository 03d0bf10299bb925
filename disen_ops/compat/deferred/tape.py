"""Calls of torch's operators that wait, below autograd, until someone needs their values."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from disen_ops.compat import identity
from disen_ops.ops.registry import wants_grad

_TRACER = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("Tracer"))  # type: ignore[arg-type]
_MAX_METAS = 1024

_metas: dict[tuple[Any, str], Any] = {}
_lock = threading.RLock()


class Slot:
    """The place of a result. `meta` has its shape and strides from the start."""

    def __init__(self, meta: Tensor) -> None:
        self.meta = meta
        self.value: Tensor | None = None

    def fill(self, value: Tensor) -> None:
        if value.stride() != self.meta.stride():
            value = value.new_empty_strided(value.shape, self.meta.stride()).copy_(value)
        self.value = value


class Call(NamedTuple):
    """Its tensors are slots, or copies that nobody else can edit."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Slot]

    def metas(self) -> Any:
        """The results with no values. torch works many of them out in Python, so they are kept."""
        args, kwargs = mapped((Slot, Tensor), _meta_of, (self.args, self.kwargs))
        key = self.op, repr(mapped(Tensor, _layout_of, (args, kwargs)))
        if (metas := _metas.get(key)) is None:
            if len(_metas) >= _MAX_METAS:
                _metas.clear()
            metas = _metas[key] = self.op(*args, **kwargs)
        return metas

    def run(self) -> None:
        args, kwargs = mapped(Slot, lambda slot: slot.value, (self.args, self.kwargs))
        out = self.op(*args, **kwargs)
        for slot, value in zip(self.results, listed(out), strict=False):
            slot.fill(value)


def _meta_of(held: Slot | Tensor) -> Tensor:
    if isinstance(held, Slot):
        return held.meta
    return torch.empty_strided(held.shape, held.stride(), dtype=held.dtype, device="meta")


def _layout_of(meta: Tensor) -> tuple[Any, ...]:
    return meta.shape, meta.stride(), meta.storage_offset(), meta.dtype


class Tape:
    """All calls on tensors that have met. Replayed in order, they repeat every view and edit."""

    def __init__(self, device: torch.device, on_replay: Callable[[str], None]) -> None:
        self.device = device
        self.calls: deque[Call] = deque()
        self.sources: list[tuple[weakref.ref[Tensor], Tensor]] = []
        """The tensors that torch's backward pass would read, each with our copy."""
        self.is_replayed = False
        self.is_fused = False
        self._listeners = [on_replay]
        self._successor: Tape | None = None

    def current(self) -> Tape:
        return self if self._successor is None else self._successor.current()

    def absorb(self, other: Tape) -> None:
        if other is not self:
            self.calls += other.calls
            self.sources += other.sources
            self._listeners += other._listeners
            other.calls, other.sources, other._successor = deque(), [], self

    def sources_are_intact(self) -> bool:
        """An edit through `.data` or numpy changes torch's gradients. A GPU is not waited for."""
        pairs = ((source(), copy) for source, copy in self.sources if copy.is_cpu)
        with torch._C.DisableTorchFunction():
            return all(
                now is None or identity.have_same_content(_core(now), _core(then))
                for now, then in pairs
            )

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Forgets what a block has recorded, if it fails."""
        length = len(self.calls)
        try:
            yield
        except BaseException:
            while len(self.calls) > length:
                self.calls.pop()
            raise

    def replay(self, cause: str) -> None:
        with _lock:
            if self.is_replayed:
                return
            with _as_recorded(self.device):
                while self.calls:
                    self.calls[0].run()
                    self.calls.popleft()  # which frees the results that nothing else will read
            self.is_replayed, self.sources = True, []
        for listener in self._listeners:
            listener(cause)


@contextlib.contextmanager
def _as_recorded(device: torch.device) -> Iterator[None]:
    """Sets aside whatever the script has turned on since."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_TRACER))
        if device.type == "cuda":
            stream = torch.cuda.default_stream(device)
            stack.callback(torch.cuda.current_stream(device).wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        yield


def mapped(kind: type | tuple[type, ...], change: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `change` applied to each `kind` in it. torch's pytrees take far longer."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(mapped(kind, change, item) for item in value)
    if type(value) is dict:
        return {key: mapped(kind, change, item) for key, item in value.items()}
    return value


def found(kind: type, value: Any) -> list[Any]:
    """Each `kind` in nested arguments."""
    items: list[Any] = []
    mapped(kind, items.append, value)
    return items


def listed(out: Any) -> list[Any]:
    return list(out) if isinstance(out, tuple | list) else [out]


class Copies:
    """Copies of one call's tensors, which its rule and its tape share."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        source, copy = self._made.get(key, (None, tensor))
        # Two tensors on the same memory may have different histories.
        if source is None or (source is not tensor and torch.is_grad_enabled()):
            copy = _copied(tensor)
            self._made[key] = tensor, copy
            if not tensor.is_floating_point():
                identity.pass_on(tensor, copy)
        return copy


def _copied(tensor: Tensor) -> Tensor:
    is_whole = wants_grad(tensor) or all(tensor.stride())
    return tensor.clone() if is_whole else _core(tensor).clone().expand(tensor.shape)


def _core(tensor: Tensor) -> Tensor:
    """What an expanded tensor repeats."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
