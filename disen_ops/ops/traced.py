"""A pass as an operator that `torch.compile` does not look into, for any back end."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("disen_traced", "DEF")


class Traced:
    """`torch.ops.disen_traced.<pass>`, whose last argument names the back end.

    The compiler specialises on an operator's floats, and gives up after eight values. So a second
    overload takes them as 0-d tensors, and serves the calls in which one is symbolic.
    """

    def __init__(
        self,
        signature: Callable[..., Any],
        callers: dict[str, Callable[..., Any]],
        fakes: dict[str, Callable[..., Any]],
    ) -> None:
        kinds = [p.annotation for p in inspect.signature(signature).parameters.values()]
        self.floats = floats = [place for place, kind in enumerate(kinds) if kind is float]

        def run(*inputs: Any) -> Any:
            values = [float(v) if place in floats else v for place, v in enumerate(inputs[:-1])]
            output = callers[inputs[-1]](*values)
            if isinstance(output, tuple):  # contiguous, as the fakes promise
                return tuple(part.contiguous() for part in output)
            return output.contiguous()

        schema = torch.library.infer_schema(signature, mutates_args=())
        schema = schema.replace(") ->", ", str backend) ->")
        schemas = {signature.__name__: schema}
        if floats:
            schemas[f"{signature.__name__}_of_tensors"] = schema.replace("float ", "Tensor ")
        self.ops: list[Any] = []
        for name, schema in schemas.items():
            _library.define(name + schema)
            _library.impl(name, run, "CompositeExplicitAutograd")
            self.ops.append(getattr(torch.ops.disen_traced, name).default)
            torch.library.register_fake(self.ops[-1], lambda *v: fakes[v[-1]](*v[:-1]))

    def call(self, backend: str, raw: Any, inputs: tuple[Any, ...]) -> Any:
        """Prefers the raw op, with which an exported program needs no Python."""
        from torch.fx.experimental.symbolic_shapes import has_static_value  # which loads sympy

        numbers = [inputs[place] for place in self.floats]
        if all(not isinstance(v, torch.Tensor) and has_static_value(v) for v in numbers):
            return raw(*inputs) if backend == "native" else self.ops[0](*inputs, backend)
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        values = [zero + v if place in self.floats else v for place, v in enumerate(inputs)]
        return self.ops[1](*values, backend)
