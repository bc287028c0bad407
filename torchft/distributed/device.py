"""The device that a process computes on: which it is, what it can do, and what it has used."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from torchft.errors import UserError


class Gpu(NamedTuple):
    tflops: int  # dense, in 16 bits with fp32 sums
    gib: int


# From the data sheets. The first key found in a device's name is used.
GPUS = {
    "H100 PCIe": Gpu(756, 80),
    "H100 NVL": Gpu(835, 94),
    "H100": Gpu(989, 80),
    "H200 NVL": Gpu(835, 140),
    "H200": Gpu(989, 140),
    "GH200": Gpu(989, 96),
    "A100": Gpu(312, 80),
    "L40S": Gpu(362, 45),
    "RTX 4090": Gpu(165, 24),
    "RTX 3090": Gpu(71, 24),
}


def claim_device() -> torch.device:
    """Set this rank's GPU as the current device and return it. Without a GPU, return the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Asking for the current device first would start CUDA on GPU 0 in every rank.
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise UserError(f"this node has more ranks than its {torch.cuda.device_count()} GPUs. Lower NPROC")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def peak_flops(device: torch.device, compute: torch.dtype) -> float | None:
    if device.type != "cuda" or compute == torch.float32:
        return None
    gpu = find_gpu(torch.cuda.get_device_name(device))
    return gpu.tflops * 1e12 if gpu else None


def find_gpu(name: str) -> Gpu | None:
    name = re.sub(r"[-_]|(?<=rtx)(?=\d)", " ", name.lower())
    return next((gpu for card, gpu in GPUS.items() if re.search(rf"\b{card.lower()}\b", name)), None)


def total_memory(device: torch.device, local_ranks: int) -> int:
    """A rank's share of the total memory. Planning from free memory would not be reproducible."""
    if device.type == "cuda":
        allowed = min(torch.cuda.get_per_process_memory_fraction(device), 1.0)  # more, under cudaMallocAsync
        return int(allowed * torch.cuda.get_device_properties(device).total_memory)
    return host_bytes() // local_ranks


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on a GPU, by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_bytes(root: Path = Path("/")) -> int:
    """This machine's total memory, or the tightest limit of a container or Slurm job around this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        # cgroup v2 names no controller, and v1 has a tree for each.
        tree, name = (mount / controllers, "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        for folder in [Path(group), *Path(group).parents]:
            with suppress(OSError, ValueError):  # it has no such file, or says "max"
                limits.append(int((tree / folder.relative_to("/") / name).read_text()))
    return min(limits)
