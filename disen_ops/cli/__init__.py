"""The `disen-ops` command: a thin shell over `disen_ops.api`, which each command imports late."""

import os
import sys
import warnings
from typing import Any

import typer

from disen_ops.cli import demo, doctor, host, runs, study, train, tune
from disen_ops.common import startup
from disen_ops.common.errors import Notice

app = typer.Typer(
    help="Fast disentangled graph recommenders: DCCF and DisCo. Add --debug for tracebacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    tune.tune,
    study.study,
    train.data,
    runs.recommend,
    runs.similar,
    runs.explain,
    runs.intents,
    runs.update,
    runs.evaluate,
    runs.export,
    runs.report,
    doctor.doctor,
):
    app.command()(command)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if isinstance(message, Notice) and host.is_later_rank():  # the first rank says the same
        return
    line = message.with_flags if isinstance(message, Notice) else f"warning: {message}"
    print(line, file=sys.stderr)


def main() -> None:
    """Runs a command. A failure ends in one line; with --debug, in a traceback."""
    startup.imported()
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    command = typer.main.get_command(app)
    invoke = command.invoke

    def told(context: Any) -> Any:  # inside typer's handlers, which say nothing of Ctrl-C
        try:
            with warnings.catch_warnings(action="always", category=Notice):
                warnings.showwarning = _show_warning
                return invoke(context)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt as error:
            print(startup.one_line(error), file=sys.stderr)
            sys.exit(130)
        except Exception as error:
            if "--debug" in sys.argv or type(error).__module__.startswith(("click", "typer")):
                raise
            sys.exit(startup.one_line(error))

    command.invoke = told  # type: ignore[method-assign,assignment]
    command(arguments, prog_name="disen-ops")
