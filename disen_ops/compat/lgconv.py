"""PyG's `LGConv`."""

from typing import Any

import torch
from torch import Tensor, nn

from disen_ops.compat.structure import batched_product, ends, gcn_weights, structure_of
from disen_ops.compat.torch_sparse import SparseTensor


class LGConv(nn.Module):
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

    def reset_parameters(self) -> None:
        """There are none."""

    def forward(
        self, x: Tensor, edge_index: Tensor | SparseTensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        """`edge_index` is [2, E] with sources first, or a transposed sparse adjacency matrix."""
        if isinstance(edge_index, SparseTensor):
            targets, sources, edge_weight = edge_index.coo()
        elif isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            coo = edge_index.to_sparse_coo().coalesce()
            (targets, sources), edge_weight = coo.indices(), coo.values()
        else:
            sources, targets = ends("LGConv: edge_index", edge_index)
        nodes = x.shape[-2]
        structure = structure_of(targets, sources, (nodes, nodes))
        if not self.normalize:
            return structure.multiply(edge_weight, x)
        if edge_weight is None and x.dtype != torch.float64:  # a graph's weights are float32
            return batched_product(structure.gcn_normalized, x)
        values = x.new_ones(len(targets)) if edge_weight is None else edge_weight
        return structure.multiply(gcn_weights(targets, sources, values, nodes), x)
