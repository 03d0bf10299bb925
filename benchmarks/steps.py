"""Whole training steps: forward, backward and Adam, on one batch."""

import contextlib
import copy
import functools
import types
from importlib.util import find_spec
from unittest import mock

import torch

import disen_ops
from disen_ops.api.tasks import DCCFTask, DisCoTask
from disen_ops.compat import torch_sparse as stand_in
from disen_ops.models import DCCFConfig, DisCoConfig
from disen_ops.ops import registry
from disen_ops.training.trainer import Trainer

from . import graphs
from .race import OURS, Workload
from .rivals import expert
from .rivals.authors_dccf import PLAIN_TORCH_SPARSE, AuthorsDCCF


def step_of(model, config, batch, patch=contextlib.nullcontext):
    """The first call has no dropout, so that its losses and gradients can be compared."""
    task = types.SimpleNamespace(
        model=model.eval(), after_step=getattr(model, "after_step", lambda: None)
    )
    trainer = Trainer(task, config, seed=0)

    def call():
        with patch():
            terms = trainer.step(batch)
        model.train()
        learned = sorted((name, p) for name, p in model.named_parameters() if p.requires_grad)
        return [*terms.values(), *(p.grad for _, p in learned)]

    return call


def _contenders(model, config, batch, device):
    """The experts run our own model, so that they have the same glue around their ops."""
    ways = {
        expert.EXPERT: expert.back_end,
        expert.CORNERS: functools.partial(expert.cutting_corners, device),
    }
    rivals = {name: step_of(copy.deepcopy(model), config, batch, way) for name, way in ways.items()}
    return {OURS: step_of(model, config, batch), **rivals}


def products(model, batch):
    """The operations of a step's large matrix products, counted as in `workloads`."""
    counts = {
        "info_nce": lambda out, anchor, *_: 6 * len(anchor) * anchor.numel(),
        "intent_attention": lambda out, x, prototypes: 14 * len(x) * prototypes.numel(),
        "intent_aggregate": lambda out, graph, x, w, *_: (
            (4 + 8 * out.requires_grad) * len(out) * w.numel()
        ),
    }
    found = []

    def counted(op, *arguments, **settings):
        found.append(counts[op.__name__](out := op(*arguments, **settings), *arguments))
        return out

    with mock.patch.dict(registry.wrappers, dict.fromkeys(counts, counted)):
        model(*batch)
    return sum(found)


def torch_sparse_or_plain():
    """The real package where it is installed, and its name."""
    if not find_spec("torch_sparse"):
        return PLAIN_TORCH_SPARSE, "torch_sparse's calls in plain torch"
    import torch_sparse

    return torch_sparse, "torch_sparse"


def _dccf(device, graph):
    torch.manual_seed(0)
    config = DCCFConfig.paper()
    task = DCCFTask(graphs.split(graph), config, 0, torch.device(device))
    return task.model, config, next(task.batches())


def _authors(kind, model, graph, sparse, device):
    rival = kind(graphs.interactions(graph).to(device), sparse)
    rival.load_state_dict(model.state_dict())
    return rival


def dccf_step(device="cpu", graph="lightgcn_gowalla", paper_style=True):
    model, config, batch = _dccf(device, graph)

    calls = _contenders(model, config, batch, device)
    if paper_style:
        calls["paper style"] = step_of(
            _authors(AuthorsDCCF, model, graph, torch_sparse_or_plain()[0], device), config, batch
        )
    return Workload(f"DCCF step, paper preset, {graph}", calls, 3, products(model, batch), device)


class WithOurMask(AuthorsDCCF):
    def mask(self, keys, e):
        return disen_ops.masked_propagate(self.graph, keys, e)


class WithOurContrast(WithOurMask):
    def contrast(self, anchor, view):
        return disen_ops.info_nce(anchor, view, temperature=1.0)


def migrated_step(device="cpu", graph="lightgcn_gowalla"):
    model, config, batch = _dccf(device, graph)
    real, name = torch_sparse_or_plain()
    stages = {
        OURS: (WithOurContrast, stand_in),
        "import and mask": (WithOurMask, stand_in),
        "import alone": (AuthorsDCCF, stand_in),
        name: (AuthorsDCCF, real),
    }
    calls = {
        stage: step_of(_authors(kind, model, graph, sparse, device), config, batch)
        for stage, (kind, sparse) in stages.items()
    }
    return Workload(
        "the authors' DCCF step, with import, mask and InfoNCE replaced", calls, None, device=device
    )


def disco_step(device="cpu", **changes):
    torch.manual_seed(0)
    config = DisCoConfig.paper(**changes)
    task = DisCoTask(graphs.game_video(), config, 0, torch.device(device))
    batch = next(task.batches())

    calls = _contenders(task.model, config, batch, device)
    name = f"DisCo step, paper preset, batch {config.batch_size}, K {config.intents}"
    return Workload(name, calls, 3, products(task.model, batch), device)
