"""The one spelling of an id, for reading and for every lookup."""

import decimal
import numbers
from collections.abc import Iterable
from typing import Any


def spelled(values: Any) -> list[str]:
    """One id or any collection of them, as text: 7, 7.0, " 7" and `tensor(7)` are all "7"."""
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    elif hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    return [value.strip() if type(value) is str else _spelled(value) for value in values]


def _spelled(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if hasattr(value, "as_py"):
        value = value.as_py()
    elif getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    is_number = isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool)
    if is_number and value == value and abs(value) < float("inf") and value == int(value):
        value = int(value)
    return str(value).strip()
