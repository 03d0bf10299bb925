"""Studies, and what they rest on: a fixed split and each user's figures."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import disen_ops
from disen_ops.common.errors import RunError
from disen_ops.evaluation.paired import p_value
from disen_ops.models import MODELS
from disen_ops.report.study import Table, latex, markdown
from disen_ops.training.variants import variants_of
from tests.samples import BOOKS, FILMS

QUICK = {"dim": 8, "epochs": 2, "score_temperature": 0.2, "batches_per_epoch": 2, "refit": False}
STUDY = QUICK | {"model": "lightgcn", "vary": {"layers": [1, 0]}, "seeds": 2, "split_seed": 5}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def figures_of(summary):
    return [variant["domains"] for variant in summary["variants"]]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, disen_ops.study(FILMS, out=folder, **STUDY)


def test_the_split_stays_while_the_seed_changes_and_resumes(tmp_path):
    how = QUICK | {"model": "lightgcn", "compare": False}
    usual = disen_ops.fit(FILMS, seed=5, **how)
    run = disen_ops.fit(FILMS, seed=1, split_seed=5, out=tmp_path, **how)
    assert run.description["data"] == usual.description["data"]
    assert run.embeddings() != usual.embeddings()
    assert disen_ops.fit(FILMS, out=tmp_path, resume=True).metrics == run.metrics
    with pytest.raises(RunError, match="split_seed was 5, and is now 1"):
        disen_ops.fit(FILMS, out=tmp_path, resume=True, split_seed=1)
    with pytest.raises(ValueError, match="seed must be a whole number"):
        disen_ops.fit(FILMS, split_seed=-1)


def test_the_figures_are_those_of_the_model_in_a_plain_run(done):
    folder, summary = done
    assert json.loads((folder / "study.json").read_text()) == summary
    assert [variant["name"] for variant in summary["variants"]] == ["layers=1", "layers=0"]
    run = disen_ops.fit(FILMS, model="lightgcn", layers=0, seed=1, split_seed=5, **QUICK)
    found = figures_of(summary)[1]["data"]
    assert {name: each["values"][1] for name, each in found["metrics"].items()} == run.metrics[
        "test"
    ]
    recall = found["metrics"]["recall@20"]
    assert recall["sd"] == pytest.approx(np.std(recall["values"], ddof=1))
    assert f"| layers=0 | {recall['mean']:.4f} ± " in (folder / "study.md").read_text("utf-8")
    assert f"layers=0 & {recall['mean']:.4f} $\\pm$ " in (folder / "study.tex").read_text()

    users = torch.from_numpy(run.embeddings(popularity=False)["users"].vectors)
    assert users.shape[1] == 8 == run.embeddings()["users"].vectors.shape[1] - 1
    distance = (torch.pdist(users).square() / 2).mean().item()  # of unit rows
    assert found["mad"]["users"]["values"][1] == pytest.approx(distance, abs=1e-4)

    columns = run.evaluate_users(using="model")
    degrees = run.data.train.degrees()[[*map(run.data.user_ids.index, columns["user"])]].numpy()
    name, heaviest = [*found["by_user_degree"].items()][-1]
    expected = np.mean(columns["recall@20"], where=degrees >= int(name.split("-")[0]))
    assert heaviest["values"][1] == pytest.approx(expected)


def test_the_paired_tests_are_scipy_s(done):
    folder, summary = done
    runs = [[disen_ops.load(folder / run) for run in each["runs"]] for each in summary["variants"]]
    first, second = np.array([[run.evaluate_users()["ndcg@20"] for run in each] for each in runs])
    found = figures_of(summary)[1]["data"]["metrics"]["ndcg@20"]
    assert found["difference"] == pytest.approx((second - first).mean())
    for name, axis in (("p_users", 0), ("p_seeds", 1)):
        expected = scipy.stats.ttest_rel(second.mean(axis), first.mean(axis)).pvalue
        assert found[name] == pytest.approx(expected)
    assert [p_value(each) for each in ([1.0], [0.0, 0.0], [0.5, 0.5])] == [None, 1, 0]


def test_a_stopped_study_goes_on_from_its_last_epoch(done, tmp_path):
    epochs = []

    def stop(record):
        epochs.append(record["epoch"])
        if len(epochs) == 3:
            raise KeyboardInterrupt

    how = STUDY | {"out": tmp_path, "watch": lambda _: contextlib.nullcontext(stop)}
    with pytest.raises(KeyboardInterrupt):
        disen_ops.study(FILMS, **how)
    assert figures_of(disen_ops.study(FILMS, **how)) == figures_of(done[1])
    assert epochs == [1, 2] * 4


def test_a_study_may_grow_but_nothing_else_is_replaced_unasked(done, tmp_path):
    folder = shutil.copytree(done[0], tmp_path / "study")
    before = files_of(folder)
    assert disen_ops.study(FILMS, out=folder, **STUDY) == done[1]
    for data, change in ((BOOKS, {}), (FILMS, {"dim": 4}), (FILMS, {"seeds": 1})):
        with pytest.raises(RunError, match="of another study"):
            disen_ops.study(data, out=folder, **STUDY | change)
    assert files_of(folder) == before
    (folder / "study.tex").write_text("my own")
    with pytest.raises(RunError, match=r"study\.tex .* has been edited"):
        disen_ops.study(FILMS, out=folder, **STUDY)
    disen_ops.study(FILMS, out=folder, overwrite=True, **STUDY | {"seeds": 1})
    assert disen_ops.study(FILMS, out=folder, **STUDY) == done[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vary": {"layer": [1]}}, "did you mean layers"),
        ({"vary": {"layers": [1, "x"]}}, "layers must be a whole number"),
        ({"vary": {"layers": [1, "1"]}}, "have the same settings"),
        ({"vary": {"layers": "12"}}, "needs a list of values"),
        ({"vary": {"test_share": [0.1, 0.2]}}, "no setting 'test_share'"),
        ({"vary": {"model": ["lightgcn", "disco"]}}, "same number of domains"),
        ({"ablations": True}, "lightgcn declares no ablations"),
        ({"seeds": 0}, "1 or more"),
        ({"valid_share": 0}, "patience=0"),
        ({"valid_share": 0, "test_share": 0, "patience": 0}, "needs held-out rows"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        disen_ops.study(FILMS, out=tmp_path / "study", **STUDY | change)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("model", ["dccf", "disco"])
def test_combinations_come_first_and_then_changes_to_the_first(model):
    vary, also = {"dim": [8, 16], "intents": [2, 4]}, {"layers": ["3"]}
    found = variants_of({"model": model, "preset": "paper"}, vary, also, ablations=True)
    grid = [{"dim": dim, "intents": intents} for dim in (8, 16) for intents in (2, 4)]
    changes = [*MODELS[model].config_class.ABLATIONS.values(), {"layers": 3}]
    assert [each.settings for each in found] == grid + [grid[0] | each for each in changes]
    assert len({each.config for each in found}) == len(found) > 8


def test_text_stays_text():
    table = Table("<b>a_b & 5%\n# $x$", [["variant"], ["[x](y)|`z` _i_ *\\input{f}~^"]])
    assert markdown(table).splitlines()[::4] == [
        r"### &lt;b&gt;a_b &amp; 5% \# \$x\$",
        r"| \[x\](y)\|\`z\` \_i\_ \*\\input{f}\~^ |",
    ]
    assert r"\caption{\textless{}b\textgreater{}a\_b \& 5\% \# \$x\$}" in latex(table)
    assert r"{[}x](y)\textbar{}`z` \_i\_ {*}\textbackslash{}input\{f\}\textasciitilde" in latex(
        table
    )


def test_the_command_on_two_domains(cli):
    words = ["study", "disco", "films.csv", "books.csv", "--out", "study", "--no-refit"]
    words += ["--epochs", "1", "--set", "dim=8", "--set", "batches_per_epoch=1", "--seeds", "1"]
    assert "take KEY=A,B" in cli(*words, "--vary", "walk")[0]
    code, out, _ = cli(*words, "--vary", "walk=true,false", "--split-seed", "2")
    assert (code, out) == (0, Path("study/study.md").read_text("utf-8") + "\n")
    variant = json.loads(Path("study/study.json").read_text())["variants"][1]
    assert (variant["name"], variant["settings"]["walk"]) == ("walk=false", False)
    run = disen_ops.load(Path("study", variant["runs"][0]))
    for domain, found in variant["domains"].items():
        columns = run.evaluate_users(domain=domain)
        mean = np.average(columns["hr@10"], weights=columns["weight"])
        assert found["metrics"]["hr@10"]["mean"] == pytest.approx(mean)
        assert run.evaluate()[domain]["hr@10"] == pytest.approx(mean)
