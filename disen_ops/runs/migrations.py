"""What runs of earlier formats leave unsaid. docs/runs.md has the formats."""

import contextlib
import json
import math
import re
from pathlib import Path
from typing import Any

FORMAT_VERSION = 4
_FILES_OF_1 = (
    "run.json",
    "data.json",
    "data.safetensors",
    "checkpoint.safetensors",
    "log.jsonl",
    "model.safetensors",
    "metrics.json",
)
FILES = (
    *_FILES_OF_1,
    "embeddings.safetensors",
    "neighbours.safetensors",
    "learned.json",
    "learned.safetensors",
    "measured.safetensors",
)
SHARD = re.compile(r"checkpoint-[0-9]+\.safetensors")
"""The name of the rest of a checkpoint that several ranks wrote."""
_LATER_SETTINGS = {"disco": {"decoder_noise": 0.0}}  # as version 1 trained before it had them
_BLEND_FOR_1 = {
    "walk_weight": 9.0,
    "popularity_weight": 0.15,
    "sharpness": 1.5,
    "likeness": 4.0,
    "migrated": True,
}


def upgraded(description: dict[str, Any], version: int) -> dict[str, Any]:
    """The content of run.json, in today's format."""
    if version == 1:
        description["config"] = (
            _LATER_SETTINGS.get(description["model"], {}) | description["config"]
        )
        options = {"split": "random", "dislikes": "keep"} | description["data_options"]
        if options["split"] == "leave-one-out":  # it recorded shares that it did not apply
            options = {name: value for name, value in options.items() if "_share" not in name}
        description["data_options"] = options
        description["backends"] = {}
    description.setdefault("split_seed", description["seed"])
    return description


def upgraded_metrics(metrics: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """The content of metrics.json. That of format 1 may since have been saved in a later one."""
    for chosen in metrics["selection"]:
        if "walk" in chosen and "sharpness" not in chosen:  # its weight meant something else
            chosen |= _BLEND_FOR_1
    if "learned" not in metrics:
        config, data = description["config"], description["data"]
        edges = max(domain["train"] for domain in data.get("domains", [data]))
        batches = config["batches_per_epoch"] or math.ceil(edges / config["batch_size"])
        steps = metrics["best_epoch"] * batches
        metrics["learned"] = {"steps": steps, "before_test": [], "after_test": [], "updates": []}
    return metrics


def upgraded_key(key: str) -> str:
    """A tensor's name in a model's state. Format 2 had other names for the objectives."""
    key = re.sub(r"\bshared_edges(?=\.popularity$)", "decoded_objective", key)
    return re.sub(r"\bedges(?=\.popularity$)", "objective", key)


def _begins(path: Path, start: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def implied_manifest(folder: Path) -> dict[str, str | None]:
    """Version 1 has no manifest, so its files are known by their names and first bytes."""
    try:
        if json.loads((folder / "run.json").read_bytes())["format_version"] != 1:
            return {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {
        name: None
        for name in _FILES_OF_1
        if (folder / name).exists()
        and (name != "data.json" or _begins(folder / name, b'[{"name": '))
    }
