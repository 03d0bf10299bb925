"""What the forms and their rules share."""

import numbers
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from disen_ops.compat import setting

LEAST_VALUES = 2**18
"""A smaller tensor is computed sooner than it is deferred."""


class Form:
    """The values of a deferred tensor, in terms of small tensors that nobody else can edit."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Known(Form):
    """A view, such as a diagonal. Its values are at hand, but an edit must reach its base."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class NoRule(Exception):
    """Leaves a call to torch."""


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def axis_of(dim: Any) -> int:
    """0 or 1, from any way to name one axis of a matrix."""
    (axis,) = dim if isinstance(dim, tuple | list) else (dim,)
    require(type(axis) is int and -2 <= axis < 2)
    return int(axis % 2)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_operand(value: Any, shape: tuple[int, ...]) -> float | Tensor:
    """A number; or a tensor to broadcast over a matrix, as [rows, 1], [1, columns] or [1, 1]."""
    if is_number(value):
        return float(value)
    require(setting.is_dense(value) and value.dim() <= 2)
    operand: Tensor = value[(None,) * (2 - value.dim())]
    require(operand.shape in ((shape[0], 1), (1, shape[1]), (1, 1)))
    return operand


def is_by_column(operand: float | Tensor) -> bool:
    return isinstance(operand, Tensor) and operand.shape[1] > 1
