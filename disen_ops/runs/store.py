"""A folder whose files change together, from one whole state to the next.

New files gather in a hidden folder. A manifest of checksums joins them last, and that commits them.
They then move into place, the manifest last again; until they have, readers look in both folders.

It asks little of the file system: only files are locked and renamed, never folders. Readers take no
lock and keep nothing open. One that a writer overtakes sees a wrong checksum, and starts again.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock

from disen_ops.common import files
from disen_ops.common.errors import RunError
from disen_ops.runs import migrations

MANIFEST = "checksums.json"
Manifest = dict[str, str | None]
"""Each file's SHA-256; None where an old format kept none."""

_INCOMING, _LOCK = ".committed-run", ".run-lock"
_PATIENCE_SECONDS = 120 if sys.platform == "win32" else 0
_T = TypeVar("_T")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Errors in reading a file name it."""
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is missing or damaged: {error}") from None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One state of a store, and where each of its files was found."""

    path: Path
    manifest: Manifest
    places: dict[str, Path]

    def has(self, name: str) -> bool:
        return name in self.places

    @contextlib.contextmanager
    def checked(self, name: str) -> Iterator[Path]:
        """A path to read a file by. Its checksum comes after the reading, so as to vouch for it."""
        with reading(self.path / name):
            if not self.has(name):
                raise FileNotFoundError("it is not there")
            try:
                yield self.places[name]
            finally:
                if self.manifest[name] not in (None, files.checksum(self.places[name])):
                    raise ValueError("it has changed since the run wrote it")


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._incoming = self.path / _INCOMING
        self.staged: Manifest = {}

    def manifest(self) -> Manifest:
        """The files of the present state."""
        return _listed(self._incoming) or _settled(self.path)

    def snapshot(self) -> Snapshot:
        """The present state. It lasts only under the lock; without that, use `read`."""
        while True:
            committed = _listed(self._incoming)
            manifest = committed or _settled(self.path)
            folders = [self._incoming, self.path] if committed else [self.path]
            places: dict[str, Path] = {}
            for folder in folders:  # in the order that files move, so that none is missed
                for name in manifest.keys() - places.keys():
                    if (folder / name).exists():
                        places[name] = folder / name
            if self.manifest() == manifest:
                return Snapshot(self.path, manifest, places)

    def read(self, reader: Callable[[Snapshot], _T]) -> _T:
        """What `reader` makes of one whole state, even while another process writes."""
        while True:
            snapshot = self.snapshot()
            try:
                found = _patiently(reader, snapshot)
            except (RunError, OSError):
                if self.snapshot() == snapshot:
                    raise
            else:
                if all(snapshot.manifest.values()) or self.snapshot() == snapshot:
                    return found

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, keeps other writers out, and ends what a stopped one left half done."""
        self.require_ours(migrations.FILES)  # so that a refused folder gets no lock file
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock)
                # A forked child does not hold the lock, and must leave its parent's files alone.
                stack.callback(lambda: self._end_writing() if lock.is_locked else None)
                self._begin_writing()
            except filelock.Timeout:
                raise RunError(f"another process is writing to {self.path}") from None
            except OSError as error:
                needs = "a run needs to lock, write and rename files"
                raise OSError(f"{needs}, and cannot in {self.path}: {error}") from error
            yield

    def _begin_writing(self) -> None:
        self.settle()
        self.stage("trial", files.text(""))  # what would fail after an epoch fails now
        self.staged = {}

    def _end_writing(self) -> None:
        if not (self._incoming / MANIFEST).exists():
            shutil.rmtree(self._incoming, ignore_errors=True)

    def require_ours(self, names: Iterable[str]) -> None:
        """Refuses if writing these would replace a file that no run wrote."""
        if _listed(self._incoming):  # checked before that commit, and in motion since
            return
        manifest = self.manifest()
        for name in names:
            if os.path.lexists(path := self.path / name) and not _is_ours(path, manifest):
                raise RunError(
                    f"{path} is not as a run wrote it, so it is never replaced; move it away, or"
                    " choose another folder"
                )

    def stage(self, name: str, write: files.Writer) -> None:
        """Adds a file to the next state, and to those after it while the lock is held."""
        self._incoming.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._incoming / name) as temporary:
            write(temporary)
            self.staged[name] = files.checksum(temporary)

    def marked(self, name: str) -> Path:
        """An empty file among the staged ones, which goes at the next commit."""
        self._incoming.mkdir(parents=True, exist_ok=True)
        (mark := self._incoming / name).touch()
        return mark

    def carry(self, name: str) -> None:
        """The same, for a file of the present state."""
        self.staged[name] = self.manifest()[name] or files.checksum(self.path / name)

    def stage_copy(self, other: Snapshot) -> None:
        """The same, for all the files of another store."""
        for name, place in other.places.items():
            try:
                self._incoming.mkdir(parents=True, exist_ok=True)
                (self._incoming / name).hardlink_to(place)  # no file is ever changed in place
                self.staged[name] = other.manifest[name]
            except OSError:  # many mounts have no links
                self.stage(name, functools.partial(shutil.copyfile, place))

    def commit(self) -> None:
        """Makes what has been staged the present state."""
        self.require_ours(self.staged.keys() - self.manifest().keys())
        files.sync_folder(self._incoming)
        listed = json.dumps({"sha256_of_run_files": self.staged}, indent=2, sort_keys=True)
        with files.replacing(self._incoming / MANIFEST) as temporary:
            files.text(listed)(temporary)
        files.sync_folder(self._incoming)
        self.settle()

    def settle(self) -> None:
        """Moves committed files into place, and drops any that were only staged."""
        if coming := _listed(self._incoming):
            for name in _settled(self.path).keys() - coming.keys():
                _patiently(functools.partial(Path.unlink, missing_ok=True), self.path / name)
            for name in (*coming, MANIFEST):
                if (file := self._incoming / name).exists():
                    _patiently(file.replace, self.path / name)
            files.sync_folder(self.path)
        if self._incoming.exists():
            _patiently(shutil.rmtree, self._incoming)


def _patiently(step: Callable[..., _T], argument: object) -> _T:
    """Windows refuses to move a file while it is read, and to read one while it moves."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return step(argument)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)


def _listed(folder: Path) -> Manifest:
    """What a folder's manifest lists; nothing if it has none."""
    try:
        content = _patiently(Path.read_bytes, folder / MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with reading(folder / MANIFEST):
        listed = dict(json.loads(content)["sha256_of_run_files"])
    known = *migrations.FILES, *filter(migrations.SHARD.fullmatch, listed)
    return {name: listed[name] for name in known if name in listed}


def _settled(folder: Path) -> Manifest:
    """The last state whose files had all moved into place."""
    return _listed(folder) or migrations.implied_manifest(folder)


def _is_ours(path: Path, manifest: Manifest) -> bool:
    """A damaged run can be replaced, but a changed data.json or log may be someone's own."""
    if path.name not in manifest:  # perhaps left by an older run, which this one was copied over
        return bool(manifest) and _has_our_header(path.with_suffix(".safetensors"))
    is_surely = path.suffix == ".safetensors" or path.name == "run.json"
    return is_surely or manifest[path.name] in (None, files.checksum(path))


def _has_our_header(tensors: Path) -> bool:
    if not tensors.is_file():
        return False
    with tensors.open("rb") as file:
        return b'{"__metadata__":{"history":' in file.read(64)
