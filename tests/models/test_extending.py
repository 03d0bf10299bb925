"""A model of one's own: the manual's SimGCL, from a file outside the checkout."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch

import disen_ops
from disen_ops.common.errors import RunError
from disen_ops.models import DCCFConfig, LightGCN, LightGCNConfig, Model
from tests.processes import finished, torchrun
from tests.samples import FILMS, assert_same_bits

ROOT = Path(__file__).parents[2]
SOURCE = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
SMALL = ["--set=dim=16", "--set=batch_size=512", "--set=learning_rate=0.02"]


@pytest.fixture
def simgcl(tmp_path):
    (tmp_path / "simgcl.py").write_text(SOURCE)
    yield "simgcl:SimGCL"
    sys.modules.pop("simgcl", None)


def test_one_line_gives_it_the_default_recipe():
    names = {"__name__": __name__}
    exec(SOURCE.replace("SimGCLConfig(Config)", "SimGCLConfig(RecipeConfig)"), names)
    run = disen_ops.fit(FILMS, model=names["SimGCL"], dim=16, epochs=2)
    assert set(run.history[0]["loss"]) == {"softmax", "contrastive"}
    own, popular = (run.evaluate(using=name)["recall@20"] for name in ("model", "popularity"))
    assert own > popular


def test_trains_resumes_recommends_and_reports(cli, simgcl):
    train = ["train", simgcl, "films.csv", *SMALL, "--out"]
    assert cli(*train, "whole", "--epochs=6")[0] == cli(*train, "run", "--epochs=2")[0] == 0
    assert cli(*train, "run", "--epochs=6", "--resume")[0] == 0
    assert_same_bits(*(disen_ops.load(run, model=simgcl) for run in ("run", "whole")))
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["test"]["recall@20"] > metrics["baselines"]["popularity"]["test"]["recall@20"]

    del sys.modules["simgcl"]
    _, out, err = cli("recommend", "run", "--user", "108", "--using", "model")
    assert (out.count("\n108,"), "scored by SimGCL" in err) == (10, True)
    assert "SimGCL on films" in Path(cli("report", "run")[1].strip()).read_text("utf-8")
    with pytest.raises(RunError, match="never imports code; give it with model="):
        _ = disen_ops.load("run").model
    with pytest.raises(RunError, match="never imports code"):
        disen_ops.fit("films.csv", out="run", resume=True)
    with pytest.raises(RunError, match="model is simgcl:SimGCL, not dccf"):
        disen_ops.load("run", model="dccf")
    assert "simgcl" not in sys.modules


@pytest.mark.long
def test_runs_under_torchrun(tmp_path, simgcl):
    FILMS.to_csv(data := tmp_path / "films.csv", index=False)
    model, run = f"{tmp_path}/simgcl.py:SimGCL", tmp_path / "run"
    finished(torchrun(2, "disen_ops", "train", model, data, "--out", run, "--epochs=2", *SMALL))
    two = disen_ops.load(run)
    one = disen_ops.fit(data, model=model, config=two.description["config"], compare=False)
    assert (run / "checkpoint-1.safetensors").exists()
    for found, record in zip(two.history, one.history, strict=True):  # from other draws
        assert found["loss"]["bpr"] == pytest.approx(record["loss"]["bpr"], rel=0.05)
        # An item that both ranks draw is a negative twice, which adds at most 0.2 log 2.
        assert 0 < found["loss"]["contrastive"] - record["loss"]["contrastive"] < 0.2 * 0.7 + 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextConfig(LightGCNConfig):
    note: str = "plain"
    mode: Literal["1", "true"] = "1"
    shift: float = -1.0
    limit: int | None = None


class Noted(LightGCN):
    config_class = TextConfig

    def diagnostics(self, batches):
        return {"draw": torch.rand(())}


def test_a_config_with_text_and_postponed_annotations(tmp_path):
    changes = {"note": "007", "mode": "true", "shift": "-2", "limit": "3", "epochs": 1}
    run = disen_ops.fit(FILMS, model=Noted, config=changes, compare=False, out=tmp_path)
    config = disen_ops.load(tmp_path, model=Noted).model.config
    assert (config.note, config.mode, config.shift, config.limit) == ("007", "true", -2, 3)
    assert config.updated({"limit": "none"}).limit is None
    assert (run.metrics["baselines"], run.metrics["selection"][0]["serves"]) == ({}, "model")
    again = disen_ops.fit(FILMS, model=Noted, config=config, compare=False)
    assert again.history[0]["draw"] == run.history[0]["draw"]  # the global generator is seeded


class Unfinished(Model):
    def loss(self):
        return {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": torch.nn.Linear}, "subclass of disen_ops.models.Model"),
        ({"model": Unfinished}, "must define embeddings"),
        ({"model": "nowhere:Thing"}, "cannot import the model"),
        ({"model": Noted, "config": DCCFConfig()}, "config must be a TextConfig"),
        ({"model": Noted, "note": 3}, "note must be text"),
        ({"config": {"dim": 4}, "dim": 8}, "dim is given twice"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        disen_ops.fit(FILMS, **arguments)


def test_nothing_outside_the_models_knows_one():
    named = re.compile(
        r"""(==|in|\{) ?["'](dccf|disco|lightgcn)["']|\bimport .*\b(DCCF|DisCo|LightGCN)"""
    )
    files = [f for f in (ROOT / "disen_ops").rglob("*.py") if "models" not in f.parts]
    assert [file.name for file in files if named.search(file.read_text())] == ["migrations.py"]
