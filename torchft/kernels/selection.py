"""Picks the fastest kernels that pass the start-up check on every rank's device."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchft.distributed.device import compute_capability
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
from torchft.kernels.flash_cache import WIDEST_HEAD, FlashCache
from torchft.kernels.fused_adamw import fused_adamw
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import FEW_EXPERTS, BatchedMM, FusedExperts, GroupedMM, Groups, LoopedMM
from torchft.kernels.fused_gemma4 import FusedGemma4Block
from torchft.kernels.fused_loss import FusedLoss, chunk_rows
from torchft.kernels.linear_attention import fla_delta_rule, has_fla
from torchft.kernels.startup_check import Checks
from torchft.model.args import ModelArgs
from torchft.model.attention import AttentionKernel, plain_attention
from torchft.model.delta_rule import DeltaRuleKernel, plain_delta_rule
from torchft.model.execution import BlockKernel, GraphRecorder, Kernels
from torchft.model.targets import bare_model

GRAPHS: dict[str, dict[str, Callable[[], GraphRecorder]]] = {"cuda": {"CUDA graph": CudaGraphs}}

logger = logging.getLogger(__name__)

T = TypeVar("T")
Check = Callable[[], str | None]  # gives what is wrong with a kernel, or None
OnAllRanks = Callable[[Check], list[str | None]]  # runs a check on every rank, and gives each one's result

_ABSENT = "it is not installed, or is not for this GPU"


@dataclass(frozen=True)
class Selection:
    """The kernels that passed their checks."""

    model: Kernels
    fused_adamw: bool
    names: dict[str, str]  # of each part's kernel, for checkpoints: a resume compares them


@dataclass(frozen=True, eq=False)
class _ByHeadWidth:
    """The attention kernel of a model whose layers have heads of several widths: a kernel for each width."""

    kernels: Mapping[int, AttentionKernel]

    def __call__(self, q: Tensor, *others: Any, **options: Any) -> Any:
        return self.kernels[q.shape[-1]](q, *others, **options)


class _Chooser:
    """Chooses each part's kernel, the same on all ranks, and notes the names of those chosen."""

    def __init__(self, on_all_ranks: OnAllRanks) -> None:
        self._on_all_ranks = on_all_ranks
        self.names: dict[str, str] = {}

    def first_passing(
        self, part: str, kernels: Mapping[str, T], check: Callable[[str, T], str | None]
    ) -> T | None:
        """Return the first of `kernels` that passes on every rank, or None for the plain implementation.

        `check(name, kernel)` returns what is wrong with a kernel, or None. This is a collective.
        """
        for name, kernel in kernels.items():
            failures = self._on_all_ranks(partial(_attempt, partial(check, name, kernel)))
            if not any(failures):
                self.names[part] = name
                return kernel
            if set(failures) != {_ABSENT}:
                rank, failure = next((rank, failure) for rank, failure in enumerate(failures) if failure)
                where = f" on rank {rank}" if len(failures) > 1 else ""
                logger.warning(
                    f"{part}: {name} failed its check{where}: {failure}. "
                    "A slower kernel is used, which may need more memory than was planned"
                )
        self.names[part] = "SDPA" if part.endswith("attention") else "plain"
        return None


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
    """Choose the fastest kernel that passes its check, for each part of the model. It is a collective.

    `adamw_dtypes` are the weights' and the moments', if AdamW rounds stochastically. Without `switch_flash`,
    the process keeps the FlashAttention that it has, which a Trainer may rely on.
    """
    chooser = _Chooser(on_all_ranks)
    modes = {"compiled": True, "fused": False} if compile else {"fused": False}  # whether each is compiled

    attention = _choose_attention(checks, chooser, "attention", switch_flash)
    if width := checks.args.global_head_dim:  # Gemma 4, whose last layer is one of those with wider heads
        of_global = replace(checks, args=checks.args.of_layer(checks.args.n_layers - 1))
        for_global = _choose_attention(of_global, chooser, "global attention", switch_flash=False)
        attention = _ByHeadWidth({checks.args.head_dim: attention} | {width: for_global})
    delta_rule = _choose_delta_rule(checks, chooser)

    groups: Callable[[Tensor], Groups] | None = LoopedMM
    if checks.args.n_experts:
        groups = chooser.first_passing("experts", _expert_kernels(checks), partial(_check_experts, checks))
    kind = FusedGemma4Block if checks.args.architecture == "gemma4" else FusedBlock
    blocks = {
        name: kind(compiled, compiled and fold_lora, groups, join_weights)
        for name, compiled in modes.items()
        if groups
    }
    block = chooser.first_passing("blocks", blocks, lambda _, kernel: checks.block(kernel, attention))

    on_gpu = checks.device.type == "cuda"
    memory = torch.cuda.get_device_properties(checks.device).total_memory if on_gpu else 0
    rows = chunk_rows(checks.device.type, memory, checks.args.vocab_size)
    losses = {f"{name}, {rows} rows at a time": FusedLoss(rows, compiled) for name, compiled in modes.items()}
    loss = chooser.first_passing("loss", losses, lambda _, kernel: checks.loss(kernel))

    adamw = None
    if adamw_dtypes and compile:
        adamw = chooser.first_passing(
            "AdamW", {"compiled": fused_adamw}, lambda *_: checks.adamw(*adamw_dtypes)
        )

    training_names = dict(chooser.names)  # these decide the weights, and generation's do not
    kernels = Kernels(attention, block, loss, delta_rule=delta_rule)
    if generates:
        kernels = _add_generation_kernels(kernels, checks, chooser)

    logger.info("kernels: %s", "; ".join(f"{part}: {name}" for part, name in chooser.names.items()))
    _log_what_is_slow(checks, block, switch_flash and chooser.names["attention"] == "FlashAttention 2")
    return Selection(kernels, adamw is not None, training_names)


