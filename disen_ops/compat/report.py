"""What ran on our kernels, what could not, and what to change next."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import ClassVar, Self

from disen_ops.compat.lines import Line, Script
from disen_ops.compat.profile import Profile

_LINES = 8
_HOT = 0.1
"""The share of the time from which a Python loop is worth its recipe."""
_RECIPES = {
    "sampling": "disen_ops.compat.sample_triples or sample_negatives draws an epoch in one call",
    "evaluation": "disen_ops.compat.ranking_metrics ranks and scores all users in one call",
}


def count(call: str, *, sped_up: bool = True) -> None:
    """Notes a call for the report, if one is being kept."""
    if (report := Report.active) is not None:
        (report.sped_up if sped_up else report.passed_on)[call] += 1
        report.script.add_caller()


def current_line() -> Line | None:
    """The innermost line of the script."""
    return None if Report.active is None else Report.active.script.current_line()


def note_fused(op: str) -> None:
    """Notes that a deferred tensor ended in a fused op."""
    count(op)
    if (report := Report.active) is not None:
        report.fused[current_line(), op] += 1


def note_computed(origin: Line | None, cause: str) -> None:
    """Notes that a tensor which was deferred at `origin` had to be computed after all."""
    if (report := Report.active) is not None:
        report.computed[current_line(), cause, origin] += 1


class Report:
    """Is kept for the length of a `with` block."""

    active: ClassVar[Report | None] = None

    def __init__(self) -> None:
        self.sped_up: Counter[str] = Counter()
        self.passed_on: Counter[str] = Counter()
        self.fused: Counter[tuple[Line | None, str]] = Counter()
        self.computed: Counter[tuple[Line | None, str, Line | None]] = Counter()
        self.script = Script()
        self.profile = Profile(self.script)
        self._folder = str(Path.cwd())  # now, as the script may remove it

    def __enter__(self) -> Self:
        Report.active = self
        return self

    def __exit__(self, *_: object) -> None:
        Report.active = None
        self.profile.stop()

    def __str__(self) -> str:
        seconds = sorted(self.profile.lines().items(), key=lambda entry: -entry[1])
        total, start_up = sum(spent for _, spent in seconds), self.profile.start_up
        lines = [f"disen_ops: {total:.1f} s, after {start_up:.1f} s of start-up"]
        lines.append(f"Sped up: {_listed(self.sped_up) or 'nothing'}")
        if self.passed_on:
            lines.append(f"Left as they were: {_listed(self.passed_on)}")
        for (line, op), _ in self.fused.most_common(_LINES):
            lines.append(f"Fused into {op} at {self._quoted(line)}")
        for (line, cause, origin), _ in self.computed.most_common(_LINES):
            source = "" if origin in (line, None) else f" (deferred at {self._place(origin)})"
            lines.append(f"Computed in full for `{cause}`{source} at {self._quoted(line)}")
        if total:
            lines.append("Most of the time, with each line's part of the backward pass:")
            for line, spent in seconds[:_LINES]:
                lines.append(f"{spent / total:5.0%} {spent:7.1f} s  {self._quoted(line)}")
        for (kind, name), spent in self.profile.loops.copy().items():
            if spent >= _HOT * total:
                lines.append(f"{spent:.1f} s went to {kind} in {name}: {_RECIPES[kind]}")
        return "\n".join(lines)

    def _place(self, line: Line | None) -> str:
        return "a line outside the script" if line is None else line.place(self._folder)

    def _quoted(self, line: Line | None) -> str:
        return self._place(line) + ("" if line is None else f"  {line.text()[:70]}")


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{name} ({n:,} call{'s' * (n != 1)})" for name, n in calls.most_common())
