"""Which device a process computes on."""

import os

import torch

from torchft.errors import UserError


def claim_device() -> torch.device:
    """This rank's GPU, made the current one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Asking for the current device first would start CUDA on GPU 0 in every rank.
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise UserError(f"this node has more ranks than its {torch.cuda.device_count()} GPUs. Lower NPROC")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
