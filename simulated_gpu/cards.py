"""The cards that can be simulated."""

from typing import NamedTuple

# Assumptions, not measurements: what CUDA takes for itself, and what NCCL takes for each communicator.
CONTEXT_MIB = 600
COMMUNICATOR_MIB = 512


class Card(NamedTuple):
    """What CUDA reports of a card. Its memory is less than its name says."""

    name: str
    major: int  # the compute capability
    minor: int
    memory_mib: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_block: int


CARDS = {
    "T4": Card("Tesla T4", 7, 5, 15095, 40, 1024, 65536),
    "A100-40": Card("NVIDIA A100-SXM4-40GB", 8, 0, 40442, 108, 2048, 166912),
    "A100-80": Card("NVIDIA A100-SXM4-80GB", 8, 0, 81153, 108, 2048, 166912),
    "4080": Card("NVIDIA GeForce RTX 4080", 8, 9, 16049, 76, 1536, 101376),
    "4090": Card("NVIDIA GeForce RTX 4090", 8, 9, 24090, 128, 1536, 101376),
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 0, 81090, 132, 2048, 232448),
    "B200": Card("NVIDIA B200", 10, 0, 182600, 148, 2048, 232448),
}
