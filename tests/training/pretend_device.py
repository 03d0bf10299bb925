"""Run as a program: every public call, on a device that is not the CPU.

The device is torch's spare one, whose tensors here wrap CPU tensors. Like CUDA, it refuses to mix
the two, and it notes what would make the host wait. Registering it changes the whole process.
"""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

import disen_ops
from disen_ops import randomness
from disen_ops.backends.selfcheck import converted, outcome
from disen_ops.data.cross_domain import cold_start_split
from disen_ops.data.synthetic import planted_split, tastes
from disen_ops.models import MODELS
from disen_ops.report.page import render
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer
from tests.parity import samples


class Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("pretend", Module())
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "isin", "segment_reduce"),
    *("linalg_cholesky_ex", "_linalg_check_errors", "_linalg_svd", "_linalg_eigh"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # CUDA takes CPU indices too
log = []


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        made.inner = inner
        return made

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.inner = value.inner

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    name, leaves = func.overloadpacket.__name__, pytree.tree_leaves((args, kwargs))
    remote = [leaf for leaf in leaves if isinstance(leaf, Remote)]
    target = kwargs.get("device") or (DEVICE if remote else torch.device("cpu"))
    if not remote and target.type == "cpu":
        return func(*args, **kwargs)
    local = [t for t in leaves if torch.is_tensor(t) and not isinstance(t, Remote) and t.dim()]
    is_copy = name in ("_to_copy", "copy_")
    is_indexed = name in INDEXING and all(any(t is index for index in args[1]) for t in local)
    assert is_copy or is_indexed or not local, f"{func} mixes devices"
    waits = (
        name in WAITING
        or bool(local or target.type == "cpu")
        or (name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1]))
        or (name == "repeat_interleave" and "output_size" not in kwargs)
    )
    settings = [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves]
    log.append((name, waits, settings))
    plain = pytree.tree_map_only(Remote, lambda t: t.inner, (args, kwargs))
    out = func(*plain[0], **plain[1] | ({"device": "cpu"} if kwargs.get("device") else {}))
    if name == "copy_":
        return args[0]
    if target.type == "cpu":
        return out
    for each in remote:  # as out= and squeeze_ leave them
        if each.shape != each.inner.shape:
            each.data = Remote(each.inner)
    known = {id(each.inner): each for each in remote} if func._schema.is_mutable else {}
    wrapped = pytree.tree_map_only(
        torch.Tensor, lambda t: known[id(t)] if id(t) in known else Remote(t), out
    )
    return wrapped if known else return_and_correct_aliasing(func, args, kwargs, wrapped)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class FromLists(torch.overrides.TorchFunctionMode):
    """torch moves these to the device beneath every dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return func(*args, **kwargs | {"device": None}).to(kwargs["device"])
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            return func(*args[:2], args[0].new_full((), args[2]))
        return func(*args, **kwargs)


@contextlib.contextmanager
def pretending():
    def on_cpu(self, device, *, own, init=randomness.Stream.__init__):
        init(self, torch.device("cpu"), own=own)
        self.generators["pretend"] = self.generators["cpu"]

    with mock.patch.object(randomness.Stream, "__init__", on_cpu), Factories(), FromLists():
        yield


A, B = (planted_split(name, tastes(60, 3, 0), 45, 500, 3, len(name)) for name in ("film", "books"))
DATA = {1: A, 2: cold_start_split(A, B, seed=0)}


def check_steps(name, preset):
    """No step waits, and each does the same to the same shapes, as replaying one needs."""
    kind, data = MODELS[name], DATA[MODELS[name].domain_count]
    config = kind.config_class.preset(preset, dim=8, batch_size=64, batches_per_epoch=4)
    trainer = Trainer(built(kind, data, config, 0, DEVICE), data, config, 0)
    _, steps, scale_rates = trainer.batches, [], trainer.optimizer.scale_rates

    def between_steps(share):  # so it is not replayed, and may differ each time
        before = len(log)
        scale_rates(share)
        log[before:] = [entry for entry in log[before:] if entry[1]]

    trainer.optimizer.scale_rates = between_steps
    trainer.run_epoch(lambda: (steps.append(log.copy()), log.clear()))
    assert [op for step in steps[1:] for op, waits, _ in step if waits] == [], (name, preset)
    inner = [[entry for entry in step if entry[0] != "lerp_"] for step in steps[2:]]
    assert inner[0] == inner[1], (name, preset)
    assert len(inner[0]) > 50


def check_calls(name):
    data = DATA[MODELS[name].domain_count]
    with tempfile.TemporaryDirectory() as out:
        settings = {"model": name, "dim": 8, "batches_per_epoch": 2, "device": DEVICE, "out": out}
        disen_ops.fit(data, epochs=1, **settings)
        trained = disen_ops.fit(data, epochs=2, resume=True, refit=True, **settings)
        run, on_cpu = disen_ops.load(out, device=DEVICE), disen_ops.load(out)
        for using in ("model", "walk", "blend", "popularity"):
            assert len(run.recommend(using=using)) == len(on_cpu.recommend(using=using))
            assert len(run.recommend_new(["film1/intent1"], 3, using=using)) == 3
            torch.testing.assert_close(
                run.evaluate(using=using), on_cpu.evaluate(using=using), rtol=0, atol=0.03
            )
        assert run.recommend(["user1", "nobody"]).sources[1] == "popularity"
        only = ["film1/intent1", "film2/intent2", "film4/intent1"]
        for call in (
            lambda run: run.recommend(["user1", "nobody"], 5, only, only[2:], domain="film"),
            lambda run: run.similar("film1/intent1", 3),
            lambda run: run.similar("film1/intent1", 3, domain=run.problems[-1].name),
        ):
            assert [row.item for row in call(run)] == [row.item for row in call(on_cpu)]
        torch.testing.assert_close(
            *(dict(each.explain("user1", only[0], using="blend")) for each in (run, on_cpu)),
            rtol=0,
            atol=1e-3,
        )
        more = planted_split("film", tastes(70, 3, 0), 48, 100, 3, 9)
        assert len(run.update(more, f"{out}/updated").recommend("user65")) == 10
        assert run.embeddings() == trained.embeddings()
        for call in (run.intent_weights, run.edge_masks):
            with contextlib.suppress(ValueError):  # not every model has them
                call("user1")
        run.export(f"{out}/tables"), run.save(f"{out}/saved"), render(run)


if __name__ == "__main__":
    with pretending():
        if sys.argv[1] == "ops":
            for op, arguments in samples().items():
                found, expected = (
                    outcome(getattr(disen_ops, op), converted(arguments, device))
                    for device in (DEVICE, "cpu")
                )
                torch.testing.assert_close(found, expected)
        else:
            for preset in MODELS[sys.argv[1]].config_class.PRESETS:
                check_steps(sys.argv[1], preset)
            check_calls(sys.argv[1])
    print(len(log) > 0, flush=True)
    os._exit(0)  # autograd's thread for the device may still hold a tensor, and would abort an exit
