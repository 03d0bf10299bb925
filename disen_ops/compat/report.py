"""What ran on our kernels, and which lines of the script took the rest of the time."""

from __future__ import annotations

import linecache
import os
import site
import sys
import sysconfig
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import FrameType
from typing import ClassVar

_INTERVAL = 0.02
_LINES = 8
_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen ",
    "<string>",
    "<eval_with_key>",
)
_OURS = ("disen_ops", "torch")
_LAUNCHER = str(Path(__file__).with_name("__main__.py"))


def count(call: str, *, sped_up: bool = True) -> None:
    """Notes a call for the report, if one is being kept."""
    if (report := Report.active) is not None:
        (report.sped_up if sped_up else report.passed_on)[call] += 1
        frame: FrameType | None = sys._getframe()
        while frame and _package(frame) in _OURS:
            frame = frame.f_back
        if frame and _package(frame) not in sys.stdlib_module_names:
            report.callers.add(_package(frame))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Report:
    """Samples the stack of the thread that made it. A signal would disturb the script's own."""

    active: ClassVar[Report | None] = None

    def __init__(self) -> None:
        self.sped_up: Counter[str] = Counter()
        self.passed_on: Counter[str] = Counter()
        self.callers: set[str] = set()
        """Packages that made those calls. They count as the script even if they are installed."""
        self._seconds: defaultdict[tuple[str, int], float] = defaultdict(float)
        self._in_ours = 0.0
        self._stopped = threading.Event()
        self._sampler = threading.Thread(
            target=self._sample, args=(threading.get_ident(),), name="disen_ops report", daemon=True
        )
        self._sampler.start()
        Report.active = self

    def stop(self) -> None:
        Report.active = None
        self._stopped.set()
        self._sampler.join()

    def _sample(self, thread: int) -> None:
        last = time.perf_counter()
        while not self._stopped.wait(_INTERVAL):
            before, last = last, time.perf_counter()
            self._charge(sys._current_frames().get(thread), last - before)

    def _charge(self, frame: FrameType | None, seconds: float) -> None:
        """Time goes to the innermost line of the script. A notebook at rest has none."""
        in_ours = False
        while frame:
            package, file = _package(frame), frame.f_code.co_filename
            if package == "disen_ops":  # a wrapper that has passed its call to torch is not ours
                in_ours |= frame.f_code.co_name != "diverted"
            elif file == _LAUNCHER:
                return
            elif package != "torch" and (
                package in self.callers or not file.startswith(_INSTALLED)
            ):
                if in_ours:
                    self._in_ours += seconds
                else:
                    self._seconds[file, frame.f_lineno or 0] += seconds
                return
            frame = frame.f_back

    def __str__(self) -> str:
        seconds = sorted(self._seconds.copy().items(), key=lambda entry: -entry[1])
        rest = sum(spent for _, spent in seconds)
        lines = [f"disen_ops: {self._in_ours:.1f} s in our code, {rest:.1f} s in the script's"]
        lines.append(f"Sped up: {_listed(self.sped_up) or 'nothing'}")
        if self.passed_on:
            lines.append(f"Left as they were: {_listed(self.passed_on)}")
        if seconds:
            lines.append("Most of the remaining time:")
        for (file, number), spent in seconds[:_LINES]:
            path, text = Path(file), linecache.getline(file, number).strip()
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            lines.append(f"{spent / rest:5.0%} {spent:7.1f} s  {path}:{number}  {text[:70]}")
        return "\n".join(lines)


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{name} ({n:,} call{'s' * (n != 1)})" for name, n in calls.most_common())