def _choose_delta_rule(checks: Checks, chooser: _Chooser) -> DeltaRuleKernel:
    """Choose flash-linear-attention for a model's DeltaNet layers, where it is installed and passes."""
    if "deltanet" not in checks.args.mixers:
        return plain_delta_rule
    kernels: dict[str, DeltaRuleKernel] = {}
    # It picks among its kernels by timing them, so two runs may round differently.
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    if checks.device.type == "cuda" and checks.dtype != torch.float32 and not is_deterministic:
        kernels["flash-linear-attention"] = fla_delta_rule
        if not has_fla():
            logger.info("DeltaNet would be faster with flash-linear-attention: see docs/installation.md")
    chosen = chooser.first_passing(
        "delta rule", kernels, lambda _, kernel: checks.delta_rule(kernel) if has_fla() else _ABSENT
    )
    return chosen or plain_delta_rule


def _add_generation_kernels(kernels: Kernels, checks: Checks, chooser: _Chooser) -> Kernels:
    """Add a faster KV cache and recorded decoding to the training kernels, where each passes its check."""
    if chooser.names["attention"] in FLASH_VERSIONS:
        cache = chooser.first_passing("KV cache", {"flash": FlashCache}, lambda _, each: checks.cache(each))
        kernels = replace(kernels, cache=cache or kernels.cache)
    recorders = GRAPHS.get(checks.device.type)
    if not recorders or _host_reads_expert_counts(checks.args, kernels.block):  # which no graph can do
        return kernels
    graph = chooser.first_passing("decoding", recorders, lambda _, each: checks.graph(each, kernels))
    return replace(kernels, graph=graph)


def _host_reads_expert_counts(args: ModelArgs, kernel: BlockKernel | None) -> bool:
    """Whether a forward pass waits for the experts' token counts. Only the grouped kernel does not.

    Such a wait for the GPU rules out recording the pass as a CUDA graph.
    """
    if not args.n_experts:
        return False
    if not isinstance(kernel, FusedBlock) or kernel.groups is not GroupedMM:
        return True
    return any(args.has_experts(layer) for layer in _declined_layers(args, kernel))


