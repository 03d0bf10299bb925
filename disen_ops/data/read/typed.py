"""Tables whose values have types: data frames, Parquet, Feather and JSON.

Only the needed columns are converted, so that the others may hold anything.
"""

import contextlib
import datetime
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import pyarrow.json  # type: ignore[import-untyped]

from disen_ops.common.errors import DataError
from disen_ops.data.ids import as_texts
from disen_ops.data.read.columns import Columns, find_columns
from disen_ops.data.read.decisions import ReadOptions
from disen_ops.data.read.rows import HEAD, MEASURES, Rows, in_parallel
from disen_ops.data.read.values import seconds, widened

_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray
_CONTAINERS = list, tuple, set, np.ndarray


def read_frame(frame: Any, options: ReadOptions, where: str) -> Rows:
    """A pandas, polars or Arrow table."""
    if hasattr(frame, "iloc"):
        names, column = list(frame.columns), lambda place: frame.iloc[:, place]
        if levels := [name for name in frame.index.names if name and name not in names]:
            return read_frame(frame.reset_index(levels), options, where)
    elif hasattr(frame, "column_names"):
        names, column = frame.column_names, frame.column
    elif hasattr(frame, "to_series"):
        names, column = frame.columns, frame.to_series
    else:
        raise DataError(
            f"expected a path, a data frame or a scipy matrix, not a {type(frame).__name__}"
        )
    return _read_columns(names, column, options, where)


def read_parquet(file: IO[bytes], options: ReadOptions, where: str) -> Rows:
    import pyarrow.parquet  # type: ignore[import-untyped]  # slow to load

    # With a buffer, the first values of a column are read without the rest of it.
    parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    names = parquet.schema_arrow.names
    uuids = {column.path for column in parquet.schema if column.logical_type.type == "UUID"}

    def batches(places: Iterable[int], size: int) -> Any:
        return parquet.iter_batches(size, columns=[names[p] for p in places], use_threads=False)

    def head(place: int) -> Any:
        return next((batch[0] for batch in batches([place], HEAD)), [])

    def typed(batch: pa.RecordBatch, name: str) -> pa.Array:
        """Arrow 18 gives a UUID as its bytes."""
        is_raw = name in uuids and batch[name].type == pa.binary(16)
        return pa.ExtensionArray.from_storage(pa.uuid(), batch[name]) if is_raw else batch[name]

    rows, columns = _found(names, head, options, where)
    for batch in batches(set(columns.places.values()), 1 << 20):
        add_typed(rows, {role: typed(batch, name) for role, name in _keys(names, columns).items()})
    return rows


def read_json(blocks: Iterable[bytes], options: ReadOptions, where: str) -> Rows:
    """A record on each line, or one document."""
    blocks = iter(blocks)
    first = next(blocks)
    head = [line for line in first.split(b"\n", HEAD)[:HEAD] if line.strip()]
    if len(head) == 1 or not head[0].rstrip().endswith(b"}") or head[0].lstrip().startswith(b"["):
        first = b"".join([first, *blocks])
        if len(head) > 1 or first.count(b"\n") <= HEAD:
            return _read_document(_loaded(first, where), options, where)
    records = [_record(line, where) for line in head]
    names = list({name: None for record in records for name in record})
    rows, columns = _found(names, lambda p: [r.get(names[p]) for r in records], options, where)
    keys = _keys(names, columns)
    kinds = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    schema = {key: kinds.get(type(records[0].get(key)), pa.string()) for key in keys.values()}
    for role in set(MEASURES) & set(keys):
        schema[keys[role]] = (
            pa.float64() if schema[keys[role]] == pa.int64() else schema[keys[role]]
        )

    def parsed(block: bytes) -> dict[str, Any]:
        with contextlib.suppress(pa.ArrowInvalid):  # values of several types, or a broken line
            table = pyarrow.json.read_json(
                pa.BufferReader(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=pa.schema(schema), unexpected_field_behavior="ignore"
                ),
            )
            if len(table) == block.count(b"\n"):
                return {role: table[key] for role, key in keys.items()}
        found = [_record(line, where) if line.strip() else {} for line in block.splitlines()]
        return {role: [record.get(key) for record in found] for role, key in keys.items()}

    for values in in_parallel(parsed, itertools.chain([first], blocks)):
        add_typed(rows, values)
    return rows


