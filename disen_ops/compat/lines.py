"""Finds the script's own lines in a stack."""

import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages())),
    str(Path(__file__).with_name("__main__.py")),
    "<frozen ",
    "<string>",
    "<eval_with_key>",
)
LIBRARIES = "disen_ops", "torch"


class Line(NamedTuple):
    file: str
    number: int

    def place(self, folder: str) -> str:
        """As `file:number`, from `folder`, or for an installed package from its name."""
        file = self.file.rpartition(f"site-packages{os.sep}")[2]
        return f"{file.removeprefix(folder + os.sep)}:{self.number}"

    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno or 0)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


class Script:
    """The code that is not installed, and the installed packages that call what we speed up."""

    def __init__(self) -> None:
        self._packages: set[str] = set()

    def add_caller(self) -> None:
        packages = map(package_of, outwards(sys._getframe()))
        caller = next((name for name in packages if name not in LIBRARIES), "__main__")
        if caller != "__main__" and caller not in sys.stdlib_module_names:
            self._packages.add(caller)

    def has(self, frame: FrameType) -> bool:
        package = package_of(frame)
        is_installed = frame.f_code.co_filename.startswith(_INSTALLED)
        return package not in LIBRARIES and (package in self._packages or not is_installed)

    def current_line(self) -> Line | None:
        return next((line_of(f) for f in outwards(sys._getframe()) if self.has(f)), None)
