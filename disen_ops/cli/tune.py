"""`tune`: a search over settings."""

from typing import Annotated, Any

from typer import Option

from disen_ops.cli.train import Data, Model, Other, settings_of, with_options


@with_options("epochs", "seed", "preset", "changes", "device")
def tune(
    model: Model,
    data: Data,
    other: Other = None,
    seconds: Annotated[float, Option(help="The time to search for.")] = 300,
    **options: Any,
) -> None:
    """Search for better settings on validation, and print them as options for `train`."""
    from disen_ops.cli.display import console
    from disen_ops.cli.host import managing_memory
    from disen_ops.training.plan import Request
    from disen_ops.training.resources import checked_device
    from disen_ops.training.search import Trial, search

    def flags(trial: Trial) -> str:
        return " ".join(f"--set {name}={value}" for name, value in trial.settings.items())

    def tell(trial: Trial) -> None:
        line = f"valid {trial.score:.4f}  {trial.seconds:5.1f} s  {flags(trial)}"
        console(stderr=True).print(line, soft_wrap=True)

    chosen = settings_of(options), options.pop("preset", None), options.pop("seed", None)
    device = checked_device(options.pop("device"))
    with managing_memory():
        trials = search(Request((data, other), model, *chosen, options, device), seconds, tell)
    print(flags(trials[0]))
