"""`python -m disen_ops.compat main.py ARGS`: an unchanged script, on our kernels."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from disen_ops.cli.host import keeping_freed_memory
from disen_ops.compat import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m disen_ops.compat",
        usage="%(prog)s [-m] SCRIPT [ARGS ...]",
        description="Runs a script with its sparse products on the kernels of disen_ops, and then"
        " says which of its lines took most of the remaining time.",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as in `python -m`")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="and its ARGS")
    options = parser.parse_args()
    script, *_ = sys.argv = options.command
    if not options.m:
        if not Path(script).exists():
            parser.exit(2, f"error: there is no script {script}\n")
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(script).resolve().parent)
    # Else faulting in each step's large tensors, 4 KB at a time, can outlast the arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    process = os.getpid()
    with keeping_freed_memory():
        acceleration = accelerate()  # never undone: threads and exit handlers may outlast this
        try:
            if options.m:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        finally:
            if os.getpid() == process:
                print(f"\n{acceleration.report()}", file=sys.stderr)


if __name__ == "__main__":
    main()
