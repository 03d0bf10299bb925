"""`train` and `data`, which share the options for reading data."""

import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Train a model and write a run folder.", no_args_is_help=True, rich_markup_mode=None
)

Data = Annotated[str, Argument(help="A file, a folder of splits, or a data set's name.")]
Other = Annotated[str | None, Argument(help="A second domain. A CDRIB folder needs none.")]

_DATA_OPTIONS: dict[str, tuple[type, str]] = {
    "user_column": (str, "Its name, or its position from 1."),
    "item_column": (str, "Its name, or its position from 1."),
    "time_column": (str, "Used by the leave-one-out and time splits."),
    "rating_column": (str, "Used by --min-rating."),
    "time_format": (str, "For ambiguous dates, such as %d/%m/%Y."),
    "min_rating": (float, "Drop rows rated below this."),
    "min_user_interactions": (int, "A k-core filter. DisCo's paper uses 5."),
    "min_item_interactions": (int, "A k-core filter. DisCo's paper uses 10."),
    "split": (str, "random (the default), leave-one-out or time."),
    "valid_share": (float, "Default 0.1."),
    "test_share": (float, "Default 0.1."),
    "cold_share": (float, "Of the users in both domains. Default 0.2."),
}
_RUN_OPTIONS: dict[str, tuple[Any, Any, Any]] = {
    "out": (Path, Option(help="The run folder."), inspect.Parameter.empty),
    "epochs": (int | None, Option(help="The most epochs to train."), None),
    "seed": (int | None, Option(help="Default 0."), None),
    "preset": (str | None, Option(help="A named set of settings, such as paper."), None),
    "changes": (
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting."),
        None,
    ),
    "precision": (str | None, Option(help="fp32 (the default) or bf16."), None),
    "device": (str, Option(help="cpu or cuda."), "cpu"),
    "resume": (bool, Option("--resume", help="Continue the run in --out."), False),
    "overwrite": (bool, Option("--overwrite", help="Replace the run in --out."), False),
}


def _with_options(*, run: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Spells a command's `**options` out for typer. Only those that are given reach it."""
    shared = {
        name: (kind | None, Option(help=text), None) for name, (kind, text) in _DATA_OPTIONS.items()
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value is not None})

        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=default,
                annotation=Annotated[kind, option],
            )
            for name, (kind, option, default) in ((_RUN_OPTIONS if run else {}) | shared).items()
        ]
        parameters = [*inspect.signature(command).parameters.values()][:-1] + added
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _train(
    model: str, *sources: str | None, changes: list[str] | None = None, **options: Any
) -> None:
    from disen_ops.api import ranks
    from disen_ops.api.tasks import TASKS

    config = TASKS[model].config_class
    for change in changes or ():
        name, equals, value = change.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {change!r}")
        if name not in {field.name for field in dataclasses.fields(config)}:
            config().updated({name: value})  # raises, with the names that there are
        options[name] = value
    if not ranks.launched():
        return _fit(model, sources, options)
    with ranks.joined(options.pop("device")) as device:
        _fit(model, sources, options | {"device": device, "rank": int(os.environ["RANK"])})


def _fit(model: str, sources: tuple[str | None, ...], options: dict[str, Any]) -> None:
    from disen_ops.api.fitting import fit
    from disen_ops.cli.display import TrainingDisplay, console, show_results

    display = TrainingDisplay(quiet=bool(options.get("rank")))
    try:
        with display.bar:
            trained = fit(*sources, model=model, progress=display, **options)
    except KeyboardInterrupt:
        console(stderr=True).print("interrupted; the same command with --resume continues it")
        raise typer.Exit(130) from None
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}; {options['out']} keeps any epochs before it. Try a lower learning_rate"
        ) from None
    show_results(model, trained.metrics)
    console().print(
        f"kept epoch {trained.metrics['best_epoch']} of {len(trained.history)} in {options['out']}",
        soft_wrap=True,
    )


@app.command()
@_with_options(run=True)
def dccf(data: Data, **options: Any) -> None:
    """DCCF: collaborative filtering with disentangled intents."""
    _train("dccf", data, **options)


@app.command()
@_with_options(run=True)
def disco(data: Data, other: Other = None, **options: Any) -> None:
    """DisCo: recommendations for users who are known only in another domain."""
    _train("disco", data, other, **options)


@app.command()
@_with_options(run=True)
def lightgcn(data: Data, **options: Any) -> None:
    """LightGCN, as a baseline."""
    _train("lightgcn", data, **options)


@_with_options(run=False)
def data(
    data: Data,
    other: Other = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    seed: int = 0,
    **options: Any,
) -> None:
    """Show what is read from the data, and how it is split."""
    from disen_ops.cli.display import describe
    from disen_ops.data.loading import load_domains, load_split
    from disen_ops.data.options import DataOptions

    chosen = DataOptions(**options)
    split = (
        load_split(data, chosen, seed) if other is None else load_domains(data, other, chosen, seed)
    )
    summary = split.summary()
    print(json.dumps(summary, indent=2) if as_json else "\n".join(describe(summary)))
