"""Argument checks, whose errors name the op, the rule and the value."""

import math
import numbers

import torch
from torch import Tensor

from disen_ops.graph import Graph

MAX_WALK_ROWS = 32_768
"""The largest batch of a walk. Each [B, B] matrix takes 4 GB at this size."""


class Checks:
    """The checks of one op, given its tensors' axes as `name="N D"`.

    Axes with one letter must agree. Only those called B, E, M or N may be empty.
    """

    def __init__(self, op: str, **layouts: str) -> None:
        self.op = op
        self.layouts = [(name, layout.split()) for name, layout in layouts.items()]
        self._passed: dict[object, torch.dtype] = {}

    def error(self, rule: str) -> ValueError:
        return ValueError(f"{self.op}: {rule}")

    def tensors(self, *tensors: Tensor | None, optional: int = 0) -> torch.dtype:
        """Checks the leading tensors, and returns their common dtype.

        The last `optional` of them may be None.
        """
        for place, tensor in enumerate(tensors):
            is_omitted = tensor is None and place >= len(tensors) - optional
            if not isinstance(tensor, Tensor) and not is_omitted:
                name = self.layouts[place][0]
                raise TypeError(f"{self.op}: {name} must be a tensor, not {type(tensor).__name__}")
        if torch.compiler.is_compiling():
            return self._common_dtype(tensors)
        # Training repeats the same shapes, and on a small input the checks outlast the kernel.
        kinds = tuple([t if t is None else (t.shape, t.dtype, t.device, t.layout) for t in tensors])
        if (dtype := self._passed.get(kinds)) is None:
            if len(self._passed) > 256:
                self._passed.clear()
            dtype = self._passed[kinds] = self._common_dtype(tensors)
        return dtype

    def _common_dtype(self, given: tuple[Tensor | None, ...]) -> torch.dtype:
        tensors = {place: tensor for place, tensor in enumerate(given) if tensor is not None}
        first_seen: dict[str, tuple[int, int]] = {}
        dtype, device = tensors[0].dtype, tensors[0].device
        for place, tensor in tensors.items():
            name, axes = self.layouts[place]
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                found = tensor.dtype if tensor.layout == torch.strided else tensor.layout
                raise TypeError(f"{self.op}: {name} must be dense and floating-point, not {found}")
            if tensor.device != device:
                raise self.error(
                    f"{self.layouts[0][0]} is on {device} but {name} is on {tensor.device}"
                )
            if tensor.dim() != len(axes):
                raise self.error(f"{name} must be [{', '.join(axes)}], not {list(tensor.shape)}")
            for axis, size in zip(axes, tensor.shape, strict=True):
                other, expected = first_seen.setdefault(axis, (place, size))
                if size != expected:
                    both = " and ".join(
                        self._describe(at, tensors) for at in sorted({other, place})
                    )
                    raise self.error(f"{both} must agree on {axis}")
                if axis not in "BEMN" and size == 0:
                    raise self.error(f"{self._describe(place, tensors)} needs {axis} above 0")
            dtype = torch.promote_types(dtype, tensor.dtype)
        return dtype

    def _describe(self, place: int, tensors: dict[int, Tensor]) -> str:
        name, axes = self.layouts[place]
        return f"{name} [{', '.join(axes)}] = {list(tensors[place].shape)}"

    def graph(self, graph: Graph, x: Tensor, *, square: bool = False) -> None:
        """Checks a graph whose columns are the rows of `x`."""
        self.is_graph("graph", graph, x)
        height, width = graph.shape
        if square and height != width:
            raise self.error(f"graph must be square, not {graph.shape}; see Graph.bipartite()")
        if x.shape[0] != width:
            raise self.error(f"graph has {width} columns but x has {x.shape[0]} rows")

    def edge_values(self, graph: Graph, name: str, values: Tensor) -> None:
        self.is_graph("graph", graph, values)
        if values.shape[0] != graph.num_edges:
            raise self.error(
                f"graph has {graph.num_edges} distinct edges but {name} has {values.shape[0]} rows"
            )

    def is_graph(self, name: str, graph: Graph, like: Tensor) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"{self.op}: {name} must be a Graph, not {type(graph).__name__}")
        graph.verify()
        if graph.device != like.device:
            raise self.error(f"{name} is on {graph.device} but the tensors are on {like.device}")

    def rows(self, rows: Tensor | None, like: Tensor) -> Tensor | None:
        """Returns the ids as int64. Their range is checked where they are read."""
        if rows is None:
            return None
        if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
            found = rows.dtype if isinstance(rows, Tensor) else type(rows).__name__
            raise TypeError(f"{self.op}: rows must be an int32 or int64 tensor, not {found}")
        if rows.dim() != 1:
            raise self.error(f"rows must have one axis, but its shape is {list(rows.shape)}")
        if rows.device != like.device:
            raise self.error(f"rows is on {rows.device} but x is on {like.device}")
        return rows.long()

    def device_count(self, count: Tensor | None, like: Tensor) -> None:
        """Its range is checked where it is read."""
        if count is None:
            return
        if not isinstance(count, Tensor) or count.dtype != torch.int64:
            found = count.dtype if isinstance(count, Tensor) else type(count).__name__
            raise TypeError(f"{self.op}: count must be an int64 tensor, not {found}")
        if count.dim() != 0:
            raise self.error(f"count must have no axes, but its shape is {list(count.shape)}")
        if count.device != like.device:
            raise self.error(f"count is on {count.device} but the tensors are on {like.device}")

    def number(self, name: str, value: float, low: float, high: float = math.inf) -> None:
        if not isinstance(value, int | float | numbers.Real):
            raise TypeError(f"{self.op}: {name} must be a number, not {type(value).__name__}")
        if not low <= value <= high:
            raise self.error(f"{name} must be from {low:g} to {high:g}, not {value}")

    def flag(self, name: str, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"{self.op}: {name} must be True or False, not {value!r}")

    def temperature(self, name: str, value: float) -> None:
        self.number(name, value, 1e-30, 1e30)  # its inverse must fit float32

    def count(self, name: str, value: int, least: int = 0) -> None:
        if not isinstance(value, int | numbers.Integral) or isinstance(value, bool):
            raise TypeError(f"{self.op}: {name} must be an integer, not {value!r}")
        if value < least:
            raise self.error(f"{name} must be {least} or more, not {value}")

    def walk(self, z: Tensor, steps: int, alpha: float) -> None:
        self.count("steps", steps)
        self.number("alpha", alpha, 0, 1)
        if z.shape[0] > MAX_WALK_ROWS:
            raise self.error(f"a walk takes at most {MAX_WALK_ROWS} rows, not {z.shape[0]}")
