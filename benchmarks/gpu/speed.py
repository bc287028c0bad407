"""The parts that measure torchft's speed and memory in training and generation, with random weights."""

import random
import time
from contextlib import contextmanager, suppress
from statistics import median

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
GRPO_STEPS = 4  # of which the first warms up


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
    """Measure steps of 4 sequences of the longest length, and hold their peak against the plan."""
    data = {
        "data.train": inputs.write_tokens(job, STEPS + 1),
        "data.shuffle": False,
        "train.global_batch_size": SEQUENCES,
    }
    with measuring(job, shape, data | (overrides or {})) as (trainer, metrics, steps):
        report_plan(job, trainer, metrics[0].tokens // SEQUENCES)
        print_top_kernels(steps)


def long_sequence(job):
    """Measure QLoRA on one long sequence. The planner chooses a layout for a capped allocator."""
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
    """Report the planner's peak for the layout that the run took, and its error against the real peak."""
    config = trainer.config
    policy = DtypePolicy.named(config.precision.policy, DEVICE)
    asked = Job(config, trainer.model.args, policy, 1, DEVICE.type, longest, total_memory(DEVICE, 1))
    planned = Plan.of(asked).peak_bytes
    error = planned / peak_memory(DEVICE) - 1
    job.report(f"planned {planned / 2**30:.2f} GiB ({error:+.1%})", planner_error=error)


def chats(job, shared_prompt=False):
    """Measure steps on chats of varied lengths, and report the share of their tokens that was computed."""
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


def unequal_prompts(count, mean_length):
    """Draw prompts of random ids, within half of `mean_length`. Equal lengths would hide a cost per shape."""
    draw = random.Random(0)
    lengths = [draw.randint(mean_length // 2, 3 * mean_length // 2) for _ in range(count)]
    return [[draw.randrange(256) for _ in range(length)] for length in lengths]


def generate(job):
    """Measure generation with an adapter, for many sequences at once."""
    from torchft import Trainer
    from torchft.generation.sampling import Sampling

    sequences, length, new = (4, 8, 4) if job.tiny else (256, 64, 256)
    sections = {
        "run": {"dir": str(job.path("run"))},
        "model": {"source": str(inputs.write_model(job, LLAMA_8B)), "init": "random"},
        "adapter": {},
        "data": {"train": str(inputs.SHIPPED_CHATS)},
        "eval": {"prompts": ["Hello"]},
    }
    prompts = unequal_prompts(sequences, length)
    with suppress(Measured), Trainer(Config.from_dict(sections)) as trainer:
        with trainer._engine.generating() as generator:
            generator.replies(prompts[:2], Sampling(4))  # warms up
            before, began = generator.tokens, time.perf_counter()
            generator.replies(prompts, Sampling(new))
            tokens = generator.tokens - before
            rate = tokens / (time.perf_counter() - began)
        peak = peak_memory(DEVICE)
        line = (
            f"{tokens:,} tokens at {rate:,.0f} tokens/s with the prompts' time, peak {peak / 2**30:.2f} GiB"
        )
        job.report(line, rate=rate, peak=peak)
        raise Measured


def grpo(job):
    """Measure the steps of GRPO. The replies of random weights run to their limit."""
    from torchft import Trainer

    prompts, length, new = (2, 8, 4) if job.tiny else (32, 256, 256)
    sections = {
        "run": {"dir": str(job.path("run"))},
        "model": {"source": str(inputs.write_model(job, LLAMA_8B)), "init": "random"},
        "adapter": {},
        "train": {"objective": "grpo", "global_batch_size": prompts, "steps": GRPO_STEPS},
        "grpo": {"generations": 8, "max_tokens": new},
    }
    draw = random.Random(0)
    records = [{"input_ids": ids} for ids in unequal_prompts(prompts * GRPO_STEPS, length)]
    # The rewards are random, so that they differ within each group and every reply is trained on.
    options = {"train_data": records, "rewards": [lambda *_: draw.random()]}
    with suppress(Measured), Trainer(Config.from_dict(sections), **options) as trainer:
        steps = trainer.steps()
        seconds, metrics = zip(*[timed(steps) for _ in range(GRPO_STEPS)][1:], strict=True)
        if any(each.skipped for each in metrics):
            raise Failed("the loss or gradient was not finite")
        step, peak = median(seconds), peak_memory(DEVICE)
        sampling, gap = (
            median(x.extra[name] for x in metrics) for name in ("sampling_seconds", "log_prob_difference")
        )
        job.report(
            f"{step:.1f} s a step, {sampling:.1f} of them sampling, peak {peak / 2**30:.2f} GiB, "
            f"log-probabilities {gap:.1e} from the sampler's",
            rate=median(each.supervised_tokens for each in metrics) / step,
            peak=peak,
        )
        raise Measured
