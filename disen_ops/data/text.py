"""Files as text."""

from pathlib import Path

from disen_ops.data.split import DataError


def decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        import charset_normalizer  # slow to load, and seldom needed

        if (match := charset_normalizer.from_bytes(raw).best()) is None:
            raise DataError(f"cannot read {path}: it is not text") from None
        return str(match)


def read_lines(path: Path) -> list[str]:
    """The lines of a file that are not blank, trimmed."""
    lines = decode(Path(path).read_bytes(), path).splitlines()
    return [line.strip() for line in lines if line.strip()]
