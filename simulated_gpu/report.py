"""What a simulated process has done in all, for `--report` and for benchmarks."""

import json
import sys
from collections import Counter
from typing import Any

import torch

from simulated_gpu import cudnn, library


def totals() -> dict[str, Any]:
    """The library's counts, and torch's own figures. Its peaks are since the program last reset them."""
    memory = torch.cuda.memory_stats()
    return library.counts()._asdict() | {
        "communicators": [each._asdict() for each in library.communicators()],
        "peak_allocated_bytes": memory["allocated_bytes.all.peak"],
        "peak_reserved_bytes": memory["reserved_bytes.all.peak"],
        "reserved_bytes_by_stream": reserved_bytes_by_stream(),
        "allocator_retries": memory["num_alloc_retries"],
        "compiled_graphs": compiled_graphs(),
        "cudnn_attention_calls": cudnn.calls_by_shape.total(),
        "cudnn_attention_shapes": len(cudnn.calls_by_shape),
    }


def reserved_bytes_by_stream() -> list[int]:
    """The allocator has a pool for each stream. The default stream's is first, and then the oldest's."""
    reserved: Counter[int] = Counter()
    for segment in torch.cuda.memory_snapshot():
        reserved[segment["stream"]] += segment["total_size"]
    return [reserved[stream] for stream in sorted(reserved)]


def compiled_graphs() -> int:
    """How many graphs torch.compile has made so far."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def append_to(file: str) -> None:
    """Add a line of JSON, unless this process never used the device, as a launcher does not."""
    if torch.cuda.is_initialized():
        with open(file, "a") as lines:
            print(json.dumps({"command": sys.argv} | totals()), file=lines)
