"""A tensor with a shape, a history and no values yet."""

from __future__ import annotations

import copy
import pickle
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from disen_ops.compat.deferred.tape import Call, Copies, Slot, Tape, found, listed, mapped

aten = torch.ops.aten

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_sparse is_nested"
_METHODS = (
    "size dim numel stride __len__ __hash__ is_contiguous is_floating_point is_complex expand_as"
    " new_zeros new_ones new_full new_empty to float type_as cpu cuda contiguous"
)
_MAY_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    F.dropout,
    Tensor._backward_hooks.__set__,  # type: ignore[union-attr]  # autograd resets it, under a lock
}
"""If one of these does need them, it comes to `__torch_dispatch__`."""
_FACTORIES = {op.default for op in (aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)}
_GATHERS = aten.index.Tensor, aten.index_select.default, aten.embedding.default


@dataclass
class Promise:
    """Where a tensor's values will be, and the form that they had at a version of the tensor."""

    first_tape: Tape
    slot: Slot
    form: Any = None
    version: int = 0

    @property
    def tape(self) -> Tape:
        return self.first_tape.current()


class Deferred(Tensor):
    """Autograd takes it for any other tensor. Once computed, it holds its values as they do."""

    _promise: Promise | None = None

    @staticmethod
    def __new__(cls, tape: Tape, slot: Slot) -> Deferred:
        meta = slot.meta
        layout = meta.shape, meta.stride(), meta.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=tape.device)
        self._promise = Promise(tape, slot)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(Deferred, kind) for kind in types):  # another subclass has its say
            args, kwargs = mapped(Deferred, lambda each: ordinary(each, func), (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func not in _MAY_NEED_NO_VALUES:
                for tensor in found(Deferred, (args, kwargs)):
                    compute(tensor, func)
                    _shed_class(tensor)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is aten.detach.default:  # as autograd saves and restores a result
            return _detached(args[0])
        if op in _FACTORIES:
            return op(
                torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs
            )
        for tensor in found(Deferred, (args, kwargs)):
            compute(tensor, op.overloadpacket)
        with torch._C._DisableTorchDispatch():
            return op(*args, **kwargs)

    # torch refuses these to a class like ours, or would let it show.

    def numpy(self, *, force: bool = False) -> Any:
        return _exported(self, Tensor.numpy).numpy(force=force)

    def tolist(self) -> Any:
        return _exported(self, Tensor.tolist).tolist()

    def as_subclass(self, cls: Any) -> Any:
        return ordinary(self, Tensor.as_subclass).as_subclass(cls)

    def __repr__(self) -> str:  # type: ignore[override]
        text = repr(_exported(self, repr))
        return text.replace("AliasBackward0", type(self.grad_fn).__name__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _exported(self, pickle.dump).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_exported(self, copy.deepcopy), memo)


def promise_of(value: object) -> Promise | None:
    """That of a tensor which still has no values."""
    promise = value._promise if isinstance(value, Deferred) else None
    return None if promise is None or promise.tape.is_replayed else promise


def compute(tensor: Tensor, func: Any) -> None:
    """Gives a deferred tensor its values, as `func` needs them."""
    if (promise := vars(tensor).get("_promise")) is not None:
        promise.tape.replay(_name_of(func))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensor.data = promise.slot.value
        vars(tensor).pop("_promise", None)


def ordinary(tensor: Deferred, func: Any) -> Tensor:
    """A view of it that is of torch's own class."""
    compute(tensor, func)
    with torch._C.DisableTorchFunction():
        view: Tensor = aten.alias(tensor)
    return view


def reshape_in_place(func: Any, args: Any, kwargs: Any) -> Any:
    """`t_` and the like. On a view of a subclass, autograd would keep the view's old shape."""
    with torch._C.DisableTorchFunction():
        view: Any = args[0]
        base = view._base
        if not isinstance(base, Deferred) or view.grad_fn is None:
            return None
        if view._use_count() > 1:  # so it cannot be swapped
            _refuse_later_edits(base, base._version + 1)
            return None
        compute(view, func)
        like = func(_twin(view).detach(), *args[1:], **kwargs)
        layout = like.shape, like.stride(), like.storage_offset()
        torch.utils.swap_tensors(view, base.as_strided(*layout))
        torch.autograd.graph.increment_version(view)
    return view


def _refuse_later_edits(base: Tensor, version: int) -> None:
    """An edit through a view that has kept its old shape would give a wrong gradient."""
    counter = base.detach()  # which shares the version, and does not hold the hook

    def check(_: Tensor) -> None:
        if counter._version > version:
            raise RuntimeError(
                "disen_ops cannot follow a view of deferred scores that is reshaped in place and"
                " then edited; run with --no-defer, or accelerate(defer=False)"
            )

    base.register_hook(check)


def _name_of(func: Any) -> str:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return str(getattr(func.__self__ if is_property else func, "__name__", func))


def _detached(tensor: Deferred) -> Tensor:
    """It must be of our class, or `nn.Parameter` would refuse the tensor."""
    if (promise := promise_of(tensor)) is not None:
        out: Tensor = record(promise.tape, aten.detach.default, (tensor,), {})
        return out
    compute(tensor, aten.detach)
    with torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(Deferred, tensor)


def _shed_class(tensor: Tensor) -> None:
    """A constant may live long. It becomes an ordinary tensor, unless torch too is holding it."""
    if not vars(tensor).pop("_is_original", False) or tensor.requires_grad or tensor._is_view():
        return
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, _twin(tensor))


def _twin(tensor: Tensor) -> Tensor:
    """An ordinary leaf on the same memory, with the same attributes."""
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    twin.data = tensor
    vars(twin).update(vars(tensor))
    return twin.requires_grad_(tensor.requires_grad)


def _exported(tensor: Deferred, func: Any) -> Tensor:
    """An ordinary tensor that is a leaf only if this one is."""
    compute(tensor, func)
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):  # which turns gradients on
        if tensor.grad_fn is not None:
            return ordinary(tensor, func)
        twin = _twin(tensor)
        twin.grad = tensor.grad
        return twin


