"""`train` and `data`, which share the options for reading data."""

import contextlib
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from disen_ops.cli import host
from disen_ops.data.options import DataOptions

Data = Annotated[str, Argument(help="A file, a folder of splits, or a data set's name.")]
Other = Annotated[str | None, Argument(help="A second domain. A CDRIB folder needs none.")]
Model = Annotated[str, Argument(help="dccf, disco, lightgcn, dgcf, or package.module:Class.")]


def _flag(field: dataclasses.Field[Any]) -> tuple[Any, Any, None]:
    """A data option, as typer takes it."""
    hints = field.type, *typing.get_args(field.type)
    choices = [c for hint in hints for c in typing.get_args(hint) if isinstance(c, str)]
    kind: Any = next((kind for kind in (int, float) if kind in hints), str)
    kind = list[str] if typing.get_origin(field.type) is tuple else kind
    text = field.metadata["help"] + f" Default: {field.default}." * bool(field.default)
    return kind | None, Option(help=text, metavar="|".join(choices) or None), None


_RUN_OPTIONS: dict[str, tuple[Any, Any, Any]] = {
    "out": (Path, Option(help="The run folder."), inspect.Parameter.empty),
    "epochs": (int | None, Option(help="The most epochs to train."), None),
    "seed": (int | None, Option(help="Default 0."), None),
    "split_seed": (int | None, Option(help="The seed of the split. Default: --seed."), None),
    "preset": (str | None, Option(help="A named set of settings, such as paper."), None),
    "changes": (
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting."),
        None,
    ),
    "precision": (str | None, Option(help="fp32 (the default) or bf16."), None),
    "device": (str, Option(help="cpu or cuda."), "cpu"),
    "compare": (bool | None, Option(help="Compare with the baselines. Default: yes."), None),
    "refit": (bool | None, Option(help="End by learning the held-out rows too."), None),
    "resume": (bool, Option("--resume", help="Continue the run in --out."), False),
    "overwrite": (bool, Option("--overwrite", help="Replace the run in --out."), False),
}


def with_options(
    *run: str, data: Sequence[str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Spells a command's `**options` out for typer. Only those that are given reach it.

    They are the `run` options, and the `data` options; by default, all of those.
    """
    fields = dataclasses.fields(DataOptions)
    shared = {field.name: _flag(field) for field in fields if data is None or field.name in data}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value not in (None, [])})

        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=default,
                annotation=Annotated[kind, option],
            )
            for name, (kind, option, default) in (
                {n: _RUN_OPTIONS[n] for n in run} | shared
            ).items()
        ]
        parameters = [*inspect.signature(command).parameters.values()][:-1] + added
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def settings_of(options: dict[str, Any]) -> dict[str, str]:
    """Takes the `--set` options out."""
    changes = options.pop("changes", ())
    if bad := [change for change in changes if "=" not in change]:
        raise ValueError(f"--set takes KEY=VALUE, not {bad[0]!r}")
    return dict(change.split("=", 1) for change in changes)


@with_options(*_RUN_OPTIONS)
def train(model: Model, data: Data, other: Other = None, **options: Any) -> None:
    """Train a model and write a run folder.

    dccf is collaborative filtering with disentangled intents, and lightgcn its usual baseline.
    disco recommends to users who are known only in another domain.
    """
    from disen_ops.api import fit
    from disen_ops.cli.display import TrainingDisplay, console, show_results
    from disen_ops.models import MODELS
    from disen_ops.training import distributed

    if model in MODELS:
        host.spare_pandas()
    config, is_rank = settings_of(options), distributed.launched()
    display = TrainingDisplay(quiet=host.is_later_rank())
    try:
        with (
            host.as_rank(distributed.stopped) if is_rank else contextlib.nullcontext(),
            display.shown(),
        ):
            options |= {"model": model, "config": config, "callback": display, "gather": False}
            trained = fit(data, other, **options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command with --resume continues it") from None
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}; {options['out']} keeps what it had before that. Try a lower learning_rate"
        ) from None
    if not display.console.quiet:
        show_results(trained.name, trained.metrics)
        kept = f"kept epoch {trained.metrics['best_epoch']} of {len(trained.history)}"
        console().print(f"{kept} in {options['out']}", soft_wrap=True)


@with_options()
def data(
    data: Data,
    other: Other = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    seed: int = 0,
    **options: Any,
) -> None:
    """Show what is read from the data, and how it is split."""
    from disen_ops.data.loading import load_data
    from disen_ops.data.summary import describe

    host.spare_pandas()
    summary = load_data(data, other, DataOptions(**options), seed).summary()
    print(json.dumps(summary, indent=2) if as_json else "\n".join(describe(summary)))
