"""fit, resume, save, load and recommend, from Python."""

import csv
import dataclasses
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import disen_ops
from disen_ops import Graph
from disen_ops.common.errors import RunError
from disen_ops.data.synthetic import planted_split
from disen_ops.evaluation.protocols import Validation
from disen_ops.models import DCCF
from disen_ops.report.page import render
from disen_ops.runs.run_folder import RunFolder
from tests.samples import BOOKS, FILMS, ODD, ONLY_FILMS, SMALL, TASTE, assert_same_bits, fit


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {model: (fit(model, out=folder / model), folder / model) for model in SMALL}


@pytest.mark.parametrize("model", SMALL)
def test_learns_and_keeps_its_best_validation_epoch(runs, model):
    run, folder = runs[model]
    metrics = json.loads((folder / "metrics.json").read_text())
    ours, popular = metrics["test"], metrics["baselines"]["popularity"]["test"]
    if model == "disco":
        assert list(ours) == ["data_a", "data_b"]
        assert all(ours[name]["hr@10"] > 1.2 * popular[name]["hr@10"] for name in ours)
        assert all(0 < record["walk_diagonal"] < 0.9 for record in run.history)
    else:
        assert ours["recall@20"] > 1.5 * popular["recall@20"]
        low, high = metrics["test_intervals"]["recall@20"]
        assert low < ours["recall@20"] < high
    best = max(run.history, key=lambda record: record["score"])
    assert metrics["best_epoch"] == best["epoch"]
    problems, tables = zip(*((each.problem, each.tables) for each in run.measured), strict=True)
    assert Validation(problems, 0)(tables)["valid"] == best["valid"]
    assert [
        json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()
    ] == run.history


def test_stops_early():
    stuck = {"epochs": 50, "patience": 2, "learning_rate": 0, "batches_per_epoch": 4}
    assert len(fit("lightgcn", patience_steps=0, **stuck).history) == 3
    assert len(fit("lightgcn", patience_steps=20, **stuck).history) == 6


def test_the_average_is_kept_and_never_trained():
    plain, averaged = (fit("lightgcn", epochs=2, patience=0, averaging=decay) for decay in (0, 0.9))
    assert [r["loss"] for r in plain.history] == [r["loss"] for r in averaged.history]
    start = fit("lightgcn", epochs=0).model.embedding
    assert 0 < (averaged.model.embedding - start).norm() < (plain.model.embedding - start).norm()


def test_no_choice_reads_the_test_part():
    data = planted_split("film", TASTE, 150, 3_000, 5)
    other = dataclasses.replace(data, test=Graph.from_edges([0], [0], data.test.shape))
    a, b = (disen_ops.fit(split, epochs=3, **SMALL["dccf"]) for split in (data, other))
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=0)
    del a.metrics["selection"][0]["test_users"], b.metrics["selection"][0]["test_users"]
    assert a.metrics["selection"] == b.metrics["selection"]
    assert a.metrics["data"]["name"] == b.metrics["data"]["name"]
    assert a.metrics["data"]["fingerprint"] != b.metrics["data"]["fingerprint"]


def test_the_paper_preset_trains_on_everything_and_keeps_the_last_state():
    data = planted_split("film", TASTE, 150, 3_000, 5)
    data = dataclasses.replace(data, valid=Graph.from_edges([], [], data.test.shape))
    run = disen_ops.fit(data, preset="paper", epochs=2, batch_size=64, batches_per_epoch=2)
    assert run.data.train.num_edges == data.train.num_edges
    assert (run.metrics["best_epoch"], "valid" in run.metrics) == (2, False)


