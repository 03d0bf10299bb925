"""The device and the memory that a job takes."""

import os
import threading
from typing import Self

import psutil
import torch

from disen_ops.common import limits
from disen_ops.data.problem import Data, Problem, domains_of, graphs_of, problems_of, team_of
from disen_ops.data.split import PARTS
from disen_ops.models import Config, Model
from disen_ops.scoring.neighbours import neighbour_count
from disen_ops.scoring.regression import suits

_BASE_BYTES, _EDGE_BYTES, _EVENT_BYTES = 380e6, 48, 85
_USABLE = 0.75  # of a GPU: a captured step has the allocator reserve a third more than it uses
_SAMPLING_SECONDS = 0.02
_KEPT_SHARE, _MOST_KEPT_BYTES = 0.5, 250e6  # freed blocks that the allocator still has
_WITHIN_BYTES, _ACROSS_BYTES = 28, 48  # for each neighbour, while the blend is being chosen
_PAIR_BYTES = 32  # for each pair of items in a regression
_FITTED_USERS, _FITTED_BYTES = 2048, 80_000  # a timed blend's terms, for each user's candidates
_ENDING_TABLES = 4  # the model's, its embeddings, and those that rank and focus with them


def checked_device(name: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # a meta tensor has no value
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"cannot use the device {name!r}: {str(error).splitlines()[0][:120]}"
        ) from None


def memory_for_one(device: torch.device) -> float:
    """torchrun's ranks on one machine share its main memory."""
    if device.type == "cuda":
        return _USABLE * int(torch.cuda.get_device_properties(device).total_memory)
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
    return limits.memory_bytes(sharing)


def job_bytes(model: type[Model], config: Config, data: Data) -> float:
    """Python's libraries, two copies of the data, and training or the ending, whichever is more.

    For a rank's share, it is that of the rank which needs the most.
    """
    edges = sum(domain.part(part).num_edges for domain in domains_of(data) for part in PARTS)
    events = sum(len(domain.timeline.times) for domain in domains_of(data) if domain.timeline)
    problems = problems_of(data, torch.device("cpu"))
    ending = sum(_ending_bytes(problem, getattr(config, "dim", 0)) for problem in problems)
    work = max(model.peak_bytes(config, *graphs_of(data)), ending)
    held = _EDGE_BYTES * edges + _EVENT_BYTES * events
    kept = min(_KEPT_SHARE * work, _MOST_KEPT_BYTES)
    return team_of(data).max(float(_BASE_BYTES + held + work + kept))


def _ending_bytes(problem: Problem, dim: int) -> float:
    users, items = problem.split.train.shape
    neighbours = _most_neighbours(problem) * (_ACROSS_BYTES if problem.is_cold else _WITHIN_BYTES)
    if problem.domain.timeline:
        fit = _FITTED_BYTES * min(users, _FITTED_USERS)
    else:
        fit = _PAIR_BYTES * items**2 if suits(problem) else 0
    return neighbours + fit + 4 * dim * _ENDING_TABLES * (users + items)


def _most_neighbours(problem: Problem) -> float:
    """An item has no more neighbours than its users have other items. Smoothing finds more."""
    train, count = problem.source.train, neighbour_count(problem)
    if problem.is_cold:
        return count * train.shape[1]
    others = train.binary().T @ (train.degrees() - 1).float()
    return float(others.clamp(max=count).sum(dtype=torch.float64))


def require_memory(needed: float, device: torch.device) -> None:
    if needed > (total := memory_for_one(device)):
        raise ValueError(
            f"training would need about {needed / 1e9:,.1f} GB, but {device} has"
            f" {total / 1e9:.1f} GB for this process; lower dim, layers or batch_size, or"
            " filter the data"
        )


class PeakMemory:
    """The most `bytes` in use within a block: by a GPU's tensors, or else by the whole process.

    The system's own record of a process's peak cannot be reset, so a thread takes samples.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._sample)

    def _sample(self) -> None:
        process = psutil.Process()
        self.bytes = process.memory_info().rss
        while not self._ended.wait(_SAMPLING_SECONDS):
            self.bytes = max(self.bytes, process.memory_info().rss)

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if self.device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self.device)
