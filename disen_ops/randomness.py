"""Where the samplers and the models draw from: a training run's generators, or else torch's."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

import numpy as np
import torch

_current: contextvars.ContextVar["Stream | None"] = contextvars.ContextVar("stream", default=None)
_borrowing = threading.RLock()


def generator(device: torch.device | str = "cpu") -> torch.Generator | None:
    """What to pass as torch's `generator=`. Outside a training run it is None: the global one."""
    stream = None if torch.compiler.is_compiling() else _current.get()
    return stream.generators.get(torch.device(device).type) if stream else None


class Stream:
    """A run's random numbers. Without generators of its `own`, it borrows torch's global ones."""

    def __init__(self, device: torch.device, *, own: bool) -> None:
        self.devices = list({torch.device("cpu"), device})
        self.generators = {d.type: torch.Generator(d) for d in self.devices if own}

    @contextlib.contextmanager
    def seeded(self, *keys: int) -> Iterator[None]:
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        with contextlib.ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            own = list(self.generators.values())
            for source in own or stack.enter_context(self._borrowed()):
                source.manual_seed(seed)
            yield

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[list[torch.Generator]]:
        gpus = [device.index for device in self.devices if device.type == "cuda"]
        with _borrowing, torch.random.fork_rng(gpus):  # runs in threads take turns
            yield [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
