"""What ran on our kernels, what could not, and what to change next."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import ClassVar, Self

from disen_ops.compat.lines import Script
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


class Report:
    """Is kept for the length of a `with` block."""

    active: ClassVar[Report | None] = None

    def __init__(self) -> None:
        self.sped_up: Counter[str] = Counter()
        self.passed_on: Counter[str] = Counter()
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
        if total:
            lines.append("Most of the time, with each line's part of the backward pass:")
            for line, spent in seconds[:_LINES]:
                place = line.place(self._folder)
                lines.append(f"{spent / total:5.0%} {spent:7.1f} s  {place}  {line.text()[:70]}")
        for (kind, name), spent in self.profile.loops.copy().items():
            if spent >= _HOT * total:
                lines.append(f"{spent:.1f} s went to {kind} in {name}: {_RECIPES[kind]}")
        return "\n".join(lines)


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{name} ({n:,} call{'s' * (n != 1)})" for name, n in calls.most_common())
