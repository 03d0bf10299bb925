"""A run's folder is whole, options are applied or refused, and the host is left alone."""

import contextlib
import json
import os
import pickle
import shutil
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import disen_ops
from disen_ops import backends
from disen_ops.common import limits, startup
from disen_ops.common.errors import RunError
from disen_ops.models import DCCFConfig
from disen_ops.runs.job import Job
from disen_ops.runs.stored_data import packed, unpacked
from disen_ops.serving.results import Vectors
from tests.processes import needs_fork, python, torchrun, workers_of
from tests.runs.folders import files, fit, interrupt
from tests.samples import BOOKS, FILMS, assert_same_bits

ROOT = Path(__file__).parents[2]


@pytest.mark.long
@needs_fork
@pytest.mark.parametrize(
    "commands",
    [
        "train resume extend",
        "overwrite overwrite_version_1",
        "save save_in_place export report",
        "update update_elsewhere export_again",
    ],
)
def test_a_stop_at_any_file_operation_leaves_the_old_run_or_the_new(commands):
    alone = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = python("-m", "tests.runs.interruptions", *commands.split(), cwd=ROOT, env=alone)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("stops by") == 2 * len(commands.split())


def test_the_old_run_is_whole_until_its_replacement_has_finished(run):
    before = files(run)
    with pytest.raises(FloatingPointError):
        fit(out=run, overwrite=True, learning_rate=1e30)
    assert files(run).items() >= before.items()
    with pytest.raises(KeyboardInterrupt):
        fit(out=run, overwrite=True, seed=1, callback=interrupt)
    assert files(run).items() > before.items()
    epochs = []
    with pytest.raises(RunError, match="unfinished replacement"):
        fit(out=run, resume=True)
    resumed = fit(out=run, overwrite=True, resume=True, seed=1, callback=epochs.append)
    assert_same_bits(resumed, fit(seed=1))
    assert (len(epochs), files(run).keys()) == (1, before.keys())


@pytest.mark.parametrize("name", ["data.json", "run.json", "log.jsonl", "checksums.json"])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_a_file_that_is_not_a_run_s_is_never_replaced(tmp_path, original, name, option):
    FILMS.to_json(tmp_path / name, orient="records")
    before = files(tmp_path)
    with pytest.raises(RunError, match=name):
        fit(out=tmp_path, **{option: True})
    with pytest.raises(RunError, match=name):
        disen_ops.load(original).save(tmp_path, overwrite=True)
    assert files(tmp_path) == before


def test_nor_is_one_that_took_a_run_s_file_s_place(run):
    FILMS.to_json(run / "data.json", orient="records")
    with pytest.raises(RunError, match=r"data\.json is not as a run wrote it"):
        fit(run / "data.json", out=run, overwrite=True)


def test_saving_in_place_and_extending_lose_nothing(run):
    before = files(run)
    disen_ops.load(run).save(run, overwrite=True)
    assert files(run) == before
    with pytest.raises(KeyboardInterrupt):
        fit(out=run, resume=True, epochs=4, callback=interrupt)
    assert files(run).items() > before.items()
    assert_same_bits(disen_ops.fit(FILMS, out=run, resume=True, compare=False), fit(epochs=4))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "embeddings.safetensors", "data.safetensors", "run.json"]
)
def test_an_edit_is_an_error(run, name):
    content = (run / name).read_bytes()
    edited = content.replace(b'"layers": 1', b'"layers": 2')
    (run / name).write_bytes(edited if name == "run.json" else content[:-8192] + bytes(8192))
    with pytest.raises(RunError, match=f"{name} is missing or damaged: it has changed"):
        disen_ops.load(run)
    fit(out=run, overwrite=True)


def test_a_finished_run_needs_no_checkpoint(run):
    (run / "checkpoint.safetensors").unlink()
    assert len(disen_ops.load(run).recommend("108")) == 10
    with pytest.raises(RunError, match="no checkpoint to continue from"):
        fit(out=run, resume=True, epochs=3)


def test_a_run_can_be_loaded_while_it_trains(tmp_path):
    with ThreadPoolExecutor() as pool:
        started = threading.Event()
        training = pool.submit(
            fit, out=tmp_path, model="lightgcn", epochs=20, callback=lambda _: started.set()
        )
        assert started.wait(60)
        while not training.done():
            assert disen_ops.load(tmp_path).history
        training.result()


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (KeyboardInterrupt(), "interrupted; the same command with --resume continues it"),
        (OSError(28, "No space left on device"), "error: [Errno 28] No space left on device"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "error: out of memory ("),
        (KeyError("x"), "error: KeyError: 'x' (--debug shows where)"),
    ],
)
def test_any_failure_is_one_line(cli, monkeypatch, error, told):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("disen_ops.training.plan.load_data", fail)
    status, _, err = cli("train", "dccf", "films.csv", "--out", "run")
    assert (err.strip() if status == 130 else status).startswith(told)
    if isinstance(error, Exception):
        with pytest.raises(type(error)):
            cli("train", "dccf", "films.csv", "--out", "run", "--debug")


