"""Tiny Llamas and examples in memory, for tests of the model itself."""

from dataclasses import replace
from itertools import count
from random import Random

import numpy as np
import torch

from torchft.config import AdapterConfig
from torchft.data.examples import Example, TokenSequence
from torchft.data.loader import build_micro_batch, padding_batch
from torchft.generation.cache import CacheBudget
from torchft.generation.sampling import Sampling
from torchft.generation.scheduler import Request, Scheduler
from torchft.kernels.attention import cpu_attention
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_loss import FusedLoss
from torchft.kernels.startup_check import Checks
from torchft.model.adapter import add_adapter
from torchft.model.args import ModelArgs
from torchft.model.execution import Execution, Kernels
from torchft.model.linear import layer_formats, named_linears, use_float8, use_formats
from torchft.model.transformer import Llama

ARGS = ModelArgs(vocab_size=97, dim=64, ffn_dim=128, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=16)
EXPERTS = {"n_experts": 5, "experts_per_token": 2, "expert_ffn_dim": 24}
GPT_OSS = EXPERTS | {"attention_sinks": True, "mlp_bias": True, "interleaved_experts": True}
GPT_OSS |= {"swiglu_limit": 1.0, "swiglu_alpha": 1.702, "sliding_window": 7, "sliding_layers": (0,)}
GEMMA = {"post_norm": True, "zero_centered_norm": True, "qk_norm": True, "activation": "gelu_tanh"}
GEMMA |= {"attention_scale": 0.4, "sliding_window": 7, "sliding_layers": (0,), "sliding_rope_theta": 50.0}
PHI = {"fused_projections": True, "rotary_dim": 12, "nope_layers": (1,)}
PLAIN, FUSED = Kernels(), Kernels(cpu_attention, FusedBlock(), FusedLoss())
COMPILED = Kernels(cpu_attention, FusedBlock(compiled=True, fold_lora=True), FusedLoss(compiled=True))


def random_llama(adapter=None, quantize=False, dtype=torch.float32, kernels=FUSED, float8=False, **changes):
    """Every weight is large and random, the adapter's too: small ones hide mistakes."""
    torch.manual_seed(0)
    llama = Llama(replace(ARGS, **changes))
    llama.execution.kernels = kernels
    use_float8(llama, float8)
    if adapter is not None:
        add_adapter(llama, AdapterConfig(**{"rank": 4, "alpha": 6.0} | adapter))
    for name, weight in llama.named_parameters():
        weight.data.normal_(float(name.endswith("norm.weight")), 0.15)
    llama.to(dtype)
    if quantize:
        pack_weights(llama, layer_formats(llama, "nf4"))
    return llama


def pack_weights(llama, formats):
    """Round the named layers' weights to their formats."""
    for name, weight_format in formats.items():
        layer = named_linears(llama)[name]
        packed = weight_format.pack(layer.weight.data)
        layer.use_format(weight_format)
        layer.weight.data.copy_(packed)


def set_recompute(llama, mode, **how):
    """Change how a Llama saves memory, and keep its kernels."""
    llama.execution = Execution(llama.execution.kernels, mode, **how)


def checks_for(device="cpu", dtype=torch.float32, adapter=None, quantize=False, float8=False, **changes):
    """The start-up checks of a tiny Llama."""

    def build(args):
        with torch.device("meta"):
            llama = Llama(args)
            if adapter is not None:
                add_adapter(llama, AdapterConfig(**{"rank": 4, "alpha": 6.0} | adapter))
        if quantize:
            use_formats(llama, layer_formats(llama, "nf4"))
        use_float8(llama, float8)
        return llama

    return Checks(replace(ARGS, **changes), build, torch.device(device), dtype)


def example(id, *sequences, prompt=1):
    """Each sequence's tokens after the first `prompt` are supervised."""
    parts = [TokenSequence(np.array(s, np.uint32), np.arange(len(s)) >= prompt) for s in sequences]
    return Example(id, tuple(parts))


def random_batch(lengths=(9, 14, 5), prefix=6, seed=0, share=True, vocab_size=ARGS.vocab_size):
    """Sequences of a common prefix and `lengths` more tokens, supervised from inside the prefix on."""
    random = np.random.default_rng(seed)
    common = random.integers(vocab_size, size=prefix)
    sequences = [[*common, *random.integers(vocab_size, size=length)] for length in lengths]
    return build_micro_batch(
        [example(i, s, prompt=3) for i, s in enumerate(sequences)], share=share, seed=seed
    )


def loss_sum(batch, head):
    return head.loss_sum()


def loss_and_gradients(llama, batch, objective=loss_sum):
    llama.zero_grad()
    loss = llama(batch, objective)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in llama.named_parameters() if p.requires_grad}


def assert_near(found, expected, tolerance=1e-5):
    """Each tensor of a dict or list is within `tolerance` of its reference, relative to that one's norm."""
    if not isinstance(expected, dict):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    assert found.keys() == expected.keys() and expected
    for key, reference in expected.items():
        reference = reference.detach().double().cpu()
        assert found[key].shape == reference.shape, key
        assert (found[key].detach().cpu() - reference).norm() <= tolerance * reference.norm(), key


def kept_bytes(llama, batch):
    """How much a forward pass keeps for backward, apart from parameters."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        llama(batch, loss_sum)
    weights = {weight.data_ptr() for weight in llama.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def padding():
    return padding_batch(Example(0, (TokenSequence(np.zeros(2), np.zeros(2)),)), seed=0)


def some_prompts(count=12):
    """Of unequal lengths. Some share a prefix, one is a prefix of another, and two are equal."""
    draw = Random(0)
    own = [[draw.randrange(97) for _ in range(draw.randint(1, 20))] for _ in range(count - 3)]
    prompts = [[9] * draw.choice([0, 10]) + tail for tail in own]
    return [*prompts, [9] * 4, prompts[0], [5] * 70]


def replies(llama, prompts, max_tokens=30, *, stop_ids=(), budget=(10**6, 2048), seeds=None, **sampling):
    """The ids of each prompt's reply."""
    requests = [
        Request(list(prompt), max_tokens, seed)
        for prompt, seed in zip(prompts, seeds or count(), strict=False)
    ]
    device, stops = next(llama.parameters()).device, lambda reply: reply[-1] in stop_ids
    cache_tokens, prefill_tokens = budget
    cache = CacheBudget.of(llama, torch.float32, most_tokens=cache_tokens)
    passes = Scheduler(llama, device, cache, prefill_tokens).run(requests, Sampling(**sampling), stops)
    assert sum(map(len, passes)) == len(prompts)
    return [request.reply for request in requests]
