"""Which lines of the script take its time, with the backward pass charged to the forward one."""

import _thread
import bisect
import contextlib
import gc
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from disen_ops.compat.lines import LIBRARIES, Line, Script, line_of, module_of, outwards, package_of

INTERVAL = 0.05
TRACED_PASSES = 8
"""The backward passes, after the first, whose nodes are timed one by one."""
MAX_TRACED_CALLS = 100_000

_SAMPLING = re.compile("sampl|negativ|next_batch", re.IGNORECASE)
_EVALUATION = re.compile(r"(^|[._])(eval|test|valid|metric)|recall|ndcg", re.IGNORECASE)

Seconds = defaultdict[Any, float]


class Profile:
    """Samples the stack of the thread that made it. A signal would disturb the script's own."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.start_up = 0.0
        """The time of imports, and of all else up to the end of the first backward pass."""
        self.loops: Seconds = defaultdict(float)
        """By ("sampling" or "evaluation", the function's name), with those during start-up."""
        self.is_tracing = False
        self._passes = 0
        self._forward: Seconds = defaultdict(float)
        self._backward: Seconds = defaultdict(float)  # by the line that starts the pass
        self._backward_line: Line | None = None
        self._shares: defaultdict[Line | None, Seconds] = defaultdict(lambda: defaultdict(float))
        self._calls: list[tuple[int, Line | None]] = []  # each with autograd's next number
        self._thread = _thread.get_ident()
        self._is_running = True
        # Unknown to `threading`, so a script that joins all its threads does not wait for it.
        _thread.start_new_thread(self._sample, ())

    def stop(self) -> None:
        self._is_running = False

    def _sample(self) -> None:
        last = time.perf_counter()
        while self._is_running:
            before, last = last, time.perf_counter()
            self._charge(list(outwards(_frame_of(self._thread))), last - before)
            time.sleep(INTERVAL)

    def _charge(self, stack: list[FrameType], seconds: float) -> None:
        """Time goes to the innermost line of the script. A notebook at rest has none."""
        depth = next((n for n, frame in enumerate(stack) if self._script.has(frame)), None)
        if depth is None:
            return
        if any(frame.f_code.co_name == "_find_and_load" for frame in stack[:depth]):
            self.start_up += seconds
        elif self._backward_line is not None:
            self._backward[self._backward_line] += seconds
        else:
            self._forward[line_of(stack[depth])] += seconds
            if loop := _loop_of(stack[:depth], list(filter(self._script.has, stack))):
                self.loops[loop] += seconds

    def trace(self) -> None:
        """Notes that the autograd nodes made from now on are the current line's."""
        self._calls.append((torch._C._autograd._get_sequence_nr(), self._script.current_line()))
        self.is_tracing = len(self._calls) < MAX_TRACED_CALLS

    @contextlib.contextmanager
    def backward_pass(self, outputs: Any) -> Iterator[None]:
        line = self._backward_line = self._script.current_line()
        try:
            with self._timing_nodes(outputs if self.is_tracing else (), self._shares[line]):
                yield
        finally:
            self._backward_line = None
            self._passes += 1
            self.is_tracing = self._passes <= TRACED_PASSES
            if not self.is_tracing:
                self._calls.clear()
            if self._passes == 1:
                self.start_up += sum(self.lines().values())
                self._forward.clear()
                self._backward.clear()

    @contextlib.contextmanager
    def _timing_nodes(self, outputs: Any, shares: Seconds) -> Iterator[None]:
        starts: list[tuple[float, Line | None]] = []
        with contextlib.ExitStack() as hooks:
            for node in _nodes_behind(outputs):
                line = self._line_that_made(node)

                def start(_: Any, line: Line | None = line) -> None:
                    starts.append((time.perf_counter(), line))

                hooks.enter_context(node.register_prehook(start))
            yield
        ends = [moment for moment, _ in starts[1:]] + [time.perf_counter()]
        for (moment, line), end in zip(starts, ends, strict=False):
            shares[line] += end - moment

    def _line_that_made(self, node: Node) -> Line | None:
        place = bisect.bisect_right(self._calls, node._sequence_nr(), key=lambda call: call[0])
        is_traced = place > 0 and bool(node.next_functions)  # a leaf's node has no number
        return self._calls[place - 1][1] if is_traced else None

    def lines(self) -> dict[Line, float]:
        """Seconds by line. Each backward pass is divided as its traced runs were."""
        seconds = self._forward.copy()
        for line, spent in self._backward.copy().items():
            shares = self._shares[line].copy() or {line: 1.0}
            whole = sum(shares.values())
            for maker, share in shares.items():
                seconds[maker or line] += spent * share / whole
        return seconds


def _frame_of(thread: int) -> FrameType | None:
    """Python 3.11 can deadlock if it collects garbage while it lists the threads' frames."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames().get(thread)
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        gc.enable()


def _nodes_behind(outputs: Any) -> set[Node]:
    outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
    waiting = [out.grad_fn for out in outputs if isinstance(out, Tensor)]
    found: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return found


def _loop_of(inner: list[FrameType], script: list[FrameType]) -> tuple[str, str] | None:
    """What the script is busy with, by its functions' names. `inner` is what it has called."""
    is_loading = any(module_of(frame).startswith("torch.utils.data") for frame in inner)
    is_in_python = not any(package_of(frame) in LIBRARIES for frame in inner)
    names = [frame.f_code.co_qualname for frame in script]
    if not (is_in_python or is_loading):
        return None
    if name := next(filter(_EVALUATION.search, reversed(names)), None):
        return "evaluation", name
    if name := next(filter(_SAMPLING.search, reversed(names)), None):
        return "sampling", name
    return ("sampling", "a DataLoader") if is_loading else None