@pytest.mark.parametrize("content", ["{}", "[]", "[{}]", "3"])
def test_nonsense_in_a_version_1_file_is_named(tmp_path, content):
    run = shutil.copytree(ROOT / "tests/runs/stored_runs/v1_dccf", tmp_path / "run")
    (run / "data.json").write_text(content)
    with pytest.raises(RunError, match=r"data\.json is missing or damaged"):
        disen_ops.load(run)


def test_errors_name_keywords_in_python_and_flags_in_commands(cli, run):
    with pytest.raises(RunError, match="with resume=True, replace it with overwrite=True"):
        fit(out=run)
    with pytest.raises(ValueError, match="user_column="):
        fit(FILMS.rename(columns={"user": "x"}))
    assert "with --resume, replace" in cli("train", "dccf", "films.csv", "--out", "run")[0]


@pytest.mark.parametrize(
    ("membership", "settings"),
    [
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max", "a/cpu.max": "150 100"}),
        (
            "4:memory:/a/b\n2:cpu,cpuacct:/docker/c\n0::/",
            {
                "memory/a/b/memory.limit_in_bytes": "1000",
                "memory/memory.limit_in_bytes": str(2**62),
                "cpu/cpu.cfs_quota_us": "150",
                "cpu/cpu.cfs_period_us": "100",
            },
        ),
    ],
    ids=["nested version 2", "version 1"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_container_s_limits_are_seen(tmp_path, monkeypatch, membership, settings):
    for name, value in (settings | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value + "\n")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert (limits.memory_bytes(), limits.cpu_quota()) == (1000, 1.5)
    with pytest.raises(ValueError, match="training would need"):
        fit()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("sys.excepthook", None)
    monkeypatch.setattr("gc.disable", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    startup.prepare()
    assert (os.environ["OMP_NUM_THREADS"], os.environ["GOMP_SPINCOUNT"]) == ("1", startup.SPINS)


def test_more_epochs_after_an_early_stop_need_more_patience(tmp_path):
    stuck = {"learning_rate": 0, "patience_steps": 0, "model": "lightgcn", "out": tmp_path}
    assert len(fit(**stuck, patience=1, epochs=9).history) == 2
    for epochs in (5, 2000):
        with pytest.raises(RunError, match="more epochs need a higher patience too"):
            fit(**stuck, resume=True, epochs=epochs)
    assert len(fit(**stuck, resume=True, epochs=2000, patience=3).history) == 4


def test_a_replacement_never_resumes_from_the_run_that_it_replaces(run):
    epochs = []
    fit(out=run, overwrite=True, resume=True, epochs=1, callback=epochs.append)
    assert len(epochs) == len(disen_ops.load(run).history) == 1


def test_resuming_on_a_gpu_leaves_the_cpu_its_kernels():
    job, on_cpu = Job(None, torch.device("cuda")), backends.choices("cpu")
    job.plan = mock.Mock(description={})
    with contextlib.ExitStack() as stack:
        job._choose_backends(stack, {"cuda": backends.choices("cuda")})
        assert backends.choices("cpu") == on_cpu


def test_resuming_keeps_the_preset_s_choices_and_the_ending(tmp_path):
    first = fit(out=tmp_path, preset="default", refit=False)
    run = disen_ops.fit(FILMS, out=tmp_path, preset="default", resume=True, epochs=3)
    assert run.model.config.score_temperature == first.model.config.score_temperature != 0.15
    assert (run.metrics["learned"]["after_test"], run.metrics["baselines"]) == ([], {})


@pytest.mark.parametrize("settings", [{"preset": "rlmrec"}, {"model": "dgcf"}])
def test_weights_that_nothing_reads_are_refused(settings):
    with pytest.raises(ValueError, match="weight_column= has no effect"):
        fit(FILMS.assign(times=2), weight_column="times", **settings)


def test_with_no_validation_the_epochs_must_be_given():
    with pytest.raises(ValueError, match="nothing stops training; give epochs="):
        disen_ops.fit(FILMS, preset="rlmrec", valid_share=0)
    with pytest.raises(ValueError, match="nothing stops training"):
        disen_ops.fit(FILMS, config=DCCFConfig(), valid_share=0)
    assert len(fit(valid_share=0).history) == 2


@pytest.mark.parametrize("data", [(FILMS,), (FILMS, BOOKS)], ids=["dccf", "disco"])
def test_runs_in_threads_keep_to_their_own_random_numbers(data):
    expected, drawn = fit(*data), []
    torch.manual_seed(5)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(fit, *data) for _ in range(2)]
        while not all(run.done() for run in runs):
            drawn.append(torch.rand(()))
            threading.Event().wait(0.005)
    for run in runs:
        assert_same_bits(run.result(), expected)
    torch.manual_seed(5)
    assert drawn == [torch.rand(()) for _ in drawn]


@pytest.mark.parametrize("data", [(FILMS,), (FILMS, BOOKS)], ids=["dccf", "disco"])
def test_numpy_numbers_float64_pickling_and_equality(data):
    torch.set_default_dtype(torch.float64)
    try:
        run = fit(*data, dim=np.int64(4), seed=np.int32(1), epochs=np.int8(1), compare=True)
        lists = [run.recommend(using=name) for name in ("model", "walk", "blend", "popularity")]
        assert len(run.recommend_new(["@x"])) == 10
    finally:
        torch.set_default_dtype(torch.float32)
    json.dumps(run.description)
    copy = pickle.loads(pickle.dumps(run))
    assert copy.recommend(using="model") == lists[0] != lists[1]
    assert copy.embeddings() == run.embeddings()
    assert copy.embeddings()["users"] != run.embeddings()["items"]


def test_ids_of_any_type_find_their_users():
    numbered = FILMS.assign(user=FILMS.user.factorize()[0])
    run = fit(numbered)
    for users in (np.array([3.0, 7.0]), torch.tensor([3, 7]), [torch.tensor(3), np.float32(7)]):
        assert run.recommend(users) == run.recommend(["3", "7"])
    assert "popularity" not in run.recommend(["3", "7"]).sources


@pytest.mark.long
def test_the_library_leaves_its_host_alone(tmp_path):
    FILMS.to_csv(tmp_path / "films.csv", index=False)
    code = """
import ctypes, os, random, signal, sys, numpy, psutil, torch
def state():
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    randoms = torch.get_rng_state().tolist(), str(numpy.random.get_state()), random.getstate()
    threads = {name: value for name, value in os.environ.items() if "OMP" in name}
    cores = getattr(psutil.Process(), "cpu_affinity", list)(), torch.get_num_threads()
    return signals, randoms, threads, cores, sys.excepthook
def audit(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "mallopt":
        print("mallopt")
before = state()
sys.addaudithook(audit)
import disen_ops
disen_ops.fit("films.csv", epochs=1, out="run")
print(state() == before)
"""
    assert python("-c", code, cwd=tmp_path).stdout == "True\n"


def test_one_long_id_does_not_inflate_an_export(tmp_path):
    ids = [*map(str, range(300)), "x" * 100_000]
    tracemalloc.start()
    Vectors(ids, np.ones((301, 4), np.float32)).write_npz(file := tmp_path / "items.npz")
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()
    assert file.stat().st_size < 200_000
    assert np.load(file)["ids"].tolist() == ids


def test_jsonl_keeps_ids_exact(cli, run):
    out = cli("recommend", "run", "--user", "=1+1", "--format", "jsonl")[1]
    assert [json.loads(line)["user"] for line in out.splitlines()] == ["=1+1"] * 10


@pytest.mark.long
def test_torchrun_s_restart_continues_the_run(run, tmp_path, monkeypatch):
    FILMS.to_csv(data := tmp_path / "films.csv", index=False)
    monkeypatch.setenv("PET_MAX_RESTARTS", "1")
    settings = ["--set=dim=8", "--set=patience=0", "--epochs=12", "--no-compare", "--overwrite"]
    job = torchrun(2, "disen_ops", "train", "dccf", data, "--out", run, *settings)
    assert any(line.startswith("epoch   2") for line in job.stdout)
    workers_of(job)[-1].kill()
    output = job.communicate(timeout=120)[0]
    assert (job.returncode, "epoch   1 " in output, "rank 0 stopped" in output) == (0, False, True)
    assert len(disen_ops.load(run).history) == 12


@pytest.mark.parametrize("first", [1, 2, 3])
def test_a_checkpoint_at_the_end_of_the_rate_s_fall_needs_no_moments(tmp_path, first):
    fit(out=tmp_path, falling_steps=15, epochs=first)
    keys = safetensors.torch.load_file(tmp_path / "checkpoint.safetensors")
    assert any(key.startswith("adam") for key in keys) == (first != 2)
    assert_same_bits(fit(out=tmp_path, resume=True, epochs=4), fit(falling_steps=15, epochs=4))


def test_what_is_not_stored_is_found_again(tmp_path):
    run = fit(out=tmp_path, compare=True)
    stored = safetensors.torch.load_file(tmp_path / "neighbours.safetensors")
    assert (stored["0/cols"].itemsize, stored["0/blend_weight"].itemsize) == (2, 2)
    assert "0/weight" not in stored
    assert "learned.json" not in files(tmp_path)
    loaded = disen_ops.load(tmp_path)
    assert loaded.learned.fingerprint() == run.learned.fingerprint() != run.data.fingerprint()
    for using in ("walk", "blend"):
        assert loaded.recommend(using=using) == run.recommend(using=using)


@pytest.mark.parametrize("count", [2**15 + 1, 2**16, 2**16 + 1])
def test_the_highest_id_survives_packing(count):
    ids = torch.tensor([0, count - 1], dtype=torch.int32)
    assert unpacked(packed(ids, count)).equal(ids)
