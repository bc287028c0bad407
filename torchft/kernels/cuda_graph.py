"""Records a forward pass as CUDA graphs, so that repeating it costs dozens of launches and not thousands."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchft.model.execution import CutPass, Replay


class CudaGraphs:
    """`CudaGraphs` records one model's passes. They share their memory, so replays must not overlap."""

    def __init__(self) -> None:
        # The allocator reuses memory only on the stream that it came from, so all passes are recorded on one.
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A pool ends with its last graph. This one, which is never replayed, keeps it for the passes that
        # replace stale ones. They would otherwise take new memory each time.
        self._keeper = self._capture(lambda _: torch.zeros(1, device=self._stream.device))

    def record(self, forward: CutPass) -> tuple[list[Replay], Tensor]:
        """Record a forward pass as CUDA graphs. Return each one's replay, and the tensor of the result.

        `forward` calls its argument wherever one graph is to end and the next to begin. Unlike
        `torch.cuda.graph`, this neither waits for the GPU nor empties torch's caches.
        """
        # Libraries set themselves up at their first call, which cannot be recorded. That call is not on the
        # recording's stream, so that this stream's cuBLAS workspace comes from the graphs' pool. torch 2.13
        # frees it with any graph of the stream, and outside the pool the others would write to freed memory.
        forward(lambda: None)
        return self._capture(forward)

    def _capture(self, forward: CutPass) -> tuple[list[Replay], Tensor]:
        """Capture `forward(cut)` as CUDA graphs, beginning a new one whenever it calls `cut`.

        The caller can then run unrecorded code between the graphs. Returns each graph's replay, and the
        tensor in which they leave the result.
        """
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # Other threads go on using the GPU: NCCL's watchdog, the data loader and a background save.
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def cut() -> None:
            graphs[-1].capture_end()
            begin()

        with torch.cuda.stream(self._stream), _without_garbage_collection():
            begin()
            try:
                result = forward(cut)
            finally:
                graphs[-1].capture_end()
        return [graph.replay for graph in graphs], result


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which could free another model's graphs and so break a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
