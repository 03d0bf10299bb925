"""Runs written by each format version keep opening, whole. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops.report.page import render

RUNS = sorted(Path(__file__).with_name("stored_runs").iterdir())
LISTS = json.loads(Path(__file__).with_name("stored_lists.json").read_text())
"""From the release that wrote each run: every user's top five, and then a new user's."""


def flat(metrics):
    return {
        (name, key): value
        for name, part in metrics.items()
        for key, value in (part.items() if isinstance(part, dict) else [("", part)])
    }


def is_migrated(run):
    """Format 1's item walk and blend have become today's."""
    return run.scorers[0].chosen.get("migrated", False)


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_opens_with_its_figures_and_resumes(folder, tmp_path):
    run, stored = disen_ops.load(folder), json.loads((folder / "metrics.json").read_text())
    assert flat(run.evaluate(using="model")) == pytest.approx(flat(stored["test"]))
    assert all(run.metrics[name] == stored[name] for name in stored.keys() - {"selection"})
    if not is_migrated(run):  # near ties may fall otherwise
        blend = flat(run.evaluate(using="blend"))
        assert blend == pytest.approx(flat(stored["blend"]["test"]), abs=0.02)
    assert len(run.recommend("user3", k=2)) == 2
    resumed = disen_ops.fit(
        run.data, out=shutil.copytree(folder, tmp_path / "run"), resume=True, epochs=3
    )
    assert resumed.history[:2] == run.history
    assert getattr(resumed.model.config, "decoder_noise", 0) == 0  # as it was trained
    assert torch.tensor(list(resumed.history[2]["loss"].values())).isfinite().all()


def lists_of(run):
    found = {}
    for problem in run.problems:
        for using in (None, "model", "walk", "blend", "popularity"):
            how = {"k": 5, "domain": problem.name, "using": using}
            lists = run.recommend(**how), run.recommend_new(problem.source.item_ids[3:9:2], **how)
            rows = (",".join(map(str, row)) for each in lists for row in each.items.tolist())
            found[f"{problem.name} {using or 'default'}"] = " ".join(rows)
    return found


@pytest.mark.parametrize("name", LISTS)
def test_gives_the_lists_that_it_gave(name, tmp_path):
    run = disen_ops.load(RUNS[0].with_name(name))
    lists = lists_of(run)
    assert is_migrated(run) == name.startswith("v1")
    for key, stored in LISTS[name].items():
        if not is_migrated(run) or key.endswith(("model", "popularity")):
            assert lists[key] == stored, key
        else:
            pairs = zip(lists[key].split(), stored.split(), strict=True)
            kept = [len(set(a.split(",")) & set(b.split(","))) for a, b in pairs]
            assert sum(kept) > 0.4 * 5 * len(kept), key
    run.save(tmp_path)
    assert lists_of(disen_ops.load(tmp_path)) == lists


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_takes_the_later_calls(folder, tmp_path):
    run = disen_ops.load(folder)
    problem, best = run.problems[-1], run.recommend("user3", 3, domain=run.problems[-1].name)
    kept = run.recommend("user3", 2, exclude=best[0].item, domain=problem.name)
    assert [row.item for row in kept] == [row.item for row in best[1:]]
    assert sum(share for _, share in run.explain("user3", best[0].item)) == pytest.approx(1)
    assert len(run.similar(best[0].item, 3)) == 3
    events = pd.DataFrame({"user": "newcomer", "item": problem.domain.item_ids[:3], "times": 1})
    run.update(events, tmp_path)
    updated = disen_ops.load(tmp_path)
    assert updated.recommend("newcomer", using="model").sources == [run.name]
    assert updated.evaluate() == run.evaluate()
    assert "This run serves" in render(updated)
