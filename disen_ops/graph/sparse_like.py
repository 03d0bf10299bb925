"""What research code, and `nn.Module`, ask of the sparse tensor that a graph replaces."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from disen_ops.graph.arguments import require
from disen_ops.graph.seal import Sealed

_PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.matmul  # before `compat` wraps them


class SparseLike(Sealed):
    """A graph as a coalesced COO tensor of float32 constants."""

    if TYPE_CHECKING:  # what a Graph supplies

        @property
        def weight(self) -> Tensor: ...
        @property
        def shape(self) -> tuple[int, int]: ...
        @property
        def T(self) -> Self: ...
        def edges(self) -> tuple[Tensor, Tensor]: ...
        def to(self, *args: Any, **kwargs: Any) -> Self: ...

    dtype, is_sparse, requires_grad = torch.float32, True, False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Lets a graph stand where code multiplies a sparse tensor by a dense one."""
        if function in _PRODUCTS and not kwargs and len(args) == 2 and isinstance(args[1], Tensor):
            return args[0] @ args[1]
        return NotImplemented

    def indices(self) -> Tensor:
        """[2, E] int64, in a new tensor."""
        return torch.stack(self.edges())

    def values(self) -> Tensor:
        self.verify()
        return self.weight

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return self.weight.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def t(self) -> Self:
        return self.T

    def is_coalesced(self) -> bool:
        return True

    def coalesce(self) -> Self:
        return self

    detach = float = coalesce

    def to_dense(self) -> Tensor:
        return self.weight.new_zeros(self.shape).index_put_(self.edges(), self.weight)

    @property
    def is_cuda(self) -> bool:
        return self.weight.is_cuda

    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def cpu(self) -> Self:
        return self.to("cpu")

    # The rest is for a graph that is a module's buffer.

    def is_floating_point(self) -> bool:
        """False, so that a module's `half()` and `double()` pass it by."""
        return False

    is_complex = is_floating_point

    @property
    def is_meta(self) -> bool:
        return self.weight.is_meta

    def share_memory_(self) -> Self:
        for part in self._parts():
            part.share_memory_()
        return self

    def copy_(self, other: Any) -> Self:
        """Serves `load_state_dict`. A graph never changes, so `other` must equal it."""
        theirs = other if isinstance(other, SparseLike) else other.to_sparse_coo().coalesce()
        pairs = (self.indices(), theirs.indices()), (self.values(), theirs.values())
        require(
            self.size() == theirs.size() and all(torch.equal(a, b.to(a)) for a, b in pairs),
            "a graph cannot be overwritten by another; use load_state_dict(..., assign=True)",
        )
        return self
