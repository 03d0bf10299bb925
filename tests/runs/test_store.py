"""A run's folder keeps its guarantees when it is copied, shared, mounted or forked with."""

import errno
import os
import shutil
import stat
import sys
from pathlib import Path

import filelock
import pytest

import disen_ops
from disen_ops.common.errors import RunError
from disen_ops.runs import store
from disen_ops.runs.run_folder import RunFolder, read_json
from tests.processes import ROOT, needs_fork, python
from tests.runs.folders import NEWS, files, fit, interrupt
from tests.samples import assert_same_bits


@pytest.mark.filterwarnings("ignore:these are kept")
@pytest.mark.parametrize("how", [{"overwrite": True, "seed": 1}, {"resume": True}], ids=str)
def test_an_update_keeps_an_interrupted_successor(run, how):
    with pytest.raises(KeyboardInterrupt):
        fit(out=run, epochs=4, callback=interrupt, **how)
    before = files(run / ".next-run")
    disen_ops.load(run).update(NEWS, run, overwrite=True)
    assert files(run / ".next-run") == before != {}
    with pytest.raises(RunError, match="both overwrite=True and resume=True"):  # it lacks NEWS
        fit(out=run, resume=True, epochs=4)
    epochs = []
    fit(out=run, epochs=4, callback=epochs.append, **how | {"resume": True, "overwrite": True})
    assert epochs[0]["epoch"] == (4 if "resume" in how else 2)


def test_an_updated_run_can_be_copied_over_an_older_copy(run, tmp_path):
    disen_ops.load(run).update(NEWS, tmp_path / "newer")
    shutil.copytree(tmp_path / "newer", run, dirs_exist_ok=True)
    disen_ops.load(run).update(NEWS.assign(user="another"), run, overwrite=True)
    assert len(disen_ops.load(run).metrics["learned"]["updates"]) == 2
    assert_same_bits(fit(out=run, overwrite=True, seed=1), disen_ops.load(run))


def test_someone_s_own_checkpoint_beside_a_run_is_never_replaced(run):
    disen_ops.load(run).update(NEWS, run, overwrite=True)
    (run / "checkpoint.safetensors").write_text("mine")
    with pytest.raises(RunError, match=r"checkpoint\.safetensors is not as a run wrote it"):
        fit(out=run, overwrite=True)


def test_the_lock_is_on_a_file_as_nfs_needs(run):
    with filelock.FileLock(run / ".run-lock"), pytest.raises(RunError, match="another process"):
        disen_ops.load(run).save(run, overwrite=True)


def refuse(monkeypatch, name, when):
    """Makes a function of `os` fail for some arguments, as a mounted file system would."""
    call = getattr(os, name)

    def refusing(target, *others, **keywords):
        if when(target):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return call(target, *others, **keywords)

    monkeypatch.setattr(os, name, refusing)


@pytest.mark.parametrize(
    ("names", "when"),
    [
        (["chmod"], lambda path: True),
        (["link"], lambda path: True),
        (["fsync"], lambda handle: stat.S_ISDIR(os.fstat(handle).st_mode)),
        (["rename", "replace"], lambda path: Path(path).is_dir()),
    ],
    ids=["chmod", "link", "fsync of a folder", "renaming a folder"],
)
def test_a_mount_may_refuse(tmp_path, monkeypatch, names, when):
    for name in names:
        refuse(monkeypatch, name, when)
    fit(out=tmp_path, epochs=1)
    assert_same_bits(fit(out=tmp_path, overwrite=True, seed=1), disen_ops.load(tmp_path))


def test_a_mount_that_renames_nothing_is_refused_at_the_start(tmp_path, monkeypatch):
    refuse(monkeypatch, "replace", lambda path: True)
    with pytest.raises(OSError, match="a run needs to lock, write and rename files"):
        fit(out=tmp_path, callback=interrupt)
    assert files(tmp_path) == {}


def test_a_writer_waits_for_a_reader_as_it_must_on_windows(run, monkeypatch):
    replace, refusals = os.replace, [PermissionError(errno.EACCES, "in use")] * 3

    def unless_open(source, target):
        if Path(target) == run / "metrics.json" and refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", unless_open)
    monkeypatch.setattr(store, "_PATIENCE_SECONDS", 60)
    assert_same_bits(fit(out=run, overwrite=True, seed=1), disen_ops.load(run))
    assert not refusals


def test_a_reader_that_a_writer_overtakes_starts_again(run):
    seeds = []

    def reader(snapshot):
        seeds.append(read_json(snapshot, "run.json")["seed"])
        if seeds == [0]:
            fit(out=run, overwrite=True, seed=1)
        return read_json(snapshot, "metrics.json")

    assert RunFolder(run).read(reader) == disen_ops.load(run).metrics
    assert seeds == [0, 1]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="a fork beside threads is safe only on Linux")
def test_a_loaded_run_serves_after_a_fork(run):
    code = """
import os, signal, sys, torch, disen_ops
torch.set_num_threads(2)
run = disen_ops.load(sys.argv[1])
expected = run.recommend(using="model")
if os.fork() == 0:
    signal.alarm(30)
    os._exit(run.recommend(using="model") != expected)
print(os.wait()[1], run.recommend(using="model") == expected, torch.get_num_threads())
"""
    assert python("-c", code, run, cwd=ROOT).stdout == "0 True 2\n"


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_during_training_leaves_the_folder_free(tmp_path):
    (waiting, ending), children = os.pipe(), []

    def fork(record):
        if (child := os.fork()) == 0:
            os.close(ending)
            os.read(waiting, 1)
            os._exit(0)
        children.append(child)

    try:
        fit(out=tmp_path, epochs=1, callback=fork)
        assert len(fit(out=tmp_path, resume=True).history) == 2
    finally:
        os.close(ending), os.close(waiting)
        os.waitpid(children[0], 0)
