"""Fused kernels for disentangled graph recommenders."""

import importlib
from typing import TYPE_CHECKING, Any

from disen_ops.common import startup

if startup.is_command():  # OpenMP reads its variables when torch loads
    startup.prepare()

from disen_ops import reference
from disen_ops.backends import selfcheck as selfcheck
from disen_ops.graph import Graph
from disen_ops.ops.affinity_walk import affinity_walk
from disen_ops.ops.edges import edge_dot, edge_softmax, edge_sum
from disen_ops.ops.info_nce import info_nce
from disen_ops.ops.intent_aggregate import intent_aggregate
from disen_ops.ops.intent_attention import intent_attention
from disen_ops.ops.inter_domain_loss import inter_domain_loss
from disen_ops.ops.intra_domain_loss import intra_domain_loss
from disen_ops.ops.logsumexp_scores import logsumexp_scores
from disen_ops.ops.masked_propagate import masked_propagate
from disen_ops.ops.propagate import propagate
from disen_ops.ops.softmax_loss import softmax_loss
from disen_ops.ops.topk import topk

for _op in ("masked_encoder", "mixed_topk", "sparse_topk", "unit"):  # registered, but not exported
    importlib.import_module(f"disen_ops.ops.{_op}")

if TYPE_CHECKING:
    from disen_ops import compat as compat
    from disen_ops import functional as functional
    from disen_ops import models as models
    from disen_ops import nn as nn
    from disen_ops.api import fit as fit
    from disen_ops.api import load as load
    from disen_ops.api import study as study

__all__ = [
    "Graph",
    "affinity_walk",
    "edge_dot",
    "edge_softmax",
    "edge_sum",
    "info_nce",
    "intent_aggregate",
    "intent_attention",
    "inter_domain_loss",
    "intra_domain_loss",
    "logsumexp_scores",
    "masked_propagate",
    "propagate",
    "reference",
    "softmax_loss",
    "topk",
]


_MODULES = "compat", "functional", "models", "nn"
_CALLS = "fit", "load", "study"


def __getattr__(name: str) -> Any:
    """What brings pyarrow or the models with it, or few callers need, loads on first use."""
    if name in _MODULES:
        return importlib.import_module(f"disen_ops.{name}")
    if name not in _CALLS:
        raise AttributeError(f"module 'disen_ops' has no attribute {name!r}")
    from disen_ops import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES, *_CALLS})
