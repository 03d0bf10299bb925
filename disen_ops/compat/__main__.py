"""`python -m disen_ops.compat main.py ARGS`: an unchanged script, on our kernels."""

import argparse
import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType

from disen_ops.cli.host import keeping_freed_memory
from disen_ops.compat.acceleration import Acceleration, accelerate


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m disen_ops.compat",
        usage="%(prog)s [--no-defer] [-m] SCRIPT [ARGS ...]",
        description="Runs a script with its sparse products and contrastive losses on the"
        " kernels of disen_ops, and then says which of its lines took most of the remaining time.",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as in `python -m`")
    parser.add_argument("--no-defer", action="store_true", help="compute every tensor at once")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="and its ARGS")
    options = parser.parse_args()
    script, *_ = sys.argv = options.command
    if not options.m and not Path(script).exists():
        parser.exit(2, f"error: there is no script {script}\n")
    # Else faulting in each step's large tensors, 4 KB at a time, can outlast the arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # It is never undone, as threads and exit handlers outlast the script.
    _report_at_exit(accelerate(defer=not options.no_defer))
    with keeping_freed_memory():
        _run(script, is_module=options.m)


def _run(script: str, *, is_module: bool) -> None:
    """As `python` does. `runpy.run_path` would take `__main__` away again when the script ends."""
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins)
    path = str(Path(script).absolute())
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path) is not None:  # a folder or an archive
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    elif path.endswith(".pyc"):
        _run_file(module, SourcelessFileLoader("__main__", path))
    else:
        _run_file(module, SourceFileLoader("__main__", path))


def _run_file(module: ModuleType, loader: SourceFileLoader | SourcelessFileLoader) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(loader.path).resolve().parent)
    vars(module).update(__file__=loader.path, __cached__=None, __loader__=loader)
    if isinstance(loader, SourceFileLoader):  # whose `get_code` would leave a cached copy
        code = compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)
    else:
        code = loader.get_code("__main__")  # type: ignore[assignment]
    exec(code, vars(module))


def _report_at_exit(acceleration: Acceleration) -> None:
    """On a copy of stderr, as the script may redirect or close its own."""
    if sys.stderr is None:
        return
    stream = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="backslashreplace")
    process = os.getpid()

    def report() -> None:
        with contextlib.suppress(OSError), stream:  # its reader may have gone
            if os.getpid() == process:
                print(f"\n{acceleration.report()}", file=stream)

    atexit.register(report)


if __name__ == "__main__":
    main()
