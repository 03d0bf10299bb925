"""Whole training steps: forward, backward and Adam, on one batch."""

import contextlib
import copy
import functools
from importlib.util import find_spec

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from disen_ops import backends
from disen_ops.models import DCCF, DCCFConfig, DisCo, DisCoConfig
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer

from . import gpu_rivals, graphs
from .race import OURS, ROUNDED, ROUNDED_TOLERANCE, Workload
from .rivals import expert
from .rivals.authors_dccf import PLAIN_TORCH_SPARSE, AuthorsDCCF

PRODUCTS = {  # the operations of each pass's large matrix products, counted as in `workloads`
    "disen::info_nce": lambda out, anchor, *_: 6 * len(anchor) * anchor.numel(),
    "disen::intent_attention": lambda out, x, prototypes, *_: 14 * len(x) * prototypes.numel(),
    "disen::masked_encoder": lambda out, users, items, prototypes, *rest: (
        0 if prototypes is None else 7 * rest[5] * len(out[0]) * prototypes.numel()
    ),
    "disen::intent_aggregate": lambda out, x, w, *_: 4 * len(out[0]) * w.numel(),
    "disen::intent_aggregate_backward": lambda out, grad, *rest: 8 * len(grad) * rest[3].numel(),
}


class Setup:
    """A new model and its first batch."""

    def __init__(self, kind, data, config, device):
        self.data, self.config, self.device = data, config, device
        self.model = built(kind, data, config, 0, torch.device(device))
        torch.manual_seed(0)
        self.batch = next(iter(Trainer(self.model, data, config, 0).batches))

    def step(self, model, way=contextlib.nullcontext):
        """The first call has no dropout, so that its losses and gradients can be compared."""
        trainer = Trainer(model.eval(), self.data, self.config, 0)
        learned = sorted((name, p) for name, p in model.named_parameters() if p.requires_grad)

        def call():
            if not model.training:
                torch.manual_seed(0)  # the softmax's groups
            with way():
                terms = trainer.step(self.batch)
            model.train()
            return [*terms.values(), *(p.grad for _, p in learned)]

        return call

    def race(self, name, **others):
        """The experts run our own model, so that they have the same glue around their ops."""
        ways = {
            OURS: contextlib.nullcontext,
            expert.EXPERT: expert.back_end,
            expert.CORNERS: functools.partial(expert.cutting_corners, self.device),
        }
        calls = {name: self.step(copy.deepcopy(self.model), way) for name, way in ways.items()}
        for rival in (expert.EXPERT, expert.CORNERS) if self.device == "cuda" else ():
            step = self.step(copy.deepcopy(self.model), ways[rival])
            calls[rival + ROUNDED] = gpu_rivals.tf32()(step)
        workload = Workload(name, calls | others, 3, self.products(), self.device)
        if self.config.precision == "bf16":
            workload.name, workload.tolerance = f"{name}, autocast", ROUNDED_TOLERANCE
        return workload

    def products(self):
        found, model = [], copy.deepcopy(self.model).eval()

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                out = func(*args, **(kwargs or {}))
                found.append(PRODUCTS.get(func.name(), lambda *_: 0)(out, *args))
                return out

        with backends.using("native"), Count():
            sum(model(*self.batch).values()).backward()
        return sum(found)


def torch_sparse_or_plain():
    """The real package where it is installed, and its name."""
    if not find_spec("torch_sparse"):
        return PLAIN_TORCH_SPARSE, "torch_sparse's calls in plain torch"
    import torch_sparse

    return torch_sparse, "torch_sparse"


def _authors(kind, setup, sparse):
    rival = kind(setup.data.train.to(setup.device), sparse)
    rival.load_state_dict(setup.model.state_dict())
    return setup.step(rival)


def dccf_step(device="cpu", graph="lightgcn_gowalla", paper_style=True, **changes):
    setup = Setup(DCCF, graphs.split(graph), DCCFConfig.paper(**changes), device)
    others = {}
    if paper_style:
        others["paper style"] = _authors(AuthorsDCCF, setup, torch_sparse_or_plain()[0])
    return setup.race(f"DCCF step, paper preset, {graph}", **others)


def default_step(device="cpu", graph="lightgcn_gowalla"):
    setup = Setup(DCCF, graphs.split(graph), DCCFConfig.preset(precision="bf16"), device)
    workload = setup.race(f"Default DCCF step, {graph}")
    workload.flops = None  # its gathers set the speed, and not its products
    return workload


def disco_step(device="cpu", **changes):
    config = DisCoConfig.paper(**changes)
    setup = Setup(DisCo, graphs.game_video(), config, device)
    return setup.race(f"DisCo step, paper preset, batch {config.batch_size}, K {config.intents}")
