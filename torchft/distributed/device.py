"""These functions choose the device that a process computes on, and say what it can do and has used."""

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
    """The speed, memory and compute capability of one kind of NVIDIA card."""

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
    "RTX 4080": Gpu(97, 16_049, (8, 9)),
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
    """Return an NVIDIA GPU's compute capability, such as (9, 0) for an H100.

    Any other device counts as Ampere, (8, 0): it has bf16, and nothing later.
    """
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
    """Return the device's peak FLOPs a second in 16 bits, which MFU is a share of.

    The result is None on a CPU, on a card that is not in `GPUS`, and where `compute` is fp32.
    """
    if device.type != "cuda" or compute == torch.float32:
        return None
    gpu = find_gpu(torch.cuda.get_device_name(device))
    return gpu.tflops * 1e12 if gpu else None


def find_gpu(name: str) -> Gpu | None:
    """Look a card up in `GPUS`, by CUDA's name for it ("NVIDIA A100-SXM4-40GB") or a user's ("rtx4090")."""
    name = re.sub(r"[-_]|(?<=rtx)(?=\d)", " ", name.lower())  # "rtx4090" becomes "rtx 4090"
    name = re.sub(r"(?<=\d) ?gi?b\b", "gb", name)  # "40 gib" becomes "40gb"
    words = set(re.findall(r"\w+", name))
    return next((gpu for card, gpu in GPUS.items() if words.issuperset(card.lower().split())), None)


def total_memory(device: torch.device, local_ranks: int) -> int:
    """Return the bytes that this rank may use: its GPU's, or an equal share of the host's.

    The total is used, and not what is free, because a plan from free memory would not be reproducible.
    """
    if device.type == "cuda":
        # Under cudaMallocAsync, torch reports a fraction above 1.
        allowed = min(torch.cuda.get_per_process_memory_fraction(device), 1.0)
        return int(allowed * torch.cuda.get_device_properties(device).total_memory)
    return host_bytes() // local_ranks


def peak_memory(device: torch.device) -> int:
    """Return the most bytes held so far: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def host_bytes(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the tightest limit of a container or Slurm job on it.

    Such limits are those of this process's cgroups and of their ancestors. `root` is the file system's.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    mount = root / "sys/fs/cgroup"
    memberships = listing.read_text().splitlines() if listing.exists() else []
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        # cgroup v2 names no controller and has one tree, and v1 has a tree for each controller.
        tree = mount / controllers
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in [Path(group), *Path(group).parents]:
            with suppress(OSError, ValueError):  # it has no such file, or says "max"
                limits.append(int((tree / folder.relative_to("/") / name).read_text()))
    return min(limits)
