"""Which files a path stands for: itself, a folder's parts, a table's pieces, or a pattern."""

import glob
import re
from pathlib import Path

from disen_ops.common.errors import DataError

_STEMS = {
    "train": "train|trn|training",
    "valid": "valid|val|validation|validate|dev",
    "test": "test|tst|testing",
}
_PACKED = r"(\.(gz|bz2|xz|zst|lz4|zip))?"
_TABLE = rf"\.(csv|tsv|parquet|pq|feather|arrow|jsonl?|ndjson|inter|xlsx|dat|rating){_PACKED}"
_ENDINGS = _TABLE, r"_?(mat)?\.(pkl|pickle)", r"_index\.pkl", rf"\.txt{_PACKED}"  # by preference


def matching(pattern: str) -> list[Path]:
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207, as it may be absolute
    return [path for path in map(Path, names) if path.is_file() and path.name[0] != "_"]


def files_of(path: Path) -> list[Path]:
    """The files that hold one table."""
    if path.is_dir():
        return _pieces(path)
    return [path] if path.exists() or str(path) == "-" else matching(str(path))


def partition_keys(folder: Path, files: list[Path]) -> dict[str, str]:
    """The columns that Hive keeps in the names of subfolders, each with one such name."""
    names = files[0].relative_to(folder).parts[:-1] if folder.is_dir() else ()
    return {name.partition("=")[0]: name for name in names if "=" in name}


def part_files(folder: Path) -> dict[str, list[Path]]:
    """The files of each part that a folder has. One like the training file is preferred."""
    files, found = sorted(folder.iterdir()), {}
    endings = [*_ENDINGS, "", rf"-\d+-of-\d+.*{_TABLE}"]
    for part, stems in _STEMS.items():
        starts = f"({stems})", rf"([^.].*[._-])?({stems})([._-]?(data|set))?"
        for start, ending in ((start, ending) for start in starts for ending in endings):
            matches = [f for f in files if re.fullmatch(start + ending, f.name, re.IGNORECASE)]
            if len(matches) > 1 and "-of-" not in ending:
                names = " and ".join(file.name for file in matches)
                raise DataError(f"{folder} has more than one {part} file, {names}; keep one")
            if matches:
                found[part] = [p for m in matches for p in files_of(m)]
                endings.sort(key=lambda other: other != ending)
                break
    return found


def unread_files(folder: Path, parts: dict[str, list[Path]]) -> list[str]:
    """Files that are named for a part which was not found."""
    stems = "|".join(stems for part, stems in _STEMS.items() if part not in parts) or "(?!)"
    return [
        f.name for f in sorted(folder.iterdir()) if re.search(f"(^|[._-])({stems})", f.name.lower())
    ]


def _pieces(folder: Path) -> list[Path]:
    """The files of one table, as Spark and its like write them."""
    if (folder / "_delta_log").exists():
        raise DataError(
            f"{folder} is a Delta table, which keeps deleted rows; export it as Parquet"
        )
    files = [path for path in sorted(folder.iterdir()) if path.name[0] not in "._"]
    if files and all(path.is_dir() and "=" in path.name for path in files):
        return [piece for path in files for piece in _pieces(path)]
    if inter := [path for path in files if path.suffix == ".inter"]:
        files = inter
    is_one = len(files) == 1 and re.search(f"{_TABLE}$", files[0].name)
    if not files or not (is_one or all(re.search(r"^part[-.]|\.parquet$", f.name) for f in files)):
        raise DataError(
            f"{folder} has no training file, such as train.csv, train.txt or trn_mat.pkl, and is"
            " not one table in parts; give one of its files, or a pattern such as '*.csv'"
        )
    return files
