"""Other libraries on the same shapes and tokens. Imports are late: one may be missing, or patch another."""

import gc
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import torch

from benchmarks.gpu import inputs
from benchmarks.gpu.inputs import DEVICE, LLAMA_3B, LLAMA_8B
from benchmarks.gpu.job import Failed, Skipped
from benchmarks.gpu.timing import STEPS, rate_of, timed
from torchft import DtypePolicy
from torchft.distributed.device import peak_memory

# torchft's defaults.
LORA = {
    "r": 16,
    "lora_alpha": 32,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}


def require(*packages, gpu=False):
    if missing := [name for name in packages if not find_spec(name)]:
        raise Skipped(f"{missing[0]} is not installed")
    if gpu and DEVICE.type != "cuda":
        raise Skipped(f"{packages[0]} needs a GPU")
    print(", ".join(f"{name} {version(name)}" for name in packages))


def train(model, tokens, lr):
    """A plain loop in torchft's precision, a sequence at a time, with fused AdamW. Yields the losses."""
    compute = DtypePolicy.named("auto", DEVICE).compute
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=lr, weight_decay=0, fused=True)
    for step in tokens.to(DEVICE):
        total = 0
        for ids in step.split(1):
            with torch.autocast(DEVICE.type, compute, enabled=compute != torch.float32):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss / len(step)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield total


def measure(job, build, lr=2e-4):
    """`build(recompute)` makes the model. It recomputes only if it must."""
    tokens = inputs.random_tokens(job, STEPS)
    for recompute in (False, True):
        try:
            steps = train(build(recompute), tokens, lr)
            seconds, losses = zip(*[timed(steps) for _ in tokens], strict=True)
            break
        except torch.OutOfMemoryError:
            if recompute:
                raise
        steps = None
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if not losses[-1].isfinite():
        raise Failed("the loss is not finite")
    rate, peak = rate_of(seconds, [step.numel() for step in tokens]), peak_memory(DEVICE)
    line = (
        f"{rate:,.0f} tokens/s, peak {peak / 2**30:.2f} GiB, last loss {losses[-1]:.4f}, "
        f"{'with' if recompute else 'no'} recomputation"
    )
    job.report(line, rate=rate, peak=peak)


def build_transformers(folder, recompute, lora=True):
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = DtypePolicy.named("auto", DEVICE).storage(trainable=not lora)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(**LORA))


def build_unsloth(folder, recompute):
    from unsloth import FastLanguageModel

    checkpointing = {"use_gradient_checkpointing": "unsloth" if recompute else False}
    model, _ = FastLanguageModel.from_pretrained(
        model_name=str(folder),
        max_seq_length=inputs.MAX_TOKENS,
        dtype=DtypePolicy.named("auto", DEVICE).frozen,
        load_in_4bit=False,
        **checkpointing,
    )
    return FastLanguageModel.get_peft_model(model, **LORA, **checkpointing)


def transformers(job):
    require("transformers")
    measure(job, partial(build_transformers, inputs.write_model(job, LLAMA_3B), lora=False), lr=2e-5)


def peft(job):
    require("peft", "transformers")
    measure(job, partial(build_transformers, inputs.write_model(job, LLAMA_8B)))


def liger(job):
    require("liger_kernel", "peft", "transformers", gpu=True)
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()  # RoPE, RMSNorm, SwiGLU and the fused linear cross-entropy
    measure(job, partial(build_transformers, inputs.write_model(job, LLAMA_8B)))


def unsloth(job):
    require("unsloth", gpu=True)
    import_module("unsloth")  # one that cannot start should fail before 16 GB are written
    folder = inputs.write_model(job, LLAMA_8B)
    inputs.write_weights(folder)
    measure(job, partial(build_unsloth, folder))
