"""Messages name options as the command line spells them. Python callers get keywords instead."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from disen_ops.data.options import DataOptions

_SWITCHES = "resume", "overwrite"
_NAMES = (
    *_SWITCHES,
    "out",
    "epochs",
    "model",
    "domain",
    *(f.name for f in dataclasses.fields(DataOptions)),
)
_CHOICES = "latest|random|leave-one-out|time|table|lists|drop|keep|yes|no|text|numbers"
_FLAG = re.compile(rf"(?<!\S)--({'|'.join(_NAMES).replace('_', '-')})(?![\w-])(?: ({_CHOICES})\b)?")


def _keyword(flag: re.Match[str]) -> str:
    value = "True" if flag[1] in _SWITCHES else f'"{flag[2]}"' if flag[2] else ""
    return f"{flag[1].replace('-', '_')}={value}"


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    """Rewords an error that passes, and keeps the original as its `with_flags`."""
    try:
        yield
    except (ValueError, ConnectionError) as error:
        if len(error.args) == 1 and _FLAG.search(message := str(error)):
            vars(error)["original"], error.args = message, (_FLAG.sub(_keyword, message),)
        raise
