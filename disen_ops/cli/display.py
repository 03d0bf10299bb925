"""What the commands print."""

import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table

from disen_ops.api.fitting import Progress
from disen_ops.api.results import comparison
from disen_ops.training.trainer import Record, Trainer


def console(*, stderr: bool = False) -> Console:
    """Markup is off: ids and file names are the user's text."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def describe(summary: dict[str, Any]) -> list[str]:
    """What was read, from a split's summary."""
    if "domains" in summary:
        shared = "in both: {shared_users:,} users ({overlapping_training_users:,} train in both)"
        return [
            *(line for domain in summary["domains"] for line in describe(domain)),
            shared.format(**summary),
        ]
    protocol = summary["protocol"]
    lines = [
        "{name}: {users:,} users, {items:,} items, {interactions:,} interactions"
        " ({train:,} train, {valid:,} valid, {test:,} test)".format(**summary)
    ]
    if protocol.get("columns"):
        lines.append(
            "  columns: "
            + ", ".join(f"{role} = {name}" for role, name in protocol["columns"].items())
        )
    if protocol.get("dropped"):
        lines.append(
            "  dropped rows: " + ", ".join(f"{n:,} {why}" for why, n in protocol["dropped"].items())
        )
    if "validation" in protocol:
        lines.append(f"  validation: {protocol['validation']}")
    if summary["untrained_users"] or summary["untrained_items"]:
        lines.append(
            "  with no training edge: {untrained_users:,} users ({untrained_users_in_test:,} in"
            " test), {untrained_items:,} items ({untrained_items_in_test:,} in test)".format(
                **summary
            )
        )
    return lines


def show_results(model: str, metrics: dict[str, Any]) -> None:
    """Popularity, the walk, the model and the blend, for each domain."""
    for chosen, (part, rows) in zip(metrics["selection"], comparison(model, metrics), strict=True):
        if not part:
            console().print(f"{chosen['domain']}: nothing was held out, so there are no metrics")
            continue
        names = [name for name in rows[model] if not name.startswith("no_twins_ndcg")]
        table = Table("", *names, title=f"{chosen['domain']}: {part}", title_justify="left")
        for method, figures in rows.items():
            table.add_row(method, *(f"{figures[name]:.4f}" for name in names))
        console().print(table)
        serves = model if chosen["serves"] == "model" else f"the {chosen['serves']}"
        console().print(
            f"recommend will use {serves}" + ", which validated best" * ("valid" in metrics)
        )


class TrainingDisplay(Progress):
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

    def start(self, description: dict[str, Any], trainer: Trainer) -> None:
        self.console.print("\n".join(describe(description["data"])), soft_wrap=True)
        self.epochs = trainer.schedule.epochs
        self.task = self.bar.add_task(
            self._title(len(trainer.history)), total=trainer.task.steps_per_epoch
        )

    def step(self) -> None:
        self.bar.advance(self.task)

    def epoch(self, record: Record) -> None:
        self.bar.update(self.task, completed=0, description=self._title(record["epoch"]))
        figures = {"loss": sum(record["loss"].values())}
        for name, value in record.get("valid", {}).items():
            if isinstance(value, dict):
                figures[f"valid {name} hr@10"] = value["hr@10"]
            elif name.endswith("@20"):
                figures[f"valid {name}"] = value
        if "walk_diagonal" in record:
            figures["walk diagonal"] = record["walk_diagonal"]
        for name, error in record.get("moments_error", {}).items():
            figures[f"moments {name} error"] = error
        if self.log:
            text = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            self.console.print(
                f"epoch {record['epoch']:3}  {text}  {record['seconds']:.1f} s", soft_wrap=True
            )

    def _title(self, done: int) -> str:
        return f"epoch {done + 1} of at most {self.epochs}"
