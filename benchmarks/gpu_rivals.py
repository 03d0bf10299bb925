"""What else makes torch quick on a GPU: TF32 products, and replaying a CUDA graph."""

import contextlib
import dataclasses
import functools

import torch

from .race import OURS, ROUNDED


@contextlib.contextmanager
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def with_tf32(workload):
    """Each rival a second time, where there are matrix products. Ours stays at float32."""
    rivals = {name: call for name, call in workload.calls.items() if name != OURS}
    more = {name + ROUNDED: tf32()(call) for name, call in rivals.items() if workload.flops}
    return dataclasses.replace(workload, calls=workload.calls | more)


def replayed(workload):
    """The same race with no launch overhead on either side."""
    calls = {name: _replaying(call) for name, call in workload.calls.items()}
    return dataclasses.replace(workload, name=f"{workload.name}, replayed", calls=calls)


def _replaying(call):
    @functools.cache
    def captured():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
            torch.cuda.set_sync_debug_mode("error")  # a failed capture would harm later ones
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            return graph, call()

    def replay():
        graph, results = captured()
        graph.replay()
        return results

    return replay
