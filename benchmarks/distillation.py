"""The shipped distill_on_policy.toml, by torchft or by TRL: the divergence and the time of each step.

python -m benchmarks.distillation torchft
python -m benchmarks.distillation trl --steps 4

TRL gets the same prompts, models, adapter and optimizer, without its defaults that slow a CPU: bf16 and
gradient checkpointing. Each draws its own replies.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

from torchft import Config
from torchft.launcher.process import reuse_host_memory


def with_torchft(config, args):
    """Return each step's seconds and divergence. The held-out divergence is printed as it is measured."""
    from torchft import Trainer

    class HeldOut:
        def on_eval(self, trainer, metrics):
            print(f"held-out KL after {metrics.step} steps: {metrics.extra['kl']:.4f}")

    with Trainer(config, callbacks=[HeldOut()]) as trainer:
        return [(step.tokens / step.tokens_per_s, step.loss) for step in trainer.steps()]


def with_trl(config, args):
    """Return each step's seconds and divergence."""
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    from benchmarks.trl_clock import StepClock

    clock = StepClock(time.perf_counter)

    settings = trl.DistillationConfig(
        output_dir=config.run.dir,
        max_steps=config.train.steps,
        per_device_train_batch_size=args.trl_batch,
        gradient_accumulation_steps=config.train.global_batch_size // args.trl_batch,
        max_completion_length=config.distill.max_tokens,
        learning_rate=config.optimizer.lr,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    chats = map(json.loads, Path(config.data.train).read_text().splitlines())
    trainer = trl.DistillationTrainer(
        AutoModelForCausalLM.from_pretrained(config.model.source, dtype=torch.float32),
        teacher_model=AutoModelForCausalLM.from_pretrained(config.distill.teacher, dtype=torch.float32),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": chat["messages"][:-1]} for chat in chats]),
        peft_config=LoraConfig(
            r=config.adapter.rank, lora_alpha=config.adapter.alpha, target_modules="all-linear"
        ),
        callbacks=[clock],
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return list(zip(clock.seconds, losses, strict=True))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainer", choices=["torchft", "trl"])
    parser.add_argument("--steps", type=int, help="default: the config's")
    parser.add_argument("--trl-batch", type=int, default=16, help="replies in a micro-batch of TRL's")
    args = parser.parse_args()
    reuse_host_memory()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"run.dir": folder} | ({"train.steps": args.steps} if args.steps else {})
        run = with_trl if args.trainer == "trl" else with_torchft
        seconds, losses = zip(*run(Config.from_toml("distill_on_policy.toml", overrides), args), strict=True)
    print("KL at each step:", *(f"{each:.3f}" for each in losses))
    print("seconds of each step:", *(f"{each:.1f}" for each in seconds))
    print(f"{fmean(seconds):.1f} s a step")


if __name__ == "__main__":
    main()
