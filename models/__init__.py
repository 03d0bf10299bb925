"""The papers' models, as thin modules over the ops, and the base of one's own."""

import importlib
import pkgutil
import sys

from disen_ops.data.batches import DomainBatch, DomainBatches, NodeBatches, TripleBatches
from disen_ops.models.base import Model, adjacency
from disen_ops.models.config import Config, within
from disen_ops.models.dccf import DCCF, DCCFConfig
from disen_ops.models.dgcf import DGCF, DGCFConfig
from disen_ops.models.disco import DisCo, DisCoConfig
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.lightgcn import LightGCN, LightGCNConfig
from disen_ops.models.objectives import Objective
from disen_ops.models.recipe import RecipeConfig

MODELS: dict[str, type[Model]] = {"dccf": DCCF, "disco": DisCo, "lightgcn": LightGCN, "dgcf": DGCF}
"""By name. The first that takes as many domains as the data has is the default."""

__all__ = [
    "DCCF",
    "DGCF",
    "MODELS",
    "Config",
    "DCCFConfig",
    "DGCFConfig",
    "DisCo",
    "DisCoConfig",
    "DomainBatch",
    "DomainBatches",
    "Embeddings",
    "LightGCN",
    "LightGCNConfig",
    "Model",
    "NodeBatches",
    "Objective",
    "RecipeConfig",
    "TripleBatches",
    "adjacency",
    "within",
]

if __name__ == "models":  # imported by its place in a checkout, which must not make second copies
    for _name in ("models", *(each.name for each in pkgutil.iter_modules(__path__, "models."))):
        sys.modules[_name] = importlib.import_module(f"disen_ops.{_name}")
