"""The memory that generation holds on a GPU, for 32 prompts of 2,000 tokens with 8 replies of 256 each.

python -m simulated_gpu H100 -- python -m benchmarks.kv_cache [--layers 32]

The layers have the attention of Llama 3.1 8B in bf16, and are otherwise small.
"""

import argparse

import torch

from torchft.generation.cache import CacheBudget
from torchft.generation.sampling import Sampling
from torchft.generation.scheduler import Request, Scheduler
from torchft.kernels.flash_cache import FlashCache
from torchft.model.args import ModelArgs
from torchft.model.execution import Kernels
from torchft.model.transformer import Llama

PROMPTS = 32
PROMPT_TOKENS = 2000
REPLIES = 8
REPLY_TOKENS = 256
GIB = 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    layers = parser.parse_args().layers
    args = ModelArgs(
        vocab_size=256, dim=256, ffn_dim=256, n_layers=layers, n_heads=32, n_kv_heads=8, head_dim=128
    )
    device = torch.device("cuda")
    llama = Llama(args).to(device, torch.bfloat16).eval()
    llama.execution.kernels = Kernels(cache=FlashCache)
    budget = CacheBudget.of(llama, torch.bfloat16, most_bytes=75 * GIB)
    requests = [
        Request([number] * PROMPT_TOKENS, REPLY_TOKENS) for number in range(PROMPTS) for _ in range(REPLIES)
    ]

    before = torch.cuda.memory_allocated()
    passes = Scheduler(llama, device, budget).run(requests, Sampling(), has_ended=lambda _: False)
    held = [torch.cuda.memory_allocated() - before for _ in passes]
    peak = torch.cuda.max_memory_allocated() - before
    print(f"{len(held)} passes over {layers} layers")
    print(f"held between passes: {max(held) / GIB:.3f} GiB, or {max(held) // budget.size.per_token:,} tokens")
    print(f"peak, with a pass's activations: {peak / GIB:.3f} GiB")


if __name__ == "__main__":
    main()
