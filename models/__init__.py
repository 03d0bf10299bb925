"""The papers' models, as thin modules over the ops."""

from disen_ops.models.dccf import DCCF, DCCFConfig
from disen_ops.models.disco import DisCo, DisCoConfig, DomainBatch
from disen_ops.models.lightgcn import LightGCN, LightGCNConfig

__all__ = [
    "DCCF",
    "DCCFConfig",
    "DisCo",
    "DisCoConfig",
    "DomainBatch",
    "LightGCN",
    "LightGCNConfig",
]
