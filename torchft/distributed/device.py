"""The device that a process computes on: which it is, what it can do, and what it has used."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from torchft.distributed.driver import check_kernels_exist, refuse_unusable_gpus
from torchft.errors import UserError
from torchft.torch_private import set_allocator_settings

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_PROBE_BYTES = 2**24


class Gpu(NamedTuple):
    """A kind of NVIDIA card."""

    tflops: int  # dense, in 16 bits with fp32 sums
    mib: int  # what CUDA reports as its total memory, which is less than its name says
    capability: tuple[int, int]

    @property
    def total_memory(self) -> int:
        return self.mib * 2**20


# The rates are from the data sheets, and the sizes from public logs of torch: they vary by about 1% with the
# driver. A device is the first card whose words are all in its name.
GPUS = {
    "H100 PCIe": Gpu(756, 81_000, (9, 0)),
    "H100 NVL": Gpu(835, 95_320, (9, 0)),
    "H100": Gpu(989, 81_090, (9, 0)),
    "H200 NVL": Gpu(835, 143_155, (9, 0)),
    "H200": Gpu(989, 143_155, (9, 0)),
    "GH200": Gpu(989, 96_768, (9, 0)),
    "B200": Gpu(2250, 182_630, (10, 0)),
    "A100 40GB": Gpu(312, 40_442, (8, 0)),
    "A100": Gpu(312, 81_050, (8, 0)),
    "A40": Gpu(150, 45_400, (8, 6)),
    "A10G": Gpu(70, 22_587, (8, 6)),
    "A10": Gpu(125, 22_587, (8, 6)),
    "L40S": Gpu(362, 45_455, (8, 9)),
    "L4": Gpu(121, 22_560, (8, 9)),
    "T4": Gpu(65, 15_095, (7, 5)),
    "V100 32GB": Gpu(125, 32_490, (7, 0)),
    "RTX A6000": Gpu(155, 48_540, (8, 6)),
    "RTX 5090": Gpu(209, 32_110, (12, 0)),
    "RTX 4090": Gpu(165, 24_090, (8, 9)),
    "RTX 3090": Gpu(71, 24_125, (8, 6)),
}


def claim_device() -> torch.device:
    """Set this rank's GPU as the current device and return it. Without a GPU, return the CPU.

    A GPU that this build of torch cannot use is an error.
    """
    if not torch.cuda.is_available():
        refuse_unusable_gpus()
        return torch.device("cpu")
    # Asking for the current device first would start CUDA on GPU 0 in every rank.
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise UserError(f"this node has more ranks than its {torch.cuda.device_count()} GPUs. Lower NPROC")
    torch.cuda.set_device(index)
    check_kernels_exist(index)
    return torch.device("cuda", index)


def compute_capability(device: torch.device) -> tuple[int, int]:
    """A GPU's, in NVIDIA's numbering. Any other device counts as Ampere: it has bf16, and nothing later."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (8, 0)


def use_expandable_segments(device: torch.device) -> None:
    """Let torch's allocator grow one range of addresses, unless the user has chosen its settings.

    Micro-batches differ in length, so blocks of a fixed size would each suit only some of them. The allocator
    would come to reserve far more than the tensors take, by an amount that no plan can foresee.
    """
    if device.type != "cuda" or torch.version.hip or any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
        return
    set_allocator_settings("expandable_segments:True")
    try:
        torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)
    except RuntimeError:  # some virtual GPUs cannot map memory
        set_allocator_settings("expandable_segments:False")


def peak_flops(device: torch.device, compute: torch.dtype) -> float | None:
    if device.type != "cuda" or compute == torch.float32:
        return None
    gpu = find_gpu(torch.cuda.get_device_name(device))
    return gpu.tflops * 1e12 if gpu else None


def find_gpu(name: str) -> Gpu | None:
    """The card of this name, as CUDA spells it ("NVIDIA A100-SXM4-40GB") or as a user might ("rtx4090")."""
    name = re.sub(r"[-_]|(?<=rtx)(?=\d)", " ", name.lower())
    words = set(re.findall(r"\w+", re.sub(r"(?<=\d) ?gi?b\b", "gb", name)))
    return next((gpu for card, gpu in GPUS.items() if words.issuperset(card.lower().split())), None)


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