def _declined_layers(args: ModelArgs, kernel: BlockKernel) -> list[int]:
    """List the layers that run as plain modules, because the block kernel does not know their kind."""
    return [layer for layer, block in enumerate(bare_model(args).blocks) if not kernel.accepts(block)]


def _log_what_is_slow(checks: Checks, block: BlockKernel | None, could_switch_flash: bool) -> None:
    """Say which blocks have no kernel, and whether installing a newer FlashAttention would pay."""
    if block and (declined := _declined_layers(checks.args, block)):
        logger.info(f"{len(declined)} of the {checks.args.n_layers} blocks have no fused form, and run plain")
    newer_gpus = FLASH_VERSIONS["FlashAttention 4"].capabilities
    if could_switch_flash and _major_capability(checks) in newer_gpus:
        logger.info(
            "attention would be faster on this GPU with a newer FlashAttention: see docs/installation.md"
        )


def _choose_attention(checks: Checks, chooser: _Chooser, part: str, switch_flash: bool) -> AttentionKernel:
    """Choose the fastest attention kernel that passes its check on the heads of `checks.args`."""
    candidates = _attention_kernels(checks, switch_flash)
    return chooser.first_passing(part, candidates, partial(_check_attention, checks)) or plain_attention


def _attention_kernels(checks: Checks, switch_flash: bool) -> dict[str, AttentionKernel]:
    """List the attention kernels to try, fastest first. The list is the same whatever a rank's GPU."""
    if checks.device.type == "cpu":
        return {"CPU flash": cpu_attention}
    kernels: dict[str, AttentionKernel] = {}
    if checks.dtype != torch.float32 and checks.args.head_dim <= WIDEST_HEAD:
        kernels = {name: flash_attention for name in FLASH_VERSIONS if switch_flash or flash_is_active(name)}
    return kernels | {"memory-efficient": efficient_attention}


def _check_attention(checks: Checks, name: str, kernel: AttentionKernel) -> str | None:
    """Activate an attention kernel and check it. Return what is wrong, or None."""
    if name in FLASH_VERSIONS and not activate_flash(name, _major_capability(checks)):
        return _ABSENT
    if kernel is efficient_attention:
        # ROCm's form of the operator has no window, and no mask that is aligned to the last key.
        return _ABSENT if torch.version.hip else checks.attention(kernel, against_math=True)
    return checks.attention(kernel)


def _expert_kernels(checks: Checks) -> dict[str, Callable[[Tensor], Groups]]:
    """List the forms of the experts' matmuls to try, fastest first, whatever a rank's GPU."""
    on_gpu = checks.device.type == "cuda"
    kernels: dict[str, Callable[[Tensor], Groups]] = {}
    if on_gpu and checks.dtype == torch.bfloat16:
        kernels["grouped"] = GroupedMM
    if on_gpu and checks.args.n_experts > FEW_EXPERTS:
        kernels["batched"] = BatchedMM
    return kernels | {"looped": LoopedMM}


def _check_experts(checks: Checks, name: str, groups: Callable[[Tensor], Groups]) -> str | None:
    """Check one form of the experts' matmuls. Return what is wrong, or None."""
    if groups is GroupedMM and not has_grouped_matmul(compute_capability(checks.device), checks.dtype):
        return _ABSENT
    return checks.experts(FusedExperts(groups))


def has_grouped_matmul(capability: tuple[int, int], dtype: torch.dtype) -> bool:
    """Whether torch has a kernel for the experts' grouped matmul: on Hopper and Blackwell, in bf16."""
    major, _ = capability
    return major in (9, 10) and dtype == torch.bfloat16


def _major_capability(checks: Checks) -> int:
    major, _ = compute_capability(checks.device)
    return major


def _attempt(check: Check) -> str | None:
    """Run a check with gradients on, and turn any error but running out of memory into its failure."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return check()
    except Exception as error:
        if is_out_of_memory(error):  # which does not mean that the kernel is wrong
            raise torch.OutOfMemoryError(f"out of memory while checking the kernels: {error}") from error
        return str(error).removesuffix(FIX) if isinstance(error, TrainingError) else summary(error)
