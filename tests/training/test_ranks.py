"""Training under torchrun, with local ranks."""

import json
import shutil

import pytest
import torch

import disen_ops
from disen_ops.runs.migrations import SHARD
from tests.processes import finished, torchrun, workers_of
from tests.samples import BOOKS, FILMS

pytestmark = pytest.mark.long


def contents(folder):
    """Each file's keys and shapes, or its bytes where the training has no part in it."""
    run = disen_ops.load(folder)
    return (
        sorted(path.name for path in folder.iterdir() if not SHARD.fullmatch(path.name)),
        [(folder / name).read_bytes() for name in ("run.json", "data.json", "data.safetensors")],
        {name: value.shape for name, value in run.model.state_dict().items()},
        [list(record) for record in (run.metrics, *run.history)],
    )


def test_ranks_match_one_process(tmp_path):
    output = finished(torchrun(3, "tests.training.ranks_worker", tmp_path))
    assert output.count("ranks 0 and 1 differ in their data") == 3


def test_shares_are_read_judged_and_stored_as_the_whole_is(tmp_path):
    finished(torchrun(3, "tests.training.shares_worker", tmp_path))


def test_disco_writes_the_folder_of_one_process(tmp_path):
    files = tmp_path / "films.csv", tmp_path / "books.csv"
    for table, file in zip((FILMS, BOOKS), files, strict=True):
        table.to_csv(file, index=False)
    settings = {"dim": 16, "batch_size": 256, "batches_per_epoch": 5, "epochs": 2}
    changes = [f"--set={name}={value}" for name, value in settings.items()]
    output = finished(
        torchrun(2, "disen_ops", "train", "disco", *files, "--out", tmp_path / "two", *changes)
    )
    assert output.count("epoch   2") == output.count("kept epoch") == 1
    one = disen_ops.fit(*files, out=tmp_path / "one", **settings)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    two = disen_ops.load(tmp_path / "two")
    # The ranks draw other noise. ranks_worker.py holds a step without any to one process's.
    losses = [run.history[-1]["loss"]["recommendation"] for run in (two, one)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    for served, tables in zip(two.tables, two.model.embeddings(), strict=True):
        torch.testing.assert_close(vars(served), vars(tables))


def test_ranks_recommend_to_everyone_and_only_one_speaks(tmp_path, cli):
    disen_ops.fit(FILMS, out=(run := tmp_path / "run"), dim=8, epochs=1)
    arguments = "recommend", run, "--all", "-k", "1"
    _, rows, notes = cli(*map(str, arguments))
    lines = finished(torchrun(2, "disen_ops", *arguments)).splitlines()
    assert "formulas" in notes
    assert [lines.count(note) for note in notes.splitlines()] == [1] * notes.count("\n")
    assert [line for line in lines if line not in notes] == rows.splitlines()


def test_a_killed_rank_ends_the_job_and_another_number_continues_it(tmp_path):
    FILMS.to_csv(data := tmp_path / "films.csv", index=False)
    command = ["disen_ops", "train", "dccf", data, "--out", run := tmp_path / "run"]
    settings = "--set=dim=16", "--set=batch_size=256", "--set=patience=0", "--epochs=100"
    job = torchrun(3, *command, *settings)
    assert any(line.startswith("epoch   2") for line in job.stdout)
    workers_of(job)[-1].kill()
    output = job.communicate(timeout=60)[0]
    assert job.returncode != 0
    assert "error: rank 0 stopped, because another rank" in output
    assert not (run / "metrics.json").exists()
    assert (run / "checkpoint-2.safetensors").exists()

    epochs = len(disen_ops.load(run).history) + 2
    alone = shutil.copytree(run, tmp_path / "alone")
    finished(torchrun(2, *command, "--resume", "--epochs", epochs))
    assert not (run / "checkpoint-2.safetensors").exists()
    disen_ops.fit(data, out=alone, resume=True, epochs=epochs)
    one = disen_ops.fit(
        data, out=tmp_path / "one", dim=16, batch_size=256, patience=0, epochs=epochs
    )
    for folder in (run, alone):
        assert contents(folder) == contents(tmp_path / "one")
        log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        torch.testing.assert_close(
            [r["loss"] for r in log], [r["loss"] for r in one.history], rtol=1e-4, atol=0
        )
