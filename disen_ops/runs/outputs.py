"""Reports and exports. Those inside a run's folder are listed there, so that they can be renewed
without asking and go when the model does; no other file is replaced unasked."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from disen_ops.common import files
from disen_ops.common.errors import RunError
from disen_ops.runs import migrations
from disen_ops.runs.store import Store

_LEDGER = ".run-outputs.json"
Ledger = dict[str, dict[str, str | None]]
"""For each path within the folder: its contents' checksums, each with that of its model."""


def _model(run: Path) -> str | None:
    return Store(run).manifest().get("model.safetensors")


def _ledger(run: Path) -> Ledger:
    ledger: Ledger = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        ledger = {
            name: dict(sums) for name, sums in json.loads((run / _LEDGER).read_bytes()).items()
        }
    for path in migrations.implied_outputs(run):
        ledger.setdefault(str(path.relative_to(run)), {files.checksum(path): None})
    return {n: s for n, s in ledger.items() if (run / n).resolve().is_relative_to(run.resolve())}


def _record(run: Path, ledger: Ledger) -> None:
    if not ledger:
        return (run / _LEDGER).unlink(missing_ok=True)
    with files.replacing(run / _LEDGER) as temporary:
        temporary.write_text(json.dumps(ledger))


def write(outputs: Mapping[Path, files.Writer], run: Path | None, *, overwrite: bool) -> None:
    """Writes all the files in full before any takes its place."""
    ledger, home = ({}, None) if run is None else (_ledger(run), run.resolve())
    names = {
        path: str(path.resolve().relative_to(home))
        for path in outputs
        if home and path.resolve().is_relative_to(home)
    }
    for path in filter(Path.exists, outputs):
        if path.name in (*migrations.FILES, "checksums.json") and Store(path.parent).manifest():
            raise RunError(f"{path} is part of a run; choose another name")
        if not overwrite and files.checksum(path) not in ledger.get(names.get(path, ""), ()):
            raise RunError(f"{path} exists; replace it with --overwrite, or choose another place")
    with contextlib.ExitStack() as stack:
        for path, writer in outputs.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            writer(temporary := stack.enter_context(files.replacing(path)))
            if run and path in names:
                ledger.setdefault(names[path], {})[files.checksum(temporary)] = _model(run)
        if run and names:
            _record(run, ledger)


def remember(run: Path) -> None:
    """Call it before a run's files change: an old format's outputs are known by them."""
    if migrations.implied_outputs(run):
        _record(run, _ledger(run))


def remove_stale(run: Path) -> None:
    """Removes what was made from another model, unless it has been edited since."""
    ledger, model, kept = _ledger(run), _model(run), {}
    for name, sums in ledger.items():
        if (path := run / name).is_file() and (found := files.checksum(path)) in sums:
            if sums[found] == model:
                kept[name] = {found: model}
                continue
            path.unlink()
        if path.parent != run and path.parent.is_dir() and not any(path.parent.iterdir()):
            path.parent.rmdir()
    if kept != ledger:
        _record(run, kept)
