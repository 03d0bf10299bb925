"""Bytes as blocks of UTF-8 lines. A source is read once, so a pipe serves as well as a file."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from disen_ops.common.errors import DataError, Option

BLOCK = 1 << 21
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


class Text:
    """Iterates over blocks of whole lines, each of which ends in a line feed."""

    def __init__(
        self, file: IO[bytes], where: str, encoding: str | None = None, earlier: str | None = None
    ) -> None:
        """`earlier` is the encoding that rows of the same table were found to have."""
        self.earlier = earlier
        self.file, self.where, self.is_given = file, where, encoding is not None
        self.encoding = encoding and codecs.lookup(encoding).name
        """None while there has been only ASCII."""
        self.decoder: codecs.IncrementalDecoder | None = None

    def __iter__(self) -> Iterator[bytes]:
        while raw := self.file.read(BLOCK):
            block = self._decoded(raw + self.file.readline()).removeprefix(codecs.BOM_UTF8)
            # In UTF-16, or with carriage returns alone, that may not have been a line's end.
            while not block.endswith(b"\n") and (raw := self.file.readline(BLOCK)):
                block += self._decoded(raw)
                if not block.endswith(b"\n"):
                    block += self._decoded(self.file.read(1))
            if b"\r" in block and b"\r" in (block := block.replace(b"\r\n", b"\n")):
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield block if block.endswith(b"\n") else block + b"\n"
        if self.decoder and self.decoder.getstate()[0]:
            raise DataError(f"{self.where} ends in the middle of a letter; it is cut short")

    def _decoded(self, raw: bytes) -> bytes:
        if self.encoding in (None, "utf-8", "cp1252") and raw.isascii():
            return raw
        self.encoding = self.encoding or self._recognised(raw)
        if self.decoder is None:
            errors = "replace" if self.is_given else "strict"  # the ids are checked later
            self.decoder = codecs.getincrementaldecoder(self.encoding)(errors)
        if self.encoding == "cp1252" and not self.is_given and _UTF8_LETTER.search(raw):
            raise self._question(raw, "utf-8")
        try:
            text = self.decoder.decode(raw)
        except UnicodeError:
            raise self._question(raw, self.encoding) from None
        return raw if self.encoding == "utf-8" and not self.is_given else text.encode()

    def _recognised(self, raw: bytes) -> str:
        try:
            raw.decode()
        except UnicodeDecodeError:
            if self.earlier == "cp1252" and b"\0" not in raw:  # a few rows are too few to tell
                return self.earlier
            even = raw[: len(raw) // 2 * 2]  # a line feed in UTF-16 is two bytes
            match = from_bytes(even, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
            if match is None:
                raise self._question(raw, "utf-8") from None
            return codecs.lookup(match.encoding).name
        return "utf-8"

    def _question(self, raw: bytes, encoding: str) -> DataError:
        text = raw.decode(encoding, "replace")
        place = max(text.find("\ufffd"), 0)
        return DataError(
            f"{self.where} is not wholly UTF-8, UTF-16 or cp1252, near"
            f" {text[max(place - 20, 0) : place + 20]!r}; name its encoding with ",
            Option("encoding"),
        )


def read_lines(path: Path) -> list[str]:
    """The lines of a file that are not blank, trimmed."""
    with path.open("rb") as file:
        lines = b"".join(Text(file, str(path))).decode().split("\n")
    return [line.strip() for line in lines if line.strip()]
