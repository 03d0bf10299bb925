"""A training step as one CUDA graph: hundreds of launches for the cost of one."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Batch = tuple[Any, ...]
Step = Callable[[Batch], dict[str, Tensor]]


class Replay:
    """Runs the first step as it is, which makes Adam's state and chooses the kernels, and captures
    the next of the same shapes. Other shapes, such as an epoch's last batch, run as they are."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.stream = generator, torch.cuda.Stream(generator.device)
        self.shapes: list[Any] | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step, batch: Batch) -> dict[str, Tensor]:
        leaves = pytree.tree_leaves(batch)
        shapes = [leaf.shape if isinstance(leaf, Tensor) else id(leaf) for leaf in leaves]
        with torch.cuda.device(self.generator.device):
            if self.shapes is None:
                self.shapes = shapes
                return self._aside(step, batch)
            if shapes == self.shapes and self.graph is None:
                self._capture(step, batch)
            if shapes != self.shapes or self.graph is None:
                return step(batch)
            for held, leaf in zip(pytree.tree_leaves(self.batch), leaves, strict=True):
                if isinstance(leaf, Tensor):
                    held.copy_(leaf)
            self.graph.replay()
        return self.terms

    def _aside(self, step: Step, batch: Batch) -> dict[str, Tensor]:
        """On the stream of the capture, so that the libraries make their workspaces for it."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            terms = step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return terms

    def _capture(self, step: Step, batch: Batch) -> None:
        self.batch = pytree.tree_map_only(Tensor, Tensor.clone, batch)
        graph = torch.cuda.CUDAGraph()
        state, own_stream = self.generator.clone_state(), torch.cuda.current_stream()
        try:
            if torch.__version__ < "2.14":  # later ones find the generator by themselves
                graph.register_generator_state(self.generator)
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.terms = step(self.batch)
            self.graph = graph
        except RuntimeError as error:
            torch.cuda.set_stream(own_stream)  # a failed capture leaves both as they were in it
            self.generator.graphsafe_set_state(state)
            self.shapes = []
            cause = str(error).partition("\n")[0]
            warnings.warn(f"steps run without a CUDA graph: {cause}", RuntimeWarning, stacklevel=1)
