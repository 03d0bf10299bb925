"""The back ends that a thread has asked for."""

import contextlib
import threading
from collections.abc import Iterator, Mapping


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forced: dict[str, str] = {}


thread = _Thread()


@contextlib.contextmanager
def forcing(chosen: Mapping[str, str]) -> Iterator[None]:
    """`backends.using` without its checks."""
    before = thread.forced
    thread.forced = {**before, **chosen}
    try:
        yield
    finally:
        thread.forced = before
