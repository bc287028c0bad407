"""On one GPU of 80 GB: the GPU tests, then torchft beside transformers + PEFT, with random weights.

python -m benchmarks.gpu          nothing is downloaded
python -m benchmarks.gpu --tiny   the same runs on the debug model, on any device, without the tests
"""

import argparse
import gc
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from torchft import Config, DtypePolicy, Trainer
from torchft.config.files import shipped_configs
from torchft.memory.plan import choose_layout
from torchft.train.hardware import peak_memory, total_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP, MEASURED, SEQUENCES = 2, 4, 4  # steps, steps, and sequences a step

LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "rope_theta": 5e5, "max_position_embeddings": 8192}
LLAMA_8B = LLAMA_3 | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_3B = LLAMA_3 | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "tie_word_embeddings": True,
}
WORKS = [("8B LoRA", LLAMA_8B, "lora"), ("8B QLoRA", LLAMA_8B, "qlora"), ("3B full", LLAMA_3B, "full")]


class Measured(Exception):
    """Leaves a Trainer without the checkpoint that an orderly stop would write."""


def write_model(folder, shape):
    """The debug model's folder, with another shape."""
    shutil.copytree(shipped_configs() / "debug_model", folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | shape))
    return folder


def generated_tokens(length):
    """[steps, sequences, length]. First tokens differ, so that no prefix is shared."""
    tokens = torch.randint(
        256, (WARM_UP + MEASURED, SEQUENCES, length), generator=torch.Generator().manual_seed(0)
    )
    tokens[:, :, 0] = torch.arange(SEQUENCES)
    return tokens


def forget_memory():
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def rate_of(steps, tokens):
    """Tokens a second, from an iterator that takes a step each time it is advanced."""
    times = []
    for _ in range(len(tokens)):
        next(steps)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    return tokens[0].numel() / median(times[step] - times[step - 1] for step in range(WARM_UP, len(times)))


def run_torchft(model, kind, tokens):
    """Tokens a second, peak bytes, and the planner's estimate of those."""
    length = tokens.shape[-1]
    sections = {
        "run": {"dir": str(model.parent / "run")},
        "model": {"source": str(model), "init": "random", "quantize": "nf4" if kind == "qlora" else None},
        "data": {"max_seq_len": length, "shuffle": False, "cache_dir": str(model.parent / "cache")},
        "train": {"global_batch_size": SEQUENCES},
    }
    config = Config.from_dict(sections | ({} if kind == "full" else {"adapter": {}}))
    records = [{"input_ids": ids} for ids in tokens.flatten(0, 1).tolist()]
    try:
        with Trainer(config, train_data=records) as trainer:
            rate = rate_of(trainer.steps(), tokens)
            device = {"ranks": 1, "device_bytes": total_memory(DEVICE, 1), "device_type": DEVICE.type}
            plan = choose_layout(
                trainer.config, trainer.model.args, DtypePolicy.named("auto", DEVICE), **device
            )
            raise Measured(rate, peak_memory(DEVICE), plan.peak_bytes)
    except Measured as measured:
        return measured.args


def peer_steps(model, kind, tokens, recompute):
    """A plain loop in the same precision, a sequence at a time, with SDPA and fused AdamW."""
    policy = DtypePolicy.named("auto", DEVICE)
    with DEVICE:
        peer = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(model), dtype=policy.storage(kind == "full")
        )
    if recompute:
        peer.gradient_checkpointing_enable({"use_reentrant": False})
    if kind != "full":
        peer = get_peft_model(peer, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    weights = [weight for weight in peer.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-5, weight_decay=0, fused=True)
    for step in tokens.to(DEVICE):
        for ids in step.split(1):
            with torch.autocast(DEVICE.type, policy.compute, enabled=policy.compute != torch.float32):
                loss = peer(input_ids=ids, labels=ids, use_cache=False).loss
            (loss / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def run_peer(model, kind, tokens):
    """Tokens a second and peak bytes. It recomputes only if it must."""
    for recompute in (False, True):
        forget_memory()
        try:
            return rate_of(peer_steps(model, kind, tokens, recompute), tokens), peak_memory(DEVICE)
        except torch.OutOfMemoryError:
            continue
    raise SystemExit("transformers does not fit this GPU")


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true")
    tiny, started = parser.parse_args(argv).tiny, time.perf_counter()
    if not tiny:
        if DEVICE.type != "cuda":
            parser.error("there is no GPU: --tiny runs on a CPU")
        subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/model/test_device.py"], check=True)

    tokens, peers = generated_tokens(32 if tiny else 4096), {}
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"{'':10}{'tokens/s':>10}{'peer':>10}{'ratio':>7}{'peak GiB':>10}{'planned':>9}{'peer':>7}")
    for name, shape, kind in WORKS:
        with tempfile.TemporaryDirectory() as folder:
            model = write_model(Path(folder, "model"), {} if tiny else shape)
            forget_memory()
            rate, peak, planned = run_torchft(model, kind, tokens)
            peers[kind] = peers["lora"] if kind == "qlora" else run_peer(model, kind, tokens)
        peer_rate, peer_peak = peers[kind]
        memory = f"{peak / 2**30:10.2f}{planned / 2**30:9.2f}{peer_peak / 2**30:7.2f}"
        print(f"{name:10}{rate:10.0f}{peer_rate:10.0f}{rate / peer_rate:7.2f}{memory}", flush=True)
    print("QLoRA's peer is the unquantized LoRA run, since PEFT has no 4-bit weights without bitsandbytes.")
    print(f"{time.perf_counter() - started:.0f} s in all")


if __name__ == "__main__":
    main()
