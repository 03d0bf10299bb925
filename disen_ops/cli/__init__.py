"""The `disen-ops` command: a thin shell over `disen_ops.api`, which each command imports late."""

import os
import sys

import typer

from disen_ops.cli import demo, doctor, runs, train

app = typer.Typer(
    help="Fast disentangled graph recommenders: DCCF and DisCo.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(train.app, name="train")
for command in (
    demo.demo,
    train.data,
    runs.recommend,
    runs.evaluate,
    runs.export,
    runs.report,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    """Runs a command. A user's mistake ends in one line, not a traceback."""
    try:
        app(prog_name="disen-ops")
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines() or ["out of memory"]))
