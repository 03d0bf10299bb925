"""Small tables, ways to save them, and ways to look at what was read."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from disen_ops.common.errors import DataError
from disen_ops.data.loading import load_split
from disen_ops.data.options import DataOptions
from disen_ops.data.summary import describe

PAIRS = [(str(user), str(100 + (7 * user + n) % 40)) for user in range(1, 13) for n in range(5)]
FRAME = pd.DataFrame(PAIRS, columns=["user", "item"])


def lines(form, header=""):
    """`form` is given the user, the item, a rating and a time that rises."""
    rows = (form.format(u=u, i=i, r=1 + n % 5, t=1600000000 + n) for n, (u, i) in enumerate(PAIRS))
    return header + "".join(row + "\n" for row in rows)


def load(source, **options):
    return load_split(source, DataOptions(**options))


def told(split):
    return "\n".join(describe(split.summary()))


def named(split, graph=None):
    rows, cols = (graph or split.seen()).edges()
    return {(split.user_ids[u], split.item_ids[i]) for u, i in zip(rows, cols, strict=True)}


@contextlib.contextmanager
def asks(pattern):
    """Expects an error whose line, as the command prints it, matches."""
    with pytest.raises(DataError) as caught:
        yield
    assert re.search(pattern, caught.value.with_flags), caught.value.with_flags


def zipped(*contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return file.getvalue()


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO()) as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False)
    return file.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


def folder_of(path, **files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        content = content if isinstance(content, bytes) else content.encode()
        (path / name.replace("__", ".")).write_bytes(content)
    return path


def rejected(split):
    pairs = split.rejected
    places = zip(pairs.users.tolist(), pairs.items.tolist(), strict=True)
    return {(pairs.user_ids[user], pairs.item_ids[item]) for user, item in places}


def formatted(time, form):
    """As `strftime`, with %s for the seconds since 1970, which Windows lacks."""
    return time.strftime(form.replace("%s", str(int(time.timestamp()))))
