"""The published splits by name: downloaded from a pinned commit, checked, and cached."""

import functools
import hashlib
import http.client
import json
import os
import urllib.request
from importlib import resources
from pathlib import Path
from typing import Any

import platformdirs

from disen_ops.common.errors import DataError
from disen_ops.common.files import replacing

_HOST = "https://raw.githubusercontent.com"


@functools.cache
def sources() -> dict[str, Any]:
    """For each name: its GitHub repository, commit, and the git blob hash of each file."""
    return dict(json.loads(resources.files(__package__).joinpath("published.json").read_bytes()))


def blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def fetch(name: str) -> Path:
    """The cached folder of a data set; for two domains, the folder of the first."""
    source = sources()[name]
    user_cache = platformdirs.user_cache_path("disen_ops", appauthor=False)
    cache = Path(os.environ.get("DISEN_OPS_CACHE") or user_cache) / name
    host = os.environ.get("DISEN_OPS_MIRROR", _HOST).rstrip("/")
    files = {path: cache.joinpath(*path.split("/")[-2:]) for path in source["blobs"]}
    for path, file in files.items():
        expected = source["blobs"][path]
        if file.is_file() and blob_hash(file.read_bytes()) == expected:
            continue
        url = f"{host}/{source['repository']}/{source['commit']}/{path}"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise DataError(f"cannot download {url} ({error}); you can save it as {file}") from None
        if blob_hash(content) != expected:
            raise DataError(f"{url} is not the published file: its git hash should be {expected}")
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as temporary:
            temporary.write_bytes(content)
    return next(iter(files.values())).parent
