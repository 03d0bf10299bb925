"""From a model's name to its class, and back."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from disen_ops.models import MODELS, Model


def class_of(model: Any) -> type[Model]:
    """A class as it is; one of `MODELS`; or `package.module:Class`, or `file.py:Class`.

    This imports code, so it must never be given a name out of a run folder.
    """
    found = MODELS.get(model, model) if isinstance(model, str) else model
    if isinstance(found, str) and ":" in found:
        module, _, name = found.rpartition(":")
        folder = Path(module).parent if module.endswith(".py") else Path()
        sys.path.insert(0, place := os.fspath(folder.resolve()))
        try:
            imported = importlib.import_module(
                Path(module).stem if module.endswith(".py") else module
            )
            found = getattr(imported, name)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import the model {model}: {error}") from error
        finally:
            sys.path.remove(place)
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise ValueError(
            f"the model must be {', '.join(MODELS)}, or a subclass of disen_ops.models.Model"
            f" (package.module:Class), not {model!r}"
        )
    if missing := sorted(found.__abstractmethods__):
        raise ValueError(f"{found.__name__} must define {' and '.join(missing)}")
    return found


def name_of(model: type[Model]) -> str:
    """As a run records it."""
    names = {known: name for name, known in MODELS.items()}
    return names.get(model, f"{model.__module__}:{model.__name__}")


def short(name: str) -> str:
    """As tables show it. A class may move to another module and still open its runs."""
    return name.rpartition(":")[2]
