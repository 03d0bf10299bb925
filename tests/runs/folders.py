"""Quick runs, and what their folders hold."""

import disen_ops
from tests.samples import FILMS

NEWS = FILMS.head(3).assign(user="newcomer")


def fit(*data, **settings):
    return disen_ops.fit(*data or [FILMS], **{"dim": 8, "epochs": 2, "compare": False} | settings)


def files(folder):
    """Each file's content by its name. The lock holds nothing, and cannot always be read."""
    found = [path for path in folder.rglob("*") if path.is_file() and path.name != ".run-lock"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def interrupt(record):
    raise KeyboardInterrupt
