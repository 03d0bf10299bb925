"""`study`: variants of a model over several seeds."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from disen_ops.cli.host import managing_memory
from disen_ops.cli.train import Data, Model, Other, settings_of, with_options


def _values(texts: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, values = text.partition("=")
        if not values:
            raise ValueError(f"--vary and --also take KEY=A,B, not {text!r}")
        found.setdefault(name, []).extend(value.strip() for value in values.split(","))
    return found


@with_options("epochs", "preset", "changes", "device", "refit")
def study(
    model: Model,
    data: Data,
    other: Other = None,
    *,
    out: Annotated[Path, Option(help="The study's folder.")],
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Values of a setting. Repeat it for every combination."),
    ] = None,
    also: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="More variants: the first, but for this setting."),
    ] = None,
    ablations: Annotated[bool, Option("--ablations", help="Add the paper's ablations.")] = False,
    seeds: Annotated[int, Option(help="How many times to train each variant.")] = 3,
    split_seed: Annotated[int, Option(help="The seed of the one split.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another's tables.")] = False,
    **options: Any,
) -> None:
    """Train variants over seeds on one split, and write study.json, study.md and study.tex.

    The same command continues a study that was stopped.
    """
    from disen_ops import api
    from disen_ops.cli.display import console

    @contextlib.contextmanager
    def watch(title: str) -> Iterator[None]:
        console(stderr=True).print(f"training {title}", soft_wrap=True)
        with managing_memory():
            yield

    options["config"] = settings_of(options)
    options |= {"vary": _values(vary), "also": _values(also), "ablations": ablations}
    options |= {"seeds": seeds, "split_seed": split_seed, "overwrite": overwrite}
    try:
        api.study(data, other, model=model, out=out, watch=watch, **options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command continues the study") from None
    print((out.expanduser() / "study.md").read_text("utf-8"))
    console(stderr=True).print(f"wrote study.json, study.md and study.tex in {out}", soft_wrap=True)