@pytest.mark.parametrize("model", ["dccf", "disco"])
def test_resuming_gives_the_same_bits(runs, model, tmp_path):
    def interrupt(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    random_state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        fit(model, out=tmp_path, callback=interrupt)
    assert len(disen_ops.load(tmp_path).recommend("108", 3)) == 3
    fit(model, out=tmp_path, resume=True, epochs=4)
    assert_same_bits(fit(model, out=tmp_path, resume=True), runs[model][0])
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("change", [{"seed": 1}, {"dim": 8}, {"test_share": 0.3}, {"epochs": 1}])
def test_resuming_refuses_another_run(runs, change):
    with pytest.raises(RunError, match=r"cannot resume|already trained"):
        fit("dccf", out=runs["dccf"][1], resume=True, **change)
    assert_same_bits(disen_ops.load(runs["dccf"][1]), runs["dccf"][0])


def test_a_run_is_never_overwritten_unasked(runs, tmp_path):
    runs["dccf"][0].save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for write in (lambda: fit("dccf", out=tmp_path), lambda: runs["lightgcn"][0].save(tmp_path)):
        with pytest.raises(RunError, match="overwrite=True"):
            write()
    with pytest.raises(ValueError, match="no user column"):
        disen_ops.fit(pd.DataFrame({"a": [1]}), out=tmp_path, overwrite=True)
    with RunFolder(tmp_path).locked(), pytest.raises(RunError, match="another process"):
        fit("dccf", out=tmp_path, overwrite=True)
    assert_same_bits(disen_ops.load(tmp_path), runs["dccf"][0])
    fit("lightgcn", out=tmp_path, overwrite=True, epochs=1)
    assert disen_ops.load(tmp_path).description["model"] == "lightgcn"
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_non_finite_loss_keeps_the_last_good_state(tmp_path, monkeypatch):
    def spoil(model):
        model.user_intent[0, 0] = torch.nan

    with (
        monkeypatch.context() as patch,
        pytest.raises(FloatingPointError, match=r"epoch 2: .*non-f"),
    ):
        fit("dccf", out=tmp_path, callback=lambda _: patch.setattr(DCCF, "after_step", spoil))
    expected = fit("dccf", epochs=1, refit=False).model.state_dict()
    torch.testing.assert_close(
        disen_ops.load(tmp_path).model.state_dict(), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("model", SMALL)
def test_a_saved_run_is_enough_by_itself(runs, model, tmp_path):
    run = runs[model][0]
    run.save(tmp_path)
    files = [path for path in tmp_path.iterdir() if path.name != ".run-lock"]
    assert {path.suffix for path in files} == {".json", ".jsonl", ".safetensors"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    loaded = disen_ops.load(tmp_path)
    assert_same_bits(loaded, run)
    assert loaded.evaluate(using="model") == loaded.evaluate(using="model") == run.metrics["test"]
    assert loaded.evaluate(using="blend") == run.metrics["blend"]["test"]
    assert list(loaded.recommend()) == list(run.recommend())


@pytest.mark.parametrize(
    "name", ["run.json", "data.json", "data.safetensors", "model.safetensors", "metrics.json"]
)
def test_a_damaged_run_is_named(runs, name, tmp_path):
    folder = Path(shutil.copytree(runs["dccf"][1], tmp_path / "run"))
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(RunError, match=f"{name} is missing or damaged"):
        disen_ops.load(folder)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(RunError, match="format version 99"):
        disen_ops.load(tmp_path)


@pytest.mark.parametrize("using", ["model", "walk", "blend", "popularity"])
@pytest.mark.parametrize(
    ("model", "domain", "had"),
    [("dccf", None, FILMS), ("disco", "data_b", BOOKS)],
    ids=["dccf", "disco"],
)
def test_never_repeats_what_a_user_has_had(runs, model, domain, had, using):
    found = pd.DataFrame(
        runs[model][0].recommend(had.user.unique(), k=1_000, using=using, domain=domain)
    )
    assert found.merge(had).empty
    assert not found.duplicated(["user", "item"]).any()
    assert (found.groupby("user").size() + had.groupby("user").size() == had.item.nunique()).all()
    assert (found.groupby("user").score.diff().dropna() <= 0).all()


def test_an_unknown_user_gets_popular_items(runs):
    run = runs["dccf"][0]
    known, unknown = run.recommend([108, "nobody"], k=1)
    assert (known.user, unknown.source) == ("108", "popularity")
    assert known.source != "popularity"
    assert unknown.score == run.data.seen().T.degrees().max()
    assert run.recommend_new([], k=1)[0][2:] == unknown[2:]
    assert not run.recommend([])


def test_a_cold_user_gets_the_other_domain(runs):
    found = runs["disco"][0].recommend("viewer", k=5, using="model")
    assert (found.domain, found.sources) == ("data_b", ["disco"])
    assert sum(row.item.startswith("book") and row.item.endswith("intent3") for row in found) >= 4


@pytest.mark.parametrize("using", ["model", "walk", "blend"])
@pytest.mark.parametrize(("model", "kind"), [("dccf", "film"), ("disco", "book")])
def test_someone_new(runs, model, kind, using):
    items = [row.item for row in runs[model][0].recommend_new(ONLY_FILMS.item, k=5, using=using)]
    assert sum(item.startswith(kind) and item.endswith("intent3") for item in items) >= 4
    assert not set(items) & set(ONLY_FILMS.item)
    found = runs[model][0].recommend_new(["nothing", *ONLY_FILMS.item], k=5, using=using)
    assert ([row.item for row in found], found.unknown_items) == (items, ("nothing",))


def test_ids_stay_text_in_csv_and_exact_in_npz(runs, tmp_path):
    run = disen_ops.load(runs["dccf"][1])
    run.recommend(["0108", "108", "=1+1"], k=200).write_csv(file := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(file.getvalue())))
    assert {row["user"] for row in rows} == {"0108", "108", "'=1+1"}
    assert {row["item"] for row in rows} >= {"'@x", ODD["film0/intent0"]}
    run.export(tmp_path), run.export(tmp_path, "npz")
    table, arrays = (
        pd.read_csv(tmp_path / "users.csv", dtype={"id": str}),
        np.load(tmp_path / "users.npz"),
    )
    assert list(table.id[:3]) == ["0108", "108", "'=1+1"]
    assert list(arrays["ids"][:3]) == ["0108", "108", "=1+1"]
    assert np.array_equal(table.iloc[:, 1:].to_numpy(np.float32), arrays["vectors"])
    best, items = run.recommend("108", 1, using="model")[0], run.embeddings()["items"]
    assert arrays["vectors"][1] @ items.vectors[items.ids.index(best.item)] == pytest.approx(
        best.score, rel=1e-5
    )


def test_intent_weights_and_edge_masks(runs):
    run = runs["dccf"][0]
    torch.testing.assert_close(run.intent_weights("108").sum(dim=1), torch.ones(2))
    torch.testing.assert_close(runs["disco"][0].intent_weights("viewer").sum(), torch.tensor(1.0))
    masks = run.edge_masks("108")
    weights = torch.tensor([mask["local"][0] for mask in masks.values()])
    rows = run.model.item_embedding.weight[[run.data.item_ids.index(item) for item in masks]]
    torch.testing.assert_close(weights @ rows / weights.sum(), run.model.encode()[1][0]["h_z"][1])


@pytest.mark.parametrize("model", SMALL)
def test_the_report_is_self_contained_and_escapes_ids(runs, model):
    run = disen_ops.load(runs[model][1])
    page = render(run, {item: "<script>" for p in run.problems for item in p.domain.item_ids})
    assert page.count('src="data:image/svg') == page.count("src=") >= 4
    assert "<script" not in page
    assert "because of &lt;script&gt; (" in page
    assert page.index("This run serves") < page.index("95% interval") < page.index("Sample users")


def test_a_job_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"would need about [\d,.]+ GB"):
        fit("dccf", dim=10**9)


@pytest.mark.parametrize("rows", [[("a", "x"), ("b", "y")], [("a", "x"), ("a", "y"), ("b", "x")]])
def test_tiny_data_trains(rows):
    run = disen_ops.fit(pd.DataFrame(rows, columns=["user", "item"]), epochs=1)
    assert [row.item for row in run.recommend("b")] == sorted({"x", "y"} - {rows[-1][1]})


def test_moments_are_checked_against_the_exact_loss_each_epoch(monkeypatch):
    settings = {"preset": "paper", "epochs": 2, "batch_size": 256, "batches_per_epoch": 3}
    exact = disen_ops.fit(FILMS, **settings)
    rough = disen_ops.fit(FILMS, **settings, contrast_method="moments")
    for ours, true in zip(rough.history, exact.history, strict=True):
        assert "moments_error" not in true
        assert 0 < ours["moments_error"]["loss"] < ours["moments_error"]["gradient"] < 0.05
        assert ours["loss"] != true["loss"]
        assert ours["loss"] == pytest.approx(true["loss"], rel=0.01)
    monkeypatch.setattr("disen_ops.models.moments.TOLERANCE", 1e-6)
    with pytest.warns(RuntimeWarning, match="train with contrast_method=exact"):
        disen_ops.fit(FILMS, **settings, contrast_method="moments")
    with pytest.raises(ValueError, match="moments needs a temperature of 1 or more"):
        disen_ops.fit(FILMS, contrast_method="moments")


@pytest.mark.parametrize("data", [(FILMS,), (FILMS, BOOKS)], ids=["dccf", "disco"])
def test_bf16_trains_close_to_float32(data):
    settings = {"epochs": 1, "batch_size": 256, "batches_per_epoch": 4, "dim": 16}
    plain, cast = (disen_ops.fit(*data, **settings, precision=p) for p in ("fp32", "bf16"))
    assert cast.history[0]["loss"] == pytest.approx(plain.history[0]["loss"], rel=0.01)
    assert cast.history[0]["loss"] != plain.history[0]["loss"]
    assert {p.dtype for p in cast.model.parameters()} == {torch.float32}
