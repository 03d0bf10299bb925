"""Run as a program: stops each command that writes at each of its file operations in turn.

It forks for every stop, which is safe only in a process that has started no threads.
"""

import errno
import functools
import itertools
import os
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import disen_ops
from disen_ops.cli import runs
from disen_ops.data.synthetic import planted_split, tastes
from disen_ops.report import page
from disen_ops.runs import tensor_files

DATA = planted_split("film", tastes(30, 3, 0), 30, 200, 3)
NEW = planted_split("film", tastes(35, 3, 1), 36, 40, 3)
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link"}
V1 = Path(__file__).with_name("stored_runs") / "v1_dccf"


def fit(out, **changes):
    settings = {"model": "lightgcn", "preset": "bpr", "dim": 4, "epochs": 2, "compare": False}
    return disen_ops.fit(DATA, out=out, **settings | changes)


def finished(run):
    fit(run)
    runs.export(run), runs.report(run)


def unfinished(run):
    try:
        fit(run, callback=lambda record: 1 / 0)
    except ZeroDivisionError:
        return


@functools.cache
def other():
    return fit(None, seed=1)


def replace(run, **more):
    fit(run, seed=1, epochs=1, overwrite=True, **more)


def update(run):
    disen_ops.load(run).update(NEW, run, overwrite=True)


def updated(run):
    finished(run), update(run)


# For each: what makes the folder, the command, and the command that continues it.
COMMANDS = {
    "train": (Path.mkdir, fit, lambda run: fit(run, resume=True)),
    "resume": (unfinished, lambda run: fit(run, resume=True), None),
    "extend": (finished, lambda run: fit(run, resume=True, epochs=3), None),
    "overwrite": (finished, replace, lambda run: replace(run, resume=True)),
    "overwrite_version_1": (functools.partial(shutil.copytree, V1), replace, None),
    "save": (finished, lambda run: other().save(run, overwrite=True), None),
    "save_in_place": (finished, lambda r: disen_ops.load(r).save(r, overwrite=True), None),
    "update": (finished, update, None),
    "update_elsewhere": (Path.mkdir, lambda run: other().update(NEW, run, overwrite=True), None),
    "export": (finished, lambda run: runs.export(run, file_format="npz"), None),
    "export_again": (updated, runs.export, None),
    "report": (finished, runs.report, None),
}


def state(run):
    try:
        loaded = disen_ops.load(run)
    except ValueError as error:
        return "no run" if "is not a run" in str(error) else error
    losses = [record["loss"] for record in loaded.history]
    return losses, loaded.metrics, [table.tolist() for table in loaded.tables[0]]


def listing(run):
    """Without what a kill leaves of an export or a report: a hidden, partial file."""
    return sorted(str(p.relative_to(run)) for p in run.rglob("*") if p.suffix != ".partial")


def changes_a_file(event, arguments):
    if event == "open":
        return arguments[2] & os.O_CREAT
    if event == "os.mkdir":
        return not os.path.lexists(arguments[0])
    if event == "os.remove" and arguments[1] == -1:  # else its name is relative to some folder
        return os.path.lexists(arguments[0])
    return event in CHANGES


def stopped(command, run, at, how):
    """Whether the command reached its operation number `at`. A full disk stays full."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 1, -signal.SIGKILL), (at, how, status)
        return status != 0
    count, has_failed = itertools.count(), []

    def operation(needs_space=True):
        if (number := next(count)) == at or (number > at and needs_space):
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            has_failed.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")

    def audit(event, arguments):
        if changes_a_file(event, arguments):
            operation(needs_space=event not in ("os.remove", "os.rmdir"))

    def half_saved(path, tensors, metadata, save=tensor_files.write):
        save(path, tensors, metadata)
        content = path.read_bytes()
        os.truncate(path, 9)
        operation()
        with path.open("r+b") as file:
            file.write(content)

    sync, tensor_files.write = os.fsync, half_saved
    os.fsync = lambda handle: operation() or sync(handle)
    sys.addaudithook(audit)
    try:
        command(run)
        os._exit(len(has_failed[:1]))
    except OSError:
        os._exit(1)
    finally:
        os._exit(2)


def check(name, root):
    prepare, command, again = COMMANDS[name]
    prepare(start := root / "start")
    (start / "notes.txt").write_text("mine")
    command(whole := shutil.copytree(start, root / "whole"))
    allowed = [state(start), state(whole)]
    if name in ("train", "resume"):  # the new run, before it has finished
        allowed += [(allowed[1][0][:epochs], {}) for epochs in (1, 2)]
    for how in ("kill", "full disk"):
        for at in itertools.count():
            shutil.rmtree(run := root / "run", ignore_errors=True)
            if not stopped(command, shutil.copytree(start, run), at, how):
                break
            found = state(run)
            assert found in allowed or found[:2] in allowed, (name, how, at, found)
            (again or command)(run)
            assert (state(run), listing(run)) == (allowed[1], listing(whole)), (name, how, at)
        assert at == 3 if name == "report" else at > 3  # one file: created, synced and renamed
        print(f"{name}: {at} stops by {how}", file=sys.stderr)


if __name__ == "__main__":
    torch.set_num_threads(1)
    page.render = lambda run, _: f"<p>{run.metrics}"  # the charts take seconds, and write nothing
    warnings.filterwarnings("ignore", "these (events are the last|are kept)")
    other()
    for name in sys.argv[1:] or COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            check(name, Path(folder))
