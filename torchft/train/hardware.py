"""What the device can do, and what it has used."""

import resource
import sys

import torch

from torchft.memory.preflight import host_bytes

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that the device's contains counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


def peak_flops(device: torch.device, compute: torch.dtype) -> float | None:
    if device.type != "cuda" or compute == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    return next((rate * 1e12 for card, rate in _PEAK_TFLOPS.items() if card in name), None)


def total_memory(device: torch.device, local_ranks: int) -> int:
    """A rank's share of all the memory there is. Free memory would make runs differ."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_bytes() // local_ranks


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on a GPU, by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
