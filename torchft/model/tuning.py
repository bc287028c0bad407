"""Settings that change a model's speed and memory, and neither its results nor its parameters' names."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from torchft.errors import TrainingError
from torchft.model.args import ModelArgs
from torchft.model.attention import Kernel, cpu_attention, flash_attention, plain_attention
from torchft.model.block import Block, after_attention, before_attention
from torchft.model.llama import Llama
from torchft.model.paths import trace_paths

logger = logging.getLogger(__name__)


def set_recompute(llama: Llama, mode: Literal["none", "selective", "full"]) -> None:
    """Which blocks keep only their input, and run again in backward: none, every second one, or all."""
    for index, block in enumerate(llama.blocks):
        block.recompute = {"none": False, "selective": index % 2 == 0, "full": True}[mode]


def compile_blocks(llama: Llama, backend: str | Callable = "inductor") -> None:
    """Compile the two halves of a block. All blocks and all token counts share the graphs."""
    halves = _compile(before_attention, backend), _compile(after_attention, backend)
    for block in llama.blocks:
        block.halves = halves


def _compile(half: Callable, backend: str | Callable) -> Callable:
    import torch._dynamo
    import torch._functorch.config

    compiled = torch.compile(half, backend=backend, fullgraph=True)

    def run(block: Block, x: Tensor, *others: Tensor | None) -> Any:
        if len(x) < 2:  # a graph for any count of tokens does not cover one
            return half(block, x, *others)
        for tensor in (x, *others):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with (
            # Merging equal expressions would keep what backward means to make again, such as NF4 weights.
            torch._functorch.config.patch(cse=False),
            # A model needs up to three graphs of each half, and all models of a process share the limit.
            torch._dynamo.config.patch(recompile_limit=64),
        ):
            try:
                return compiled(block, x, *others)
            except torch._dynamo.exc.TorchDynamoException as error:
                raise TrainingError(
                    f"torch.compile failed ({str(error).strip().splitlines()[0]}). "
                    "It needs a C and a C++ compiler. To train without it, set parallel.compile = false"
                ) from error

    return run


def choose_attention(llama: Llama, device: torch.device, dtype: torch.dtype) -> None:
    """Use the device's fast kernel if it runs here and agrees with the plain form, and else say why not."""
    kernel = cpu_attention if device.type == "cpu" else flash_attention
    if kernel is flash_attention and dtype == torch.float32:
        fault: str | None = "flash attention has no fp32 form"
    else:
        fault = kernel_fault(kernel, llama.args, device, dtype)
    if fault:
        logger.info("attention uses SDPA, sequence by sequence: %s", fault)
    llama.attention = plain_attention if fault else kernel


def kernel_fault(kernel: Kernel, args: ModelArgs, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with a kernel's output or gradients, on paths of unequal lengths with shared prefixes."""
    paths, _ = trace_paths(lengths=[37, 70, 21, 9], shared=[0, 30, 12, 0])
    paths = paths.to(device)
    generator = torch.Generator().manual_seed(0)
    grad, *inputs = (
        torch.randn(sum(paths.own_lengths), heads, args.head_dim, generator=generator).to(device, dtype)
        for heads in (args.n_heads, args.n_heads, args.n_kv_heads, args.n_kv_heads)
    )

    def results(kernel: Kernel, dtype: torch.dtype) -> Tensor:
        q, k, v = (x.detach().to(dtype).requires_grad_() for x in inputs)
        with torch.enable_grad():
            out = kernel(q, k, v, paths)
        grads = torch.autograd.grad(out, (q, k, v), grad.to(dtype))
        return torch.cat([x.detach().float().flatten() for x in (out, *grads)])

    try:
        found = results(kernel, dtype)
    except RuntimeError as error:
        return f"the fast kernel cannot run here ({str(error).splitlines()[0]})"
    if torch._subclasses.fake_tensor.is_fake(found):  # a memory trace, which has no values to compare
        return None
    expected = results(plain_attention, torch.float32)
    difference = float((found - expected).norm() / expected.norm())
    if not difference < max(4 * torch.finfo(dtype).eps, 1e-3):
        return f"the fast kernel's results differ from the plain form's by {difference:.1%}"
    return None
