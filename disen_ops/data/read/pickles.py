"""Pickled scipy matrices and numpy arrays, read without running anything that the file names.

The allow-list maps each name to an inert stand-in, so that not even scipy or numpy sees the file.
"""

import pickle
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from disen_ops.common.errors import DataError

Ids = NDArray[np.integer[Any]]
Entries = tuple[Ids, Ids, NDArray[Any] | None, tuple[int, int]]


class _Recorded:
    """Keeps the arguments and the state that the file gives an object."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Recorded):
    def read(self, raw: Any) -> NDArray[Any]:
        code, byte_order = self.arguments[0], self.state[1]
        if not re.fullmatch(r"[biuf][1248]", code):
            raise DataError(f"it holds an array of type {code!r}, not of numbers")
        return np.frombuffer(
            raw.encode("latin1") if isinstance(raw, str) else raw, byte_order + code
        )


class _Array(_Recorded):
    def read(self) -> NDArray[Any]:
        if self.state is None:  # protocol 5
            raw, dtype, shape, order = self.arguments[:4]
        else:
            _, shape, dtype, fortran, raw = self.state
            order = "F" if fortran else "C"
        return _Dtype.read(dtype, raw).reshape(shape, order=order)


class _Scalar(_Recorded):
    def __int__(self) -> int:
        return int(_Dtype.read(*self.arguments)[0])


class _Coo(_Recorded):
    def ends(self) -> list[Ids]:
        parts = self.state.get("coords") or (self.state["row"], self.state["col"])
        return [_Array.read(part) for part in parts]


class _Csr(_Coo):
    def ends(self) -> list[Ids]:
        offsets, cols = (_Array.read(self.state[name]) for name in ("indptr", "indices"))
        if offsets[0] != 0 or offsets[-1] > len(cols) or (offsets[1:] < offsets[:-1]).any():
            raise DataError("its matrix has broken offsets")
        return [np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)), cols[: offsets[-1]]]


class _Csc(_Csr):
    def ends(self) -> list[Ids]:
        return super().ends()[::-1]


_ALLOWED: dict[str, Any] = {
    r"scipy\.sparse(\._?coo)?\.coo_(matrix|array)": _Coo,
    r"scipy\.sparse(\._?csr)?\.csr_(matrix|array)": _Csr,
    r"scipy\.sparse(\._?csc)?\.csc_(matrix|array)": _Csc,
    r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)|numpy\.ndarray": _Array,
    r"numpy\._?core\.multiarray\.scalar": _Scalar,
    r"numpy\.dtype": _Dtype,
    # The older protocols' ways to make bytes and objects.
    r"_codecs\.encode": lambda text, encoding: text,
    r"(builtins|__builtin__)\.bytes": lambda: b"",
    r"(builtins|__builtin__)\.object": _Recorded,
    r"copy_?reg\._reconstructor": lambda kind, base, state: kind(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for pattern, stand_in in _ALLOWED.items():
            if re.fullmatch(pattern, f"{module}.{name}"):
                # A subclass for each file, which could otherwise set attributes on ours.
                return type(name, (stand_in,), {}) if isinstance(stand_in, type) else stand_in
        raise DataError(
            f"it names {module}.{name}, which was not run; only scipy COO, CSR and CSC matrices"
            " and numpy arrays are read"
        )


def read_pickle(file: IO[bytes], where: str) -> Entries:
    """The users, items, values and shape of a matrix; or of a (2, n) array, None and (0, 0)."""
    try:
        return _entries(_Unpickler(file, encoding="latin1").load())
    except DataError as error:
        raise DataError(f"cannot read {where}: {error}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"cannot read {where}: it is damaged or not a pickle ({error!r})") from None


def _entries(content: Any) -> Entries:
    if isinstance(content, _Coo):
        height, width = map(int, content.state.get("_shape") or content.state["shape"])
        users, items = content.ends()
        values = _Array.read(content.state["data"])[: len(users)]
        if not users.shape == items.shape == values.shape == (len(users),):
            raise DataError("its matrix has parts of different lengths")
        if len(users) and (users.max() >= height or items.max() >= width):
            raise DataError(f"its matrix has entries outside its shape, {height} x {width}")
    elif isinstance(content, _Array) and content.read().ndim == 2 and len(content.read()) == 2:
        (users, items), values, height, width = content.read(), None, 0, 0
    else:
        raise DataError("it holds neither a sparse matrix nor a (2, n) array of ids")
    if users.dtype.kind not in "iu" or items.dtype.kind not in "iu":
        raise DataError(f"its ids are {users.dtype}, not integers")
    users, items = users.astype(np.int64), items.astype(np.int64)
    if (lowest := min(users.min(initial=0), items.min(initial=0))) < 0:
        raise DataError(f"its ids must be 0 or more, but reach {lowest}")
    return users, items, values, (height, width)
