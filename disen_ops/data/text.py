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