def _loaded(text: bytes, where: str) -> Any:
    try:
        return json.loads(text.decode(), strict=False)
    except (ValueError, RecursionError) as error:
        place = max(getattr(error, "pos", 0) - 40, 0)
        near = text.decode()[place : place + 60]
        raise DataError(f"{where}: Malformed JSON near {near!r}") from None


def _record(line: bytes, where: str) -> dict[str, Any]:
    if not isinstance(record := _loaded(line.rstrip().removesuffix(b","), where), dict):
        raise DataError(f"{where}: the line {line.decode()[:60]!r} is not a JSON object")
    return record


def _read_document(content: Any, options: ReadOptions, where: str) -> Rows:
    """Records, or what pandas' `to_json` writes."""
    if not content:
        return Rows(where)
    names = None
    if isinstance(content, dict) and isinstance(content.get("data"), list):
        names, content = content.get("columns"), content["data"]
    if isinstance(content, dict):
        values = list(content.values())
        if values and all(isinstance(value, dict) for value in values):
            index = {key: None for value in values for key in value}
            is_numbered = all(map(str.isdecimal, content))
            if is_numbered and not all(map(str.isdecimal, index)):  # orient="index"
                return _read_document(values, options, where)
            if is_numbered and len(content) > len(index):
                raise DataError(
                    f"{where} is JSON whose rows and columns are both numbered, so either could be"
                    " the rows; name the columns, or write it as records"
                )
            return _read_columns(
                list(content), lambda p: list(map(values[p].get, index)), options, where
            )
        if values and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
            return _read_columns(list(content), values.__getitem__, options, where)
        content = [content]
    if all(isinstance(row, list) for row in content):
        content = [dict(zip(names or range(len(row)), row, strict=False)) for row in content]
    if not all(isinstance(row, dict) for row in content) or not any(content):
        raise DataError(f"{where} is JSON, but holds no records")
    keys = list({name: None for record in content[:HEAD] for name in record})
    return _read_columns(
        keys, lambda p: [record.get(keys[p]) for record in content], options, where
    )


def _keys(names: Sequence[str], columns: Columns) -> dict[str, str]:
    return {role: names[place] for role, place in columns.places.items()}


def _found(
    names: Sequence[Any], column: Callable[[int], Any], options: ReadOptions, where: str
) -> tuple[Rows, Columns]:
    def sample(place: int) -> list[str]:
        values = column(place)
        try:
            return as_texts(getattr(values, "iloc", values)[:HEAD])
        except (ValueError, OverflowError):  # values that Python cannot hold, as the year 30000
            return []

    columns = find_columns(list(map(str, names)), sample, options, where)
    return columns.no_rows(where, options.team), columns


def _read_columns(
    names: Sequence[Any], column: Callable[[int], Any], options: ReadOptions, where: str
) -> Rows:
    if not len(names):
        return Rows(where)
    rows, columns = _found(names, column, options, where)
    add_typed(rows, {role: column(place) for role, place in columns.places.items()})
    return rows


def add_typed(rows: Rows, columns: dict[str, Any]) -> None:
    """Adds columns of any type, by role. A list of items gives a row for each."""
    flat = {}
    for role, values in columns.items():
        try:
            flat[role] = _flat(values, role, rows.where)
        except (pa.ArrowNotImplementedError, UnicodeError) as error:
            raise DataError(f"{rows.where}: cannot read {rows.names[role]!r}: {error}") from None
    lengths = flat["item"][1]
    repeats = 1 if lengths is None else np.maximum(lengths, 1)
    table = {}
    for role, (values, own) in flat.items():
        if own is not None and (lengths is None or role == "user" or (own != lengths).any()):
            raise DataError(
                f"{rows.where}: {rows.names.get(role)!r} holds lists, which only the items may,"
                " and columns with as many values as they have"
            )
        if own is not None:  # an empty list stays, as a row with no item
            is_empty = np.repeat(own == 0, repeats)
            values = values.take(pa.array(np.cumsum(~is_empty) - 1, mask=is_empty))
        elif lengths is not None:
            values = values.take(np.repeat(np.arange(len(values)), repeats))
        table[role] = values
    rows.add(pa.table(table), len(columns["user"]) if lengths is None else int(np.sum(repeats)))