def record(tape: Tape, op: Any, args: Any, kwargs: Any, copies: Copies | None = None) -> Any:
    """Puts an operator's call on the tape, and gives its deferred results."""

    def held(tensor: Tensor) -> Slot | Tensor:
        if (promise := promise_of(tensor)) is not None:
            return promise.slot
        assert copies is not None
        private = copies.of(tensor).detach()
        if not (op in _GATHERS and tensor is args[0]):  # a gather's gradient reads only the ids
            tape.sources.append((weakref.ref(tensor), private))
        return private

    with torch._C.DisableTorchFunction(), torch.no_grad():
        call = Call(op, mapped(Tensor, held, args), mapped(Tensor, held, kwargs), results=[])
        if op._schema.is_mutable:
            if promise_of(args[0]) is None or torch.Tag.inplace_view in op.tags:
                raise NotImplementedError(f"{op} cannot wait")
            out = args[0]
        else:
            metas = call.metas()
            call.results.extend(Slot(meta) for meta in listed(metas))
            tensors = [Deferred(tape, slot) for slot in call.results]
            out = tensors[0] if isinstance(metas, Tensor) else type(metas)(tensors)
    tape.calls.append(call)
    return out


class Recording(TorchDispatchMode):
    """Records the operators that a call of the script comes down to."""

    def __init__(self, tape: Tape, copies: Copies) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape, self._copies = tape, copies
        self._is_start = not tape.calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it is never on under the compiler, which takes a second to import

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = found(Tensor, (args, kwargs))
        starts = self._is_start and not op.is_view and any(map(Tensor.is_floating_point, tensors))
        if starts or any(map(promise_of, tensors)):
            return record(self._tape, op, args, kwargs, self._copies)
        return op(*args, **kwargs)
