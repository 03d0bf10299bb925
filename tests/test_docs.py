"""The documentation's code runs."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import migration
from benchmarks.race import OURS
from tests.parity import random_graph
from tests.samples import FILMS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("topic", migration.TOPICS)
def test_migration_keeps_results_and_gradients(topic):
    interactions = migration.snippets()["interactions_to_graph"](
        random_graph("uniform", 40, 20).to_scipy()
    )
    calls = migration.pairs(interactions, rows=30)[topic]
    torch.testing.assert_close(calls[OURS](), calls["before"](), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/ops.md",
        "docs/models.md",
        "docs/runs.md",
        "docs/extending.md",
        "docs/graph.md",
        "docs/serving.md",
        "docs/timed.md",
        "docs/training.md",
        "docs/backends.md",
        "docs/migration.md",
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILMS.replace({"user3": "ann", "film2/intent2": "tea"}).to_csv("events.csv", index=False)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
