"""Ways to run a block of training: with advice if memory runs out, deterministically, or profiled."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from torchft.errors import TrainingError
from torchft.memory.plan import Plan


@contextmanager
def advising_on_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(f"out of memory: {plan.advice}") from error


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def trace_to(file: Path) -> Iterator[None]:
    """Record the block with torch.profiler, as a trace that Perfetto opens."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    file.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(file))
