"""Picks the fastest kernels that pass the start-up check on every rank's device."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from torchft.errors import TrainingError
from torchft.kernels.attention import (
    FLASH_VERSIONS,
    activate_flash,
    cpu_attention,
    flash_attention,
    flash_is_active,
)
from torchft.kernels.compile import FIX, is_out_of_memory, summary
from torchft.kernels.cuda_graph import CudaGraphs
from torchft.kernels.efficient_attention import efficient_attention
from torchft.kernels.flash_cache import FlashCache
from torchft.kernels.fused_adamw import fused_adamw
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import FEW_EXPERTS, BatchedMM, FusedExperts, GroupedMM, Groups, LoopedMM
from torchft.kernels.fused_loss import FusedLoss, chunk_rows
from torchft.kernels.startup_check import Checks
from torchft.model.attention import AttentionKernel, plain_attention
from torchft.model.execution import GraphRecorder, Kernels

GRAPHS: dict[str, dict[str, Callable[[], GraphRecorder]]] = {"cuda": {"CUDA graph": CudaGraphs}}

logger = logging.getLogger(__name__)

T = TypeVar("T")
Check = Callable[[], str | None]
OnAllRanks = Callable[[Check], list[str | None]]  # runs a check on every rank, and gives each one's result

_ABSENT = "it is not installed, or is not for this GPU"


@dataclass(frozen=True)
class Selection:
    model: Kernels
    fused_adamw: bool
    names: dict[str, str]  # for the log and for checkpoints


def select_kernels(
    checks: Checks,
    *,
    compile: bool = False,
    fold_lora: bool = False,
    join_weights: bool = False,
    switch_flash: bool = True,
    generates: bool = False,
    adamw_dtypes: tuple[torch.dtype, torch.dtype] | None = None,
    on_all_ranks: OnAllRanks = lambda check: [check()],
) -> Selection:
    """A collective. `adamw_dtypes` are the weights' and the moments', if AdamW rounds stochastically.

    Without `switch_flash`, the process keeps the FlashAttention that it has, which a Trainer may rely on.
    """
    names: dict[str, str] = {}

    def first_passing(part: str, kernels: Mapping[str, T], check: Callable[[str, T], str | None]) -> T | None:
        for name, kernel in kernels.items():
            failures = on_all_ranks(partial(_attempt, partial(check, name, kernel)))
            if not any(failures):
                names[part] = name
                return kernel
            if set(failures) != {_ABSENT}:
                rank, failure = next((rank, failure) for rank, failure in enumerate(failures) if failure)
                where = f" on rank {rank}" if len(failures) > 1 else ""
                logger.warning(
                    f"{part}: {name} failed its check{where}: {failure}. "
                    "A slower kernel is used, which may need more memory than was planned"
                )
        names[part] = "SDPA" if part == "attention" else "plain"
        return None

    device, on_gpu = checks.device, checks.device.type == "cuda"
    attention = first_passing(
        "attention", _attention_kernels(checks, switch_flash), partial(_check_attention, checks)
    )
    attention = attention or plain_attention

    modes = {"compiled": True, "fused": False} if compile else {"fused": False}
    groups: Callable[[Tensor], Groups] | None = LoopedMM
    if checks.args.n_experts:
        groups = first_passing("experts", _expert_kernels(checks), partial(_check_experts, checks))
    blocks = {
        name: FusedBlock(compiled, compiled and fold_lora, groups, join_weights)
        for name, compiled in modes.items()
        if groups
    }
    block = first_passing("blocks", blocks, lambda _, kernel: checks.block(kernel, attention))

    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
    rows = chunk_rows(device.type, memory, checks.args.vocab_size)
    losses = {f"{name}, {rows} rows at a time": FusedLoss(rows, compiled) for name, compiled in modes.items()}
    loss = first_passing("loss", losses, lambda _, kernel: checks.loss(kernel))

    adamw = None
    if adamw_dtypes and compile:
        adamw = first_passing("AdamW", {"compiled": fused_adamw}, lambda *_: checks.adamw(*adamw_dtypes))

    kernels = Kernels(attention, block, loss)
    if generates and attention is flash_attention:
        cache = first_passing("KV cache", {"flash": FlashCache}, lambda _, kernel: checks.cache(kernel))
        kernels = replace(kernels, cache=cache or kernels.cache)
    reads_counts = checks.args.n_experts and not (block and groups is GroupedMM)  # which a graph cannot do
    if generates and device.type in GRAPHS and not reads_counts:
        graph = first_passing(
            "decoding", GRAPHS[device.type], lambda _, record: checks.graph(record, kernels)
        )
        kernels = replace(kernels, graph=graph)

    logger.info("kernels: %s", "; ".join(f"{part}: {name}" for part, name in names.items()))
    for part in "KV cache", "decoding":  # a resume compares the others, which decide the weights
        names.pop(part, None)
    _, newer_gpus = FLASH_VERSIONS["FlashAttention 4"]
    if switch_flash and names["attention"] == "FlashAttention 2" and _capability(device) in newer_gpus:
        logger.info(
            "attention would be faster on this GPU with a newer FlashAttention: see docs/installation.md"
        )
    return Selection(kernels, adamw is not None, names)


def _attention_kernels(checks: Checks, switch_flash: bool) -> dict[str, AttentionKernel]:
    """The same list on every rank, whatever its GPU."""
    if checks.device.type == "cpu":
        return {"CPU flash": cpu_attention}
    kernels: dict[str, AttentionKernel] = {}
    if checks.dtype != torch.float32:
        kernels = {name: flash_attention for name in FLASH_VERSIONS if switch_flash or flash_is_active(name)}
    return kernels | {"memory-efficient": efficient_attention}


def _check_attention(checks: Checks, name: str, kernel: AttentionKernel) -> str | None:
    if name in FLASH_VERSIONS and not activate_flash(name, _capability(checks.device)):
        return _ABSENT
    if kernel is efficient_attention:
        # ROCm's form of the operator has no window, and no mask that is aligned to the last key.
        return _ABSENT if torch.version.hip else checks.attention(kernel, against_math=True)
    return checks.attention(kernel)


def _expert_kernels(checks: Checks) -> dict[str, Callable[[Tensor], Groups]]:
    on_gpu = checks.device.type == "cuda"
    kernels: dict[str, Callable[[Tensor], Groups]] = {}
    if on_gpu and checks.dtype == torch.bfloat16:
        kernels["grouped"] = GroupedMM
    if on_gpu and checks.args.n_experts > FEW_EXPERTS:
        kernels["batched"] = BatchedMM
    return kernels | {"looped": LoopedMM}


def _check_experts(checks: Checks, name: str, groups: Callable[[Tensor], Groups]) -> str | None:
    if groups is GroupedMM and _capability(checks.device) not in (9, 10):  # torch loops on the others too
        return _ABSENT
    return checks.experts(FusedExperts(groups))


def _capability(device: torch.device) -> int:
    """The major compute capability, in NVIDIA's numbering.

    An AMD GPU reports its own architecture, such as 9.4 for an MI300. It counts as Ampere: it may run
    torch's own FlashAttention, and nothing that is written for Hopper or Blackwell.
    """
    return 8 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


def _attempt(check: Check) -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return check()
    except Exception as error:
        if is_out_of_memory(error):  # which does not mean that the kernel is wrong
            raise torch.OutOfMemoryError(f"out of memory while checking the kernels: {error}") from error
        return str(error).removesuffix(FIX) if isinstance(error, TrainingError) else summary(error)
