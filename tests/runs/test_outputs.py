"""Reports and exports are renewed without asking, and nothing of the user's is lost."""

import json

import pytest

import disen_ops
from disen_ops.common import files as whole
from disen_ops.common.errors import RunError
from disen_ops.runs import outputs
from tests.runs.folders import NEWS, files

pytestmark = pytest.mark.filterwarnings("ignore:these are kept")
MADE = ["embeddings/items.csv", "embeddings/users.csv", "report.html"]


@pytest.fixture(autouse=True)
def quick_report(monkeypatch):
    monkeypatch.setattr("disen_ops.report.page.render", lambda run, *_: f"<p>{run.metrics}</p>\n")


def update(run, user="newcomer"):
    return disen_ops.load(run).update(NEWS.assign(user=user), run, overwrite=True)


def export(loaded, folder, names=("users.csv",), overwrite=False):
    writers = {name: whole.text(f"{name} of {loaded.metrics}") for name in names}
    return outputs.write_export(loaded, folder, writers, {"scorer": "dccf"}, overwrite=overwrite)


def test_a_nightly_job_loses_nothing_and_needs_no_further_flag(cli, run):
    assert cli("export", "run")[0] == cli("report", "run")[0] == 0
    for night in ("monday", "tuesday"):
        before = {name: files(run)[name] for name in MADE}
        NEWS.assign(user=night).to_csv("news.csv", index=False)
        status, _, said = cli("update", "run", "news.csv", "--out", "run", "--overwrite")
        named = ", ".join(str(run / name) for name in MADE)
        assert status == 0
        assert f"these are kept, but are now out of date: {named}" in said.splitlines()
        assert files(run).items() > before.items()
        assert cli("export", "run")[0] == cli("report", "run")[0] == 0
        assert all(files(run)[name] != before[name] for name in MADE)


@pytest.mark.parametrize("name", ["embeddings/items.csv", "embeddings/about.json", "report.html"])
def test_an_edited_file_is_replaced_only_when_asked(cli, run, name):
    command = "report" if name == "report.html" else "export"
    assert cli(command, "run")[0] == 0
    edited = (run / name).read_bytes().replace(b"<p>", b"<p>mine").replace(b"id,", b"mine,")
    (run / name).write_bytes(edited.replace(b'"files"', b'"note": "mine", "files"'))
    update(run)
    before = files(run)
    assert "exists; replace it with --overwrite" in cli(command, "run")[0]
    assert files(run) == before
    assert cli(command, "run", "--overwrite")[0] == cli(command, "run")[0] == 0


def test_other_files_are_kept(cli, run, tmp_path):
    assert "part of a run" in cli("report", "run", "--out", "run/run.json", "--overwrite")[0]
    assert cli("report", "run", "--out", "page.html")[0] == cli("report", "run")[0] == 0
    (run / "copy.html").write_bytes((run / "report.html").read_bytes())
    (run / "mine.html").write_text("mine")
    for name in ("page.html", "run/copy.html", "run/mine.html"):
        assert "exists; replace it" in cli("report", "run", "--out", name)[0]
    assert cli("export", "run", "--out", "tables")[0] == 0
    assert "exists; replace it" in cli("export", "run", "--out", "tables")[0]
    (tmp_path / "about.json").write_text('{"title": "mine"}')
    assert "never replaced" in cli("export", "run", "--out", ".", "--overwrite")[0]


def test_what_is_out_of_date_is_named_until_it_is_renewed(run):
    loaded, folder = disen_ops.load(run), run / "embeddings"
    export(loaded, folder, ["users.csv", "users.npz"])
    outputs.write_report(loaded, run / "report.html", "<p>", overwrite=False)
    assert outputs.out_of_date(loaded, run) == []
    newer = update(run)
    with pytest.warns(
        UserWarning, match=r"out of date: .*users\.csv, .*users\.npz, .*report\.html"
    ):
        outputs.warn_of_out_of_date(newer, run)
    export(newer, folder)
    outputs.write_report(newer, run / "report.html", "<p>", overwrite=False)
    assert outputs.out_of_date(disen_ops.load(run), run) == [folder / "users.npz"]
    export(newer, folder, ["users.npz"])
    assert outputs.out_of_date(newer, run) == []
    about = json.loads((folder / "about.json").read_text())
    assert about["scorer"] == "dccf"
    assert about["files"] == {path.name: whole.checksum(path) for path in folder.glob("users.*")}


def test_the_outputs_of_version_0_1_are_renewed_too(run):
    for name in ("report.html", "users.csv"):
        (run / name).write_text("old")
    made = {whole.checksum(run / "report.html"): whole.checksum(run / "model.safetensors")}
    (run / ".run-outputs.json").write_text(json.dumps({"report.html": made, "users.csv": made}))
    (run / "users.csv").write_text("edited")
    assert outputs.out_of_date(disen_ops.load(run), run) == []
    newer = update(run)
    assert outputs.out_of_date(newer, run) == [run / "report.html"]
    outputs.write_report(newer, run / "report.html", "<p>", overwrite=False)
    with pytest.raises(RunError, match=r"users\.csv exists"):
        export(newer, run)
    assert outputs.out_of_date(newer, run) == []


def test_saving_over_a_run_names_its_old_outputs(run):
    loaded = disen_ops.load(run)
    export(loaded, run / "embeddings")
    newer = loaded.update(NEWS)
    with pytest.warns(UserWarning, match=r"out of date: .*users\.csv$"):
        newer.save(run, overwrite=True)
