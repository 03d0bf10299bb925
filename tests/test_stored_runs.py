"""Runs written by each format version keep opening, whole. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import disen_ops

RUNS = sorted(Path(__file__).with_name("stored_runs").iterdir())


def flat(metrics):
    return {
        (name, key): value
        for name, part in metrics.items()
        for key, value in (part.items() if isinstance(part, dict) else [("", part)])
    }


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_opens_with_its_figures_and_resumes(folder, tmp_path):
    run, stored = disen_ops.load(folder), json.loads((folder / "metrics.json").read_text())
    assert flat(run.evaluate()) == pytest.approx(flat(stored["test"]))
    assert flat(run.evaluate(using="blend")) == pytest.approx(
        flat(stored["blend"]["test"]), abs=0.02
    )  # near ties
    assert len(run.recommend("user3", k=2)) == 2
    resumed = disen_ops.fit(
        run.data, out=shutil.copytree(folder, tmp_path / "run"), resume=True, epochs=3
    )
    assert resumed.history[:2] == run.history
    assert getattr(resumed.model.config, "decoder_noise", 0) == 0  # as it was trained
    assert torch.tensor(list(resumed.history[2]["loss"].values())).isfinite().all()
