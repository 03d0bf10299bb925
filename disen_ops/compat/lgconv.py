"""PyG's `LGConv`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from disen_ops.compat.structure import batched_product, ends, gcn_weights, structure_of
from disen_ops.compat.torch_sparse import SparseTensor

if TYPE_CHECKING:
    from torch.nn import Module as Base
else:
    try:  # PyG's explainers look for its own layers
        from torch_geometric.nn import LGConv as Base
    except ImportError:
        from torch.nn import Module as Base


class LGConv(Base):
    """LightGCN's layer, with the signature and the results of `torch_geometric.nn.LGConv`."""

    def __init__(self, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__()
        usual = {"aggr": ("add", "sum"), "flow": ("source_to_target",), "node_dim": (-2,)}
        for name, value in kwargs.items():
            if value not in usual.get(name, ()):
                raise NotImplementedError(
                    f"{name}={value!r} is not supported by disen_ops.compat.LGConv"
                )
        self.normalize = normalize

    def __setstate__(self, state: dict[str, Any]) -> None:
        LGConv.__init__(self)  # it may have been stored where PyG was not installed
        vars(self).update(state)

    def reset_parameters(self) -> None:
        """There are none."""

    def forward(
        self, x: Tensor, edge_index: Tensor | SparseTensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        """`edge_index` is [2, E] with sources first, or a transposed sparse adjacency matrix."""
        if getattr(self, "explain", None):  # an explainer masks the messages, so PyG makes them
            out: Tensor = super().forward(x, edge_index, edge_weight)
            return out
        nodes = x.shape[-2]
        if hasattr(edge_index, "coo"):  # the stand-in's SparseTensor, or the real one
            shape = edge_index.size(0), edge_index.size(1)
            targets, sources, edge_weight = edge_index.coo()
            edge_weight = None if edge_weight is None else edge_weight.to(x.dtype)
        elif isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            shape = edge_index.size(0), edge_index.size(1)
            coo = edge_index.to_sparse_coo().coalesce()
            (targets, sources), edge_weight = coo.indices(), coo.values()
        else:
            shape = nodes, nodes
            sources, targets = ends("LGConv: edge_index", edge_index)
        if self.normalize and shape[0] != shape[1]:
            raise ValueError(f"LGConv: normalize=True needs a square matrix, not {shape}")
        if edge_weight is not None and edge_weight.shape[1:] == (1,):
            edge_weight = edge_weight[:, 0]
        structure = structure_of(targets, sources, shape)
        if not self.normalize:
            return structure.multiply(edge_weight, x)
        if edge_weight is None and x.dtype != torch.float64:  # a graph's weights are float32
            return batched_product(structure.gcn_normalized, x)
        values = x.new_ones(len(targets)) if edge_weight is None else edge_weight
        structure.check(values)
        return structure.multiply(gcn_weights(targets, sources, values, nodes), x)
