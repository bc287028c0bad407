"""torchft's speed and memory, with random weights."""

import time
from contextlib import contextmanager, suppress

import torch

from benchmarks.gpu import inputs
from benchmarks.gpu.inputs import DEVICE, LLAMA_8B, MAX_TOKENS, SEQUENCES
from benchmarks.gpu.job import Failed
from benchmarks.gpu.timing import STEPS, WARM_UP, print_top_kernels, rate_of, timed
from torchft import Config, DtypePolicy
from torchft.distributed.device import peak_memory, total_memory
from torchft.memory.job import Job
from torchft.memory.planner import Plan

LONG_TOKENS, SMALL_CARD_BYTES = 81_920, 24 * 2**30


class Measured(Exception):
    """Leaves a Trainer without the checkpoint that an orderly stop would write."""


@contextmanager
def measuring(job, shape, overrides, count=STEPS):
    """Report a LoRA run's rate. Yields its Trainer, the measured steps' metrics, and a step to spare."""
    from torchft import Trainer  # takes seconds, which the other parts need not wait

    sections = {
        "run": {"dir": str(job.path("run"))},
        "model": {"source": str(inputs.write_model(job, shape)), "init": "random"},
        "adapter": {},
        "data": {} if job.tiny else {"max_seq_len": MAX_TOKENS},
        "train": {"steps": count + 1},
    }
    started = time.perf_counter()
    with suppress(Measured), Trainer(Config.from_dict(sections).replace(overrides)) as trainer:
        opening, steps, config = time.perf_counter() - started, trainer.steps(), trainer.config
        print(
            f"{config.precision.policy}, {config.train.micro_batch_tokens:,} tokens a micro-batch, "
            f"recompute {config.parallel.recompute}"
        )
        seconds, metrics = zip(*[timed(steps) for _ in range(count)], strict=True)
        print(f"{opening + seconds[0]:.1f} s to the first step, {opening:.1f} s of them to open the run")
        if skipped := [each.step for each in metrics if each.skipped]:
            raise Failed(f"the loss or gradient was not finite in steps {skipped}")
        rate, peak = rate_of(seconds, [each.tokens for each in metrics]), peak_memory(DEVICE)
        line = f"{rate:,.0f} tokens/s, peak {peak / 2**30:.2f} GiB, last loss {metrics[-1].loss:.4f}"
        job.report(line, rate=rate, peak=peak)
        yield trainer, metrics[WARM_UP:], steps
        raise Measured


def fixed_length(job, shape=LLAMA_8B, overrides=None):
    data = {
        "data.train": inputs.write_tokens(job, STEPS + 1),
        "data.shuffle": False,
        "train.global_batch_size": SEQUENCES,
    }
    with measuring(job, shape, data | (overrides or {})) as (trainer, metrics, steps):
        report_plan(job, trainer, metrics[0].tokens // SEQUENCES)
        print_top_kernels(steps)


def long_sequence(job):
    """The allocator is capped, and the planner chooses the layout for that much memory."""
    length, count = 96 if job.tiny else LONG_TOKENS, WARM_UP + 2
    if DEVICE.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(SMALL_CARD_BYTES / total_memory(DEVICE, 1), 1.0))
    tokens = torch.randint(256, (count + 1, length), generator=torch.Generator().manual_seed(0))
    overrides = {
        "model.quantize": "nf4",
        "data.train": inputs.write_records(job, ({"input_ids": ids} for ids in tokens.tolist())),
        "data.max_seq_len": length,
        "train.global_batch_size": 1,
    }
    if job.tiny:
        overrides |= {
            "train.micro_batch_tokens": 32,
            "parallel": {"recompute": "full", "offload_activations": True},
        }
    with measuring(job, LLAMA_8B | {"max_position_embeddings": 2**17}, overrides, count) as (trainer, *_):
        report_plan(job, trainer, length)


def report_plan(job, trainer, longest):
    config = trainer.config
    policy = DtypePolicy.named(config.precision.policy, DEVICE)
    asked = Job(config, trainer.model.args, policy, 1, DEVICE.type, longest, total_memory(DEVICE, 1))
    planned = Plan.of(asked).peak_bytes
    error = planned / peak_memory(DEVICE) - 1
    job.report(f"planned {planned / 2**30:.2f} GiB ({error:+.1%})", planner_error=error)


def chats(job, shared_prompt=False):
    batch = 4 if job.tiny else 32
    overrides = {
        "model.tokenizer": job.tokenizer,
        "data.train": job.chats or inputs.write_chats(job, batch * (STEPS + 1)),
        "data.system": inputs.system_prompt(job) if shared_prompt else None,
        "train.global_batch_size": batch,
    }
    with measuring(job, LLAMA_8B, overrides) as (_, metrics, steps):
        tokens = sum(each.tokens for each in metrics)
        computed = sum(each.computed_tokens for each in metrics) / tokens
        length = tokens / sum(each.examples for each in metrics)
        job.report(f"{computed:.1%} of the tokens computed, {length:,.0f} tokens a chat", computed=computed)
        print_top_kernels(steps)
