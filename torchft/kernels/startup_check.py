"""The start-up check: picks the fastest kernels that agree with the plain model, on every rank's device."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchft.errors import TrainingError
from torchft.kernels.attention import (
    FLASH_VERSIONS,
    activate_flash,
    cpu_attention,
    flash_attention,
    flash_is_active,
)
from torchft.kernels.compile import FIX, is_out_of_memory, summary
from torchft.kernels.cuda_graph import record_cuda_graph
from torchft.kernels.fused_adamw import fused_adamw
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import FusedExperts, GroupedMM, Groups, LoopedMM
from torchft.kernels.fused_loss import FusedLoss, chunk_rows
from torchft.model import nf4
from torchft.model.args import ModelArgs
from torchft.model.attention import plain_attention
from torchft.model.batch import Paths, make_batch, trace_paths
from torchft.model.generation import Budget, Request, run_requests
from torchft.model.head import Head
from torchft.model.kv_cache import GROWTH
from torchft.model.lora import adapter_off, cast_weights, linears, use_float8
from torchft.model.moe import Experts, MoE
from torchft.model.rope import query_scale, rotation
from torchft.model.sampling import Sampling
from torchft.model.transformer import (
    AttentionKernel,
    Block,
    BlockKernel,
    Context,
    Kernels,
    Llama,
    RecordGraph,
)

Results = dict[str, Tensor]

# A kernel's relative error may be twice the plain implementation's in the same dtype, plus this.
_SLACK = 2e-3
FEW_TOKENS = 256
_WINDOW = 25
GRAPHS: dict[str, dict[str, RecordGraph]] = {"cuda": {"CUDA graph": record_cuda_graph}}

logger = logging.getLogger(__name__)

T = TypeVar("T")
Check = Callable[[], str | None]
OnAllRanks = Callable[[Check], list[str | None]]  # runs a check on every rank, and gives each one's result

_ABSENT = "it is not installed, or is not for this GPU"


@dataclass(frozen=True)
class Checks:
    """Compiled kernels are checked at the model's real widths, so that training reuses their graphs."""

    args: ModelArgs
    build: Callable[[ModelArgs], Llama]  # on the meta device, with the run's adapter and quantization
    device: torch.device
    dtype: torch.dtype
    tokens: int = FEW_TOKENS  # Inductor tunes a graph for the size that it first sees
    inference: bool = True  # whether the run has no-grad passes, which compile to separate graphs
    adapter_off: bool = False  # whether some of those are without the adapter, which is one more graph

    def attention(self, kernel: AttentionKernel) -> str | None:
        args, random = self.args, self._random()
        tokens = self.tokens if self.device.type == "cuda" else FEW_TOKENS  # a GPU's tiles are large
        paths = self._paths(tokens)
        heads = {"queries": args.n_heads, "keys": args.n_kv_heads, "values": args.n_kv_heads}
        inputs = {name: random(tokens, count, args.head_dim) for name, count in heads.items()}
        grad = random(tokens, args.n_heads, args.head_dim)

        def run(kernel: AttentionKernel, dtype: torch.dtype) -> Results:
            leaves = {name: _leaf(x, dtype) for name, x in inputs.items()}
            q, k, v = leaves.values()
            results = _differentiate(kernel(q, k, v, paths), grad, leaves)
            if args.sliding_window:  # one that slides here. It ends inside a shared prefix for some queries
                slid = _differentiate(kernel(q, k, v, paths, _WINDOW), grad, leaves)
                results |= {f"{name} under a window": value for name, value in slid.items()}
            return results

        return self._compare(partial(run, kernel), partial(run, plain_attention))

    def block(self, kernel: FusedBlock, attention: AttentionKernel) -> str | None:
        """One block of each kind: with and without experts, and with each form of adapter."""
        args, tokens = (self.args, self.tokens) if kernel.compiled else (_shrink(self.args), FEW_TOKENS)
        if args.n_experts:  # every token takes both, or rounding would decide which
            args = replace(args, n_experts=2, experts_per_token=2)
        faults = (self._block(block, tokens, kernel, attention) for block in self._kinds_of_block(args))
        return next(filter(None, faults), None)

    def experts(self, kernel: FusedExperts) -> str | None:
        """The experts get unequal numbers of tokens, and one gets none."""
        args, random = replace(_shrink(self.args), n_experts=5, experts_per_token=2), self._random()
        x, grad, weights = random(FEW_TOKENS, args.dim), random(FEW_TOKENS, args.dim), random(FEW_TOKENS, 2)
        chosen = (
            (random(FEW_TOKENS, 5) - torch.tensor([0, 1, 99, 2, 0.5], device=self.device)).topk(2).indices
        )

        def run(original: Experts, kernel: Callable[..., Tensor], dtype: torch.dtype) -> Results:
            cast_weights(experts := copy.deepcopy(original), dtype)
            inputs = {"the input": _leaf(x, dtype), "the router's weights": _leaf(weights, torch.float32)}
            result = kernel(experts, inputs["the input"], chosen, inputs["the router's weights"])
            return _differentiate(result, grad, inputs | _trained(experts))

        for experts in (b.mlp.experts for b in self._kinds_of_block(args) if isinstance(b.mlp, MoE)):
            if fault := self._compare(partial(run, experts, kernel), partial(run, experts, Experts.forward)):
                return fault
        return None

    def _block(
        self, original: Block, tokens: int, kernel: FusedBlock, attention: AttentionKernel
    ) -> str | None:
        args, random, paths = original.args, self._random(seed=1), self._paths(tokens)
        x, grad = random(tokens, args.dim), random(tokens, args.dim)
        positions = torch.arange(tokens, device=self.device)
        (cos, sin), scale = rotation(args, positions), query_scale(args, positions)

        def run(kernel: BlockKernel | None, attention: AttentionKernel, dtype: torch.dtype) -> Results:
            block, leaf = copy.deepcopy(original), _leaf(x, dtype)
            cast_weights(block, dtype)
            if dtype != self.dtype:
                use_float8(block, False)
            context = Context(cos, sin, lambda q, k, v: attention(q, k, v, paths), scale)
            results = _differentiate(
                block(leaf, context, kernel), grad, {"the input": leaf} | _trained(block)
            )
            if self.inference:
                with torch.no_grad():
                    results["the result without gradients"] = block.eval()(leaf.detach(), context, kernel)
            if self.adapter_off:
                with torch.no_grad(), adapter_off(block):
                    results["the result without the adapter"] = block.eval()(leaf.detach(), context, kernel)
            return results

        return self._compare(partial(run, kernel, attention), partial(run, None, plain_attention))

    def loss(self, kernel: FusedLoss) -> str | None:
        """Uses two chunks of rows. Some rows have several labels, or the same label twice."""
        # Only the logits go into the compiled graph, so a narrow output layer will do.
        vocab_size, rows = (self.args.vocab_size, self.tokens) if kernel.compiled else (500, FEW_TOKENS)
        kernel, random = replace(kernel, chunk_rows=rows // 2 + 1), self._random()
        nodes = np.concatenate([np.arange(rows), np.arange(0, rows, 7), np.arange(0, rows, 5)])
        labels = (nodes * 7919 + (np.arange(len(nodes)) % 3 == 0)) % vocab_size
        positions = torch.arange(rows)
        batch = make_batch(positions, positions, self._paths(rows), np.stack([nodes, labels, 0 * nodes]))
        batch = batch.to(self.device)
        hidden, weight, grad = random(rows, 16), random(vocab_size, 16), random(len(nodes))

        def run(kernel: FusedLoss | None, dtype: torch.dtype) -> Results:
            lm_head = nn.Linear(16, vocab_size, bias=False, device="meta")
            lm_head.weight = nn.Parameter(weight.to(dtype))
            leaves = {"the hidden states": _leaf(hidden, dtype), "the output layer": lm_head.weight}
            head = Head(leaves["the hidden states"], lm_head, batch, kernel)
            summed = _differentiate(head.loss_sum(), grad[0], leaves)
            results = {f"{name} in loss_sum": value for name, value in summed.items()}
            return results | _differentiate(head.log_probs(), grad, leaves)

        return self._compare(partial(run, kernel), partial(run, None))

    def adamw(self, weight_dtype: torch.dtype, state_dtype: torch.dtype) -> str | None:
        """Compare with torch's fp32 AdamW. Values must round to a neighbour, with no bias on average."""
        random, dtypes = self._random(), (weight_dtype, weight_dtype, state_dtype, state_dtype)
        grad, *stored = ((0.5 + random(2**20).abs()).bfloat16().to(dtype) for dtype in dtypes)
        weight, exp_avg, exp_avg_sq = exact = [x.float().clone() for x in stored]
        weight.grad = grad.float()
        optimizer = torch.optim.AdamW([weight], lr=1e-4, betas=(0.9, 0.999), weight_decay=1.0, foreach=False)
        optimizer.state[weight] = {"step": torch.tensor(2.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        before = [x.float().clone() for x in stored]
        optimizer.step()
        fused_adamw([(grad, *stored)], [3], [1], optimizer.param_groups[0])
        names = ("the weights", "the first moments", "the second moments")
        for name, found, expected, start in zip(names, stored, exact, before, strict=True):
            error, change = found - expected, expected - start
            near = (error.abs() <= expected.abs() * 2**-7 + 1e-6).all()
            if not (near and (error * change.sign()).mean().abs() <= 0.05 * change.abs().mean()):
                return f"{name} differ from torch's AdamW"
        return None

    def graph(self, record: RecordGraph, kernels: Kernels) -> str | None:
        """Each replay must give what a call does, while a small model's sequences end and its cache grows."""
        errors: list[Tensor] = []

        def checked(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
            def replay_and_compare() -> Tensor:
                found, expected = replay().clone(), forward()
                errors.append((found - expected).norm() / expected.norm())
                return expected

            replay = record(forward)
            return replay_and_compare

        llama = self.build(replace(_shrink(self.args), vocab_size=256, padding_id=None))
        del llama.model.layers[2:]
        self._fill(llama, self._random())
        llama.eval().kernels = replace(kernels, graph=checked)
        requests = [Request([*range(length)], count) for length, count in [(3, 3), (4, 6), (5, GROWTH + 4)]]
        for _ in run_requests(llama, requests, Sampling(), lambda _: False, Budget(8 * GROWTH), self.device):
            pass
        error = float(torch.stack(errors).max())
        return None if error <= 10 * _SLACK else f"the logits differ from plain PyTorch's by {error:.1%}"

    def _compare(
        self, kernel: Callable[[torch.dtype], Results], plain: Callable[[torch.dtype], Results]
    ) -> str | None:
        # The reference must not use the flash kernel that is being checked.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            expected = plain(torch.float32)
            rounding = {} if self.dtype == torch.float32 else _errors(plain(self.dtype), expected)
        for name, error in _errors(kernel(self.dtype), expected).items():
            if not error <= 2 * rounding.get(name, 0) + _SLACK:
                return f"{name} differs from plain PyTorch's by {error:.1%}"
        return None

    def _random(self, seed: int = 0) -> Callable[..., Tensor]:
        """Draws normally distributed values that the compute dtype represents exactly."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return lambda *shape: torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)

    def _paths(self, nodes: int) -> Paths:
        """A prefix tree of sequences of unequal lengths, two of which share a prefix with another."""
        own, shared = [37, nodes - 55, 9, 9], [0, 30, 12, 0]
        return trace_paths([a + b for a, b in zip(own, shared, strict=True)], shared)[0].to(self.device)

    def _kinds_of_block(self, args: ModelArgs) -> Iterator[Block]:
        kinds = {}
        for block in self.build(args).blocks:
            shapes = [(name, weight.shape) for name, weight in block.named_parameters()]
            kinds[(*shapes, *(layer.lora_scale for layer in linears(block)))] = block
        for block in map(copy.deepcopy, kinds.values()):  # copies, so that each is freed after its turn
            self._fill(block, self._random())
            yield block

    def _fill(self, module: nn.Module, random: Callable[..., Tensor]) -> None:
        """Make all its weights, including the adapter's, large enough to affect the output."""
        cast_weights(module, self.dtype)
        module.to_empty(device=self.device)
        for weight in module.parameters():
            values = random(*weight.shape)
            weight.data.copy_(1 + values / 4 if weight.ndim == 1 else values * weight.shape[1] ** -0.5)
        for layer in linears(module):
            if layer.lora_B is not None:
                layer.lora_B.data.mul_(0.5 / layer.lora_scale)
            if layer.quantized:
                values = random(layer.out_features, layer.in_features) * layer.in_features**-0.5
                layer.weight.data.copy_(nf4.pack(values))


def _shrink(args: ModelArgs) -> ModelArgs:
    """For uncompiled kernels, a small block runs the same code paths and is much cheaper to check."""
    narrow = replace(args, dim=min(args.dim, 128), ffn_dim=min(args.ffn_dim, 256), n_heads=4, n_kv_heads=2)
    return replace(narrow, expert_ffn_dim=min(args.expert_ffn_dim, 64))


def _trained(module: nn.Module) -> Results:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def _leaf(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype).requires_grad_()


def _differentiate(result: Tensor, grad: Tensor, leaves: Results) -> Results:
    """The result and the gradients of `leaves`. A missing gradient counts as zero."""
    grads = torch.autograd.grad(
        result, list(leaves.values()), grad.to(result.dtype, copy=True), materialize_grads=True
    )
    return {"the result": result.detach()} | {
        f"the gradient of {name}": g for name, g in zip(leaves, grads, strict=True)
    }


def _errors(found: Results, expected: Results) -> dict[str, float]:
    return {name: float((found[name] - x).norm() / x.norm()) for name, x in expected.items()}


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
        name: FusedBlock(compiled, compiled and fold_lora, groups)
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
    reads_counts = checks.args.n_experts and not (block and groups is GroupedMM)  # which a graph cannot do
    if generates and device.type in GRAPHS and not reads_counts:
        graph = first_passing(
            "decoding", GRAPHS[device.type], lambda _, record: checks.graph(record, kernels)
        )
        kernels = replace(kernels, graph=graph)

    logger.info("kernels: %s", "; ".join(f"{part}: {name}" for part, name in names.items()))
    names.pop("decoding", None)  # a resume compares the others, which decide the weights
    _, newer_gpus = FLASH_VERSIONS["FlashAttention 4"]
    if switch_flash and names["attention"] == "FlashAttention 2" and _capability(device) in newer_gpus:
        logger.info("attention on long sequences would be faster on this GPU with: pip install flash-attn-4")
    return Selection(kernels, adamw is not None, names)


def _attention_kernels(checks: Checks, switch_flash: bool) -> dict[str, AttentionKernel]:
    """The same list on every rank, whatever its GPU."""
    if checks.device.type == "cpu":
        return {"CPU flash": cpu_attention}
    has_flash = checks.device.type == "cuda" and checks.dtype != torch.float32
    versions = [version for version in FLASH_VERSIONS if switch_flash or flash_is_active(version)]
    return dict.fromkeys(versions, flash_attention) if has_flash else {}


def _check_attention(checks: Checks, name: str, kernel: AttentionKernel) -> str | None:
    if name in FLASH_VERSIONS and not activate_flash(name, _capability(checks.device)):
        return _ABSENT
    return checks.attention(kernel)


def _expert_kernels(checks: Checks) -> dict[str, Callable[[Tensor], Groups]]:
    has_grouped = checks.device.type == "cuda" and checks.dtype == torch.bfloat16
    return {"grouped": GroupedMM, "looped": LoopedMM} if has_grouped else {"looped": LoopedMM}


def _check_experts(checks: Checks, name: str, groups: Callable[[Tensor], Groups]) -> str | None:
    if groups is GroupedMM and _capability(checks.device) not in (9, 10):  # torch loops on the others too
        return _ABSENT
    return checks.experts(FusedExperts(groups))


def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _attempt(check: Check) -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return check()
    except Exception as error:
        if is_out_of_memory(error):  # which does not mean that the kernel is wrong
            raise torch.OutOfMemoryError(f"out of memory while checking the kernels: {error}") from error
        return str(error).removesuffix(FIX) if isinstance(error, TrainingError) else summary(error)
