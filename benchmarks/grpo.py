"""The shipped grpo.toml, by `torchft train` or by TRL: what it learns, its speed and its peak memory.

python -m benchmarks.grpo torchft --seed 0
python -m benchmarks.grpo trl --seed 0

TRL gets the same prompts, scorers, adapter and optimizer, without its defaults that slow a CPU: bf16 and
gradient checkpointing. It has the allocator settings that torchft's command makes.
Each draws its own replies.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from torchft import Config
from torchft.generation.scorers import Rewards
from torchft.launcher.process import reuse_host_memory
from torchft.metrics.json_lines import read_json_lines


def with_torchft(config, args):
    """Each step's seconds and reward, each evaluation's scores, and the peak of the resident set in KiB."""
    options = {"run.dir": config.run.dir, "run.seed": args.seed, "train.steps": config.train.steps}
    flags = [f"--{key}={value}" for key, value in options.items()]
    subprocess.run([sys.executable, "-m", "torchft", "train", "--config", "grpo.toml", *flags], check=True)
    lines = read_json_lines(Path(config.run.dir, "metrics.jsonl"))
    steps = [(line["tokens"] / line["tokens_per_s"], line["reward"]) for line in lines if "loss" in line]
    evaluations = [line for line in lines if "loss" not in line]
    return steps, evaluations, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def with_trl(config, args):
    reuse_host_memory()
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    from benchmarks.trl_clock import StepClock

    grpo, rewards = config.grpo, Rewards(config.needs.rewards)
    replies = config.train.global_batch_size * grpo.generations

    def read(file):
        records = map(json.loads, Path(file).read_text().splitlines())
        return [{"prompt": [{"role": "user", "content": each["prompt"]}], "record": each} for each in records]

    def scores(reply, record):
        return rewards.with_total(
            {name: each("", reply, record, None) for name, each in rewards.scorers.items()}
        )

    def reward(completions, record, **_):
        return [
            scores(turns[0]["content"], x)["reward"] for turns, x in zip(completions, record, strict=True)
        ]

    clock = StepClock(time.perf_counter)

    settings = trl.GRPOConfig(
        output_dir=config.run.dir,
        seed=args.seed,
        max_steps=config.train.steps,
        per_device_train_batch_size=args.trl_batch,
        gradient_accumulation_steps=replies // args.trl_batch,
        num_generations=grpo.generations,
        max_completion_length=grpo.max_tokens,
        loss_type="dapo",
        learning_rate=config.optimizer.lr,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(config.model.source, dtype=torch.float32),
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(read(config.data.train)),
        peft_config=LoraConfig(
            r=config.adapter.rank, lora_alpha=config.adapter.alpha, target_modules="all-linear"
        ),
        callbacks=[clock],
    )
    trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    curve = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    steps = list(zip(clock.seconds, curve, strict=False))

    held_out, tokenizer = read(config.data.eval), trainer.processing_class
    tokenizer.padding_side = "left"
    prompts = [each["prompt"] for each in held_out]
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = trainer.model.eval().generate(
        **inputs, max_new_tokens=grpo.max_tokens, do_sample=False, use_cache=True
    )
    texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    found = [scores(text, each["record"]) for text, each in zip(texts, held_out, strict=True)]
    means = {f"eval_{name}": fmean(each[name] for each in found) for name in found[0]}
    return steps, [{"step": len(steps)} | means], peak


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainer", choices=["torchft", "trl"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="default: the config's")
    parser.add_argument("--trl-batch", type=int, default=4, help="replies in a micro-batch of TRL's")
    args, began = parser.parse_args(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"run.dir": folder} | ({"train.steps": args.steps} if args.steps else {})
        run = with_trl if args.trainer == "trl" else with_torchft
        steps, evaluations, peak = run(Config.from_toml("grpo.toml", overrides), args)
    seconds, curve = zip(*steps, strict=True)
    print("reward at each step:", *(f"{each:.2f}" for each in curve))
    print("seconds of each step:", *(f"{each:.1f}" for each in seconds))
    print("held out:", *evaluations, sep="\n  ")
    print(
        f"{fmean(seconds):.1f} s a step, {time.perf_counter() - began:.0f} s in all, "
        f"peak {peak / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    main()
