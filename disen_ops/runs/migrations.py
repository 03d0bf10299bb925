"""What runs of earlier formats leave unsaid. docs/runs.md has the formats."""

import contextlib
import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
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
_LATER_SETTINGS = {"disco": {"decoder_noise": 0.0}}  # as version 1 trained before it had them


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
    return description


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


def implied_outputs(folder: Path) -> list[Path]:
    """The report and the export that version 1 wrote into a run's folder, with no record."""
    if not implied_manifest(folder) or (folder / "checksums.json").exists():
        return []
    starts = {"csv": b"id,d0", "npz": b"PK"}
    found = [
        path
        for table in ("users", "items", "decoded_users")
        for side in ("", "a_", "b_")
        for suffix, start in starts.items()
        if _begins(path := folder / "embeddings" / f"{side}{table}.{suffix}", start)
    ]
    with contextlib.suppress(OSError, ValueError, KeyError):
        fingerprint = json.loads((folder / "run.json").read_bytes())["data"]["fingerprint"]
        if f"<p>Fingerprint {fingerprint};".encode() in (folder / "report.html").read_bytes():
            found.append(folder / "report.html")
    return found
