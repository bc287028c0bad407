"""The parts by name. As a program, it is one part's process."""

import json
import logging
import subprocess
import sys
import traceback
from functools import partial

from benchmarks.gpu import commands, peers, speed
from benchmarks.gpu.inputs import GEMMA_3_4B, LLAMA_3B, QWEN3_30B_A3B
from benchmarks.gpu.job import Failed, Job, Skipped
from torchft import UserError


def gpu_tests(job):
    if code := subprocess.run([sys.executable, "-m", "pytest", "-q", "--gpu"]).returncode:
        raise Failed(f"pytest exited with code {code}")
    job.report("passed")


ON_ATTENTION = {"model.quantize": "nf4", "adapter.targets": ["q_proj", "k_proj", "v_proj", "o_proj"]}
PARTS = {
    "tests": (gpu_tests, "the tests that need a GPU"),
    "lora": (speed.fixed_length, "8B LoRA in bf16, 4 x 4,096 tokens a step"),
    "fp8": (partial(speed.fixed_length, overrides={"precision.policy": "fp8-mixed"}), "8B LoRA in float8"),
    "qlora": (partial(speed.fixed_length, overrides={"model.quantize": "nf4"}), "8B QLoRA"),
    "full": (partial(speed.fixed_length, shape=LLAMA_3B, overrides={"adapter": None}), "3B, all weights"),
    "experts": (
        partial(speed.fixed_length, shape=QWEN3_30B_A3B, overrides=ON_ATTENTION),
        "Qwen3-30B-A3B in NF4, with LoRA on attention",
    ),
    "windows": (partial(speed.fixed_length, shape=GEMMA_3_4B), "Gemma 3 4B LoRA, with windows of 1,024"),
    "long": (speed.long_sequence, "8B QLoRA on one sequence of 81,920 tokens, within 24 GiB"),
    "chats": (speed.chats, "8B LoRA on chats of varied lengths"),
    "chats-shared": (partial(speed.chats, shared_prompt=True), "the chats, after one long system prompt"),
    "generate": (speed.generate, "8B with an adapter, generating for 256 sequences at once"),
    "grpo": (speed.grpo, "8B LoRA with GRPO: 32 prompts of 256 tokens, each with 8 replies of 256"),
    "peft": (peers.peft, "8B LoRA with transformers + PEFT"),
    "transformers": (peers.transformers, "3B, all weights, with transformers"),
    "liger": (peers.liger, "8B LoRA with transformers + PEFT + Liger"),
    "unsloth": (peers.unsloth, "8B LoRA with Unsloth"),
    "start": (commands.start, "seconds from `torchft train` to the first step, with 8B weights on disk"),
    "ranks": (commands.ranks, "two ranks' losses against one rank's, on a small model"),
    "resume": (commands.resume, "a SIGTERM and a resume against an undisturbed run, on a small model"),
}


def show_kernels_and_warnings():
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda log: log.levelno >= logging.WARNING or log.getMessage().startswith("kernels"))
    logger = logging.getLogger("torchft")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main(job):
    show_kernels_and_warnings()
    try:
        PARTS[job.part][0](job)
    except Skipped as reason:
        job.report(str(reason), skipped=True)
    except (Failed, UserError) as error:
        job.report(error=" ".join(str(error).split()))
        return 1
    except Exception as error:
        traceback.print_exc()
        job.report(error=f"{type(error).__name__}: {error}".splitlines()[0])
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Job(**json.loads(sys.argv[1]))))
