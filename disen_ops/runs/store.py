"""A folder whose files change together, from one whole state to the next.

New files gather in a hidden folder, with a manifest of checksums. One rename of that folder commits
them. They then move into place, the manifest last; until they have, readers look in both.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from disen_ops.common import files
from disen_ops.common.errors import RunError
from disen_ops.runs import migrations

MANIFEST, _STAGED, _COMMITTED = "checksums.json", ".staged-run", ".committed-run"
Manifest = dict[str, str | None]
"""Each file's SHA-256; None where an old format kept none."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is missing or damaged: {error}") from None


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._next: Manifest = {}

    def _open(self, name: str) -> int:
        try:
            return os.open(self.path / _COMMITTED / name, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return os.open(self.path / name, os.O_RDONLY)

    def manifest(self) -> Manifest:
        """The files of the present state."""
        try:
            handle = self._open(MANIFEST)
        except (FileNotFoundError, NotADirectoryError):
            return migrations.implied_manifest(self.path)
        with os.fdopen(handle, "rb") as file, reading(self.path / MANIFEST):
            listed = dict(json.load(file)["sha256_of_run_files"])
            return {name: listed[name] for name in migrations.FILES if name in listed}

    @contextlib.contextmanager
    def opened(self) -> Iterator["Snapshot"]:
        """One state, which lasts even if a writer moves on."""
        while True:
            with contextlib.ExitStack() as stack:
                snapshot = Snapshot(self.path, self.manifest())
                for name in snapshot.manifest:
                    with contextlib.suppress(FileNotFoundError):  # an error only if it is read
                        snapshot.handles[name] = self._open(name)
                        stack.callback(os.close, snapshot.handles[name])
                if self.manifest() == snapshot.manifest:
                    yield snapshot
                    return

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, keeps other writers out, and ends what a stopped one left half done."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, handle := os.open(self.path, os.O_RDONLY))
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"another process is writing to {self.path}") from None
            stack.callback(shutil.rmtree, self.path / _STAGED, ignore_errors=True)
            shutil.rmtree(self.path / _STAGED, ignore_errors=True)
            self._settle()
            self._next = {}
            yield

    def require_ours(self, names: Iterable[str]) -> None:
        """Refuses if writing these would replace a file that no run wrote."""
        manifest = self.manifest()
        is_settled = not (self.path / _COMMITTED).exists()  # else `locked` settles it first
        for name in names if is_settled else ():
            if os.path.lexists(path := self.path / name) and not _is_ours(path, manifest):
                raise RunError(
                    f"{path} is not as a run wrote it, so it is never replaced; move it away, or"
                    " choose another folder"
                )

    def stage(self, name: str, write: files.Writer) -> None:
        """Adds a file to the next state, and to those after it while the lock is held."""
        if not (path := self.path / _STAGED / name).parent.exists():
            path.parent.mkdir()
        write(path)
        files.sync(path)
        self._next[name] = files.checksum(path)

    def carry(self, name: str) -> None:
        """The same, for a file of the present state."""
        self._next[name] = self.manifest()[name] or files.checksum(self.path / name)

    def commit(self) -> None:
        listed = json.dumps({"sha256_of_run_files": self._next}, indent=2, sort_keys=True)
        self.stage(MANIFEST, files.text(listed))
        del self._next[MANIFEST]
        self.adopt(self.path / _STAGED)

    def adopt(self, folder: Path) -> None:
        """Makes a subfolder's files, and its manifest, the next state."""
        present, coming = self.manifest(), Store(folder).manifest()
        self.require_ours(name for name in coming if name not in present)
        files.sync(folder)
        folder.replace(self.path / _COMMITTED)
        files.sync(self.path)
        self._settle()

    def _settle(self) -> None:
        if not (committed := self.path / _COMMITTED).exists():
            return
        if (committed / MANIFEST).exists():
            coming = self.manifest()
            for name in set(migrations.FILES) & set(_leaving(self.path)) - set(coming):
                (self.path / name).unlink(missing_ok=True)
            for name in (*coming, MANIFEST):
                if (committed / name).exists():
                    (committed / name).replace(self.path / name)
            files.sync(self.path)
        shutil.rmtree(committed)


def _leaving(folder: Path) -> Iterable[str]:
    """The files of the state before a commit that has not settled."""
    if (folder / MANIFEST).exists():
        return list(json.loads((folder / MANIFEST).read_bytes())["sha256_of_run_files"])
    return migrations.implied_manifest(folder)


def _is_ours(path: Path, manifest: Manifest) -> bool:
    """A damaged run can be replaced, but a changed data.json or log may be someone's own."""
    if path.name not in manifest:
        return False
    is_surely = path.suffix == ".safetensors" or path.name == "run.json"
    return is_surely or manifest[path.name] in (None, files.checksum(path))


class Snapshot:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.handles: dict[str, int] = {}

    def has(self, name: str) -> bool:
        return name in self.handles

    @contextlib.contextmanager
    def checked(self, name: str) -> Iterator[Path]:
        """A path to read a file by. Errors in reading it name the file."""
        with reading(self.path / name):
            if not self.has(name):
                raise FileNotFoundError("it is not there")
            path = Path(f"/dev/fd/{self.handles[name]}")
            if self.manifest[name] and self.manifest[name] != files.checksum(path):
                raise ValueError("it has changed since the run wrote it")
            yield path
