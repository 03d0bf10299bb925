"""Reports and exports. Each records which model it is of, and its own checksum.

So one inside a run's folder can be renewed without asking, unless someone has edited it. No other
file is replaced unasked, and none is ever deleted.
"""

import contextlib
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from disen_ops.common import files
from disen_ops.common.errors import Notice, Option, RunError
from disen_ops.runs import migrations
from disen_ops.runs.run_folder import RunFolder
from disen_ops.runs.store import MANIFEST
from disen_ops.training.run import Run

ABOUT = "about.json"
_SEAL = re.compile(rb"<!-- disen_ops model (?P<model>\w+) checksum (?P<checksum>\w+) -->\n")


def write_report(run: Run, path: Path, page: str, *, overwrite: bool) -> None:
    """Writes an HTML page, with a last line that seals it."""
    _require_replaceable(run, path, is_intact=_is_intact_report(path), overwrite=overwrite)
    seal = f"<!-- disen_ops model {_model(run)} checksum {_digest([path.name, page])} -->\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as temporary:
        files.text(page + seal)(temporary)


def write_export(
    run: Run,
    folder: Path,
    writers: Mapping[str, files.Writer],
    facts: Mapping[str, Any],
    *,
    overwrite: bool,
) -> list[Path]:
    """Writes files by name, all in full before any takes its place, and then gives their paths.

    `about.json` gets the `facts`, the model, and the checksums: of this model's files under
    `files`, and under `earlier_files` of those that an earlier model left in the folder.
    """
    before = _about_to_renew(folder, overwrite=overwrite)
    current: dict[str, str] = {}
    earlier: dict[str, str] = {}
    for name, checksum in _intact_files(folder, before).items():
        is_current = before["model"] == _model(run) and before["files"].get(name) == checksum
        (current if is_current else earlier)[name] = checksum
    for name in writers:
        is_intact = name in current or name in earlier
        _require_replaceable(run, folder / name, is_intact=is_intact, overwrite=overwrite)

    about = {**facts, "model": _model(run), "files": current}
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, write in writers.items():
            write(temporary := stack.enter_context(files.replacing(folder / name)))
            if name in current:
                earlier[name] = current[name]
            current[name] = files.checksum(temporary)
        # A stop from here on leaves old files beside new ones, so for a moment both are listed.
        _write_about(folder, about | {"earlier_files": earlier})
    remaining = {name: checksum for name, checksum in earlier.items() if name not in writers}
    _write_about(folder, about | {"earlier_files": remaining})
    return [folder / name for name in writers]


def out_of_date(run: Run, home: Path) -> list[Path]:
    """What is of an earlier model, in a folder that holds the run and one level down."""
    folder, model = RunFolder(home), _model(run)
    found = {folder.successor.path} if folder.successor.manifest() else set()
    for report in _near(home, "*.html"):
        if (seal := _SEAL.search(report.read_bytes())) and seal["model"].decode() != model:
            found.add(report)
    for path in _near(home, ABOUT):
        if about := _read_about(path):
            names = [*about["earlier_files"], *(about["files"] if about["model"] != model else ())]
            found.update(filter(Path.exists, map(path.with_name, names)))
    for path, made_from in _unsealed(home).items():
        if made_from != folder.manifest().get("model.safetensors"):
            found.add(path)
    return sorted(found)


def warn_of_out_of_date(run: Run, home: Path | None) -> None:
    """For the end of a call that has written a new model into a folder, if it was given one."""
    if home and (paths := out_of_date(run, home)):
        names = ", ".join(map(str, paths))
        warnings.warn(Notice(f"these are kept, but are now out of date: {names}"), stacklevel=3)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _model(run: Run) -> str:
    """A name for the model, which changes with each epoch and each update."""
    return _digest([run.history, run.metrics])


def _near(folder: Path, pattern: str) -> Iterable[Path]:
    return filter(Path.is_file, [*folder.glob(pattern), *folder.glob(f"*/{pattern}")])


def _require_replaceable(run: Run, path: Path, *, is_intact: bool, overwrite: bool) -> None:
    if not path.exists():
        return
    if path.name in (*migrations.FILES, MANIFEST) and RunFolder(path.parent).manifest():
        raise RunError(f"{path} is part of a run; choose another name")
    if overwrite:
        return
    home = run.path and run.path.resolve()
    is_inside = home and path.resolve().is_relative_to(home)
    if not (home and is_inside and (is_intact or path.resolve() in _unsealed(home))):
        raise _exists(path)


def _exists(path: Path) -> RunError:
    overwrite = Option("overwrite", True)
    return RunError(f"{path} exists; replace it with ", overwrite, ", or choose another place")


def _is_intact_report(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    if not (seal := _SEAL.search(content)) or seal.end() != len(content):
        return False
    page = content[: seal.start()].decode(errors="replace")
    return seal["checksum"].decode() == _digest([path.name, page])


def _read_about(path: Path) -> dict[str, Any]:
    """Empty, unless an export wrote the file."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        about = dict(json.loads(path.read_bytes()))
        if about.keys() >= {"model", "files", "earlier_files", "checksum"}:
            return about
    return {}


def _write_about(folder: Path, about: dict[str, Any]) -> None:
    with files.replacing(folder / ABOUT) as temporary:
        files.text(json.dumps(about | {"checksum": _digest(about)}, indent=2) + "\n")(temporary)


def _about_to_renew(folder: Path, *, overwrite: bool) -> dict[str, Any]:
    """A folder's present `about.json`, if that may be replaced."""
    if not (path := folder / ABOUT).exists():
        return {}
    if not (about := _read_about(path)):
        raise RunError(f"{path} is no export's, so it is never replaced; choose another folder")
    if about.pop("checksum") == _digest(about):
        return about
    if not overwrite:
        raise _exists(path)
    return {}


def _intact_files(folder: Path, about: dict[str, Any]) -> dict[str, str]:
    """The checksums of the listed files that are still as an export wrote them."""
    listed = [*about.get("files", {}).items(), *about.get("earlier_files", {}).items()]
    present = {
        name: files.checksum(folder / name) for name, _ in listed if (folder / name).exists()
    }
    return {name: checksum for name, checksum in listed if present.get(name) == checksum}


def _unsealed(folder: Path) -> dict[Path, str | None]:
    """Version 0.1 listed its outputs in the run's folder: the intact ones, each with its model."""
    found = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        for name, models in json.loads((folder / ".run-outputs.json").read_bytes()).items():
            if (path := folder / name).is_file() and (checksum := files.checksum(path)) in models:
                found[path] = models[checksum]
    return found