def _flat(values: Any, role: str, where: str) -> tuple[Any, Any]:
    """A column as text or floats; and, if it held lists, their lengths."""
    array = values
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        is_mixed = isinstance(values, list) or str(values.dtype).startswith(
            ("object", "Object", "Sparse", "period")
        )
        if is_mixed:
            return _flat_objects(values, role, where)
        array = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
    if isinstance(array, pa.ChunkedArray):
        # Chunk by chunk: joined, they may hold more text than their offsets can reach.
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.nulls(0)]
        flat, lengths = zip(*(_flat(chunk, role, where) for chunk in chunks), strict=True)
        kind = flat[0].type if len({chunk.type for chunk in flat}) == 1 else pa.large_string()
        joined = pa.chunked_array([chunk.cast(kind) for chunk in flat])
        return joined, None if lengths[0] is None else np.concatenate(lengths)
    if isinstance(array, _LISTS):
        inner, deeper = _flat(array.flatten(), role, where)
        if deeper is None:
            return inner, np.asarray(pc.list_value_length(array).fill_null(0))
    if pa.types.is_dictionary(array.type):
        inner = _flat(array.dictionary, role, where)[0]
        return inner.take(array.indices), None
    return _converted(array, role, where), None


def _flat_objects(values: Any, role: str, where: str) -> tuple[Any, Any]:
    """Python's objects. Arrow would take the type of the first for that of all."""
    is_null = values.isna().tolist() if hasattr(values, "isna") else itertools.repeat(False)
    cells = [None if null else value for value, null in zip(values, is_null, strict=False)]
    kinds = set(map(type, cells)) - {type(None)}
    if any(issubclass(kind, _CONTAINERS) for kind in kinds):
        lists = [v if isinstance(v, _CONTAINERS) else [v] * (v is not None) for v in cells]
        inner = _flat_objects(list(itertools.chain.from_iterable(lists)), role, where)
        if inner[1] is None:
            return inner[0], np.fromiter(map(len, lists), np.int64)
    if any(issubclass(kind, (dict, *_CONTAINERS)) for kind in kinds):
        raise DataError(f"{where}: the {role} column holds nested values; give one of plain values")
    if kinds in ({str}, {float}, {datetime.datetime}):
        return _converted(pa.array(cells), role, where), None
    floats = [value for value in cells if isinstance(value, float | np.floating)]
    _converted(pa.array(floats, pa.float64()), role, where)
    texts = zip(as_texts(cells), cells, strict=True)
    return pa.array([None if v is None or v != v else text for text, v in texts], pa.string()), None


def _converted(array: pa.Array, role: str, where: str) -> pa.Array:
    kind, types = array.type, pa.types
    if types.is_nested(kind):
        raise DataError(f"{where}: the {role} column holds nested values; give one of plain values")
    if role == "time" and (types.is_timestamp(kind) or types.is_date(kind)):
        return seconds(array)
    if role in MEASURES and types.is_primitive(kind) and not types.is_temporal(kind):
        return widened(array)
    if types.is_floating(kind):
        # A missing value turns a data frame's whole numbers into floats.
        floats = np.asarray(array)
        is_exact = (np.abs(floats) < 2.0 ** (np.finfo(floats.dtype).nmant + 1)) & (
            floats == floats.round()
        )
        if role in ("user", "item") and (bad := ~is_exact & ~np.isnan(floats)).any():
            raise DataError(
                f"{where}: {role} ids are floats, and {floats[bad.argmax()]} may have been rounded;"
                " load them as text"
            )
        array = pa.array(floats.astype(np.float64), from_pandas=True)
    elif types.is_integer(kind) or types.is_null(kind) or "string" in str(kind):
        return array.cast(pa.large_string())
    if isinstance(array, pa.ExtensionArray):
        return _flat_objects(array.to_pylist(), role, where)[0]
    coded = array.dictionary_encode()
    return pa.array(as_texts(coded.dictionary), pa.large_string()).take(coded.indices)
