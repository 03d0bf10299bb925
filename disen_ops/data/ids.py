"""The one spelling of an id, for reading and for every lookup."""

import decimal
import numbers
from collections.abc import Iterable
from typing import Any

from disen_ops.common.errors import DataError


def spelled(values: Any) -> list[str]:
    """One id or any collection of them, as text: 7, 7.0, " 7" and `tensor(7)` are all "7".

    A table or an array with one column stands for that column.
    """
    shape: tuple[int, ...] = getattr(values, "shape", ())
    if len(shape) == 2 and shape[1] != 1:
        raise DataError(f"expected ids, not a table of {shape[1]} columns; give one column")
    if len(shape) == 2 and hasattr(values, "columns"):
        values = values.iloc[:, 0] if hasattr(values, "iloc") else values[_only_name(values)]
    return [value.strip() if type(value) is str else _one_id(value) for value in _listed(values)]


def as_texts(values: Any) -> list[str]:
    """A column's values, spelled as ids are. They may be of any type."""
    return [value.strip() if type(value) is str else _spelled(value) for value in _listed(values)]


def numbered(count: int) -> list[str]:
    """The ids of a data set that has only numbers."""
    return list(map(str, range(count)))


def _only_name(table: Any) -> Any:
    """Arrow's `columns` are the values, and polars' are the names."""
    return getattr(table, "column_names", table.columns)[0]


def _is_single(value: Any) -> bool:
    is_scalar = getattr(value, "ndim", None) == 0
    return is_scalar or isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _listed(values: Any) -> Iterable[Any]:
    if hasattr(values, "to_pylist"):
        values = _in_microseconds(values).to_pylist()
    elif hasattr(values, "tolist"):
        values = values.tolist()
    return [values] if _is_single(values) else values


def _in_microseconds(array: Any) -> Any:
    """Python's times are no finer, and Arrow refuses to round them unless it has pandas."""
    kind: Any = getattr(array, "type", None)
    if getattr(kind, "unit", None) != "ns":
        return array
    import pyarrow as pa  # type: ignore[import-untyped]  # which serving alone never loads

    if pa.types.is_timestamp(kind):
        return array.cast(pa.timestamp("us", kind.tz), safe=False)
    return array.cast(pa.time64("us") if pa.types.is_time(kind) else pa.duration("us"), safe=False)


def _one_id(value: Any) -> str:
    if type(value) is int or _is_single(value):
        return _spelled(value)
    if isinstance(value, dict) or len(row := list(value)) != 1:
        raise DataError(f"expected ids, not rows of several values such as {value!r:.60}")
    return _one_id(row[0])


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
