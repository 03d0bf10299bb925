"""What the commands print."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table

from disen_ops.cli.host import managing_memory
from disen_ops.data.summary import describe
from disen_ops.evaluation.comparison import tabulated, with_repeats
from disen_ops.evaluation.statistics import FEWEST_USERS
from disen_ops.training.run import Record, diagnostics


def console(*, stderr: bool = False) -> Console:
    """Markup is off: ids and file names are the user's text."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def show_results(model: str, metrics: dict[str, Any]) -> None:
    """Popularity, the walk, the model and the blend, for each domain."""
    for chosen, (part, rows) in zip(metrics["selection"], tabulated(model, metrics), strict=True):
        if part:
            _show_table(f"{chosen['domain']}: {part}", rows)
            _show_choice("recommend", model, chosen, part, has_rivals=len(rows) > 1)
        else:
            console().print(f"{chosen['domain']}: nothing was held out, so there are no metrics")
    if again := with_repeats(metrics):
        (chosen,), ((part, rows),) = again["selection"], tabulated(model, again)
        console().print(f"{chosen['share']:.0%} of what known users had next, they had had before")
        _show_table(f"{chosen['domain']}: {part}, with repeats", rows)
        _show_choice("recommend --repeats", model, chosen, part, has_rivals=True)
    if (learned := metrics["learned"])["before_test"]:
        console().print("the rows set aside for validation were learned before the test")
    if learned["after_test"]:
        console().print(f"the run then learned from all {learned['interactions']:,} interactions")


def _show_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    names = [name for name in next(iter(rows.values())) if not name.startswith("no_twins_ndcg")]
    table = Table("", *names, title=title, title_justify="left")
    for method, figures in rows.items():
        table.add_row(method, *(f"{figures[name]:.4f}" for name in names))
    console().print(table)


def _show_choice(
    command: str, model: str, chosen: dict[str, Any], part: str, *, has_rivals: bool
) -> None:
    if (users := chosen[f"{part}_users"]) < FEWEST_USERS:
        console().print(f"with {users} held-out user{'s' * (users > 1)}, that is too few to tell")
    names = {"model": model, "blend": "the blend", "walk": "the walk"}
    is_chosen = has_rivals and chosen.get("valid_users", 0) >= FEWEST_USERS
    why = ", chosen on validation" if "weights" in chosen else ", which validated best"
    served = names.get(chosen["serves"], chosen["serves"])
    console().print(f"{command} will use {served}" + why * is_chosen)


class TrainingDisplay:
    """A progress bar, and with `log` a line for each epoch."""

    def __init__(self, *, log: bool = True, quiet: bool = False) -> None:
        self.log, self.console = log, console(stderr=True)
        self.console.quiet = quiet
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self.bar = Bar(
            *columns,
            console=self.console,
            transient=True,
            refresh_per_second=2,
            disable=not self.console.is_terminal,
        )

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self.bar, managing_memory():
            yield

    def start(self, description: dict[str, Any], done: int, steps: int) -> None:
        self.console.print("\n".join(describe(description["data"])), soft_wrap=True)
        if self.log:
            self.console.print("each epoch's figures are those of the model alone")
        self.epochs = description["config"]["epochs"]
        self.task = self.bar.add_task(self._title(done), total=steps)

    def step(self) -> None:
        self.bar.advance(self.task)

    def __call__(self, record: Record) -> None:
        self.bar.update(self.task, completed=0, description=self._title(record["epoch"]))
        figures = {"loss": sum(record["loss"].values())}
        for name, value in record.get("valid", {}).items():
            if isinstance(value, dict):
                figures[f"valid {name} hr@10"] = value["hr@10"]
            elif name.endswith("@20"):
                figures[f"valid {name}"] = value
        figures |= diagnostics(record)
        if self.log:
            text = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            self.console.print(
                f"epoch {record['epoch']:3}  {text}  {record['seconds']:.1f} s", soft_wrap=True
            )

    def _title(self, done: int) -> str:
        return f"epoch {done + 1} of at most {self.epochs}"
