"""The shipped agent.toml, by torchft or by TRL: held-out success, and the time of each step.

torchft train --config agent_sft.toml
python -m benchmarks.agent torchft runs/agent_sft --seed 0
python -m benchmarks.agent trl runs/agent_sft --steps 2

TRL gets the same first stage, prompts, environment class, reward and optimizer, without the defaults that
slow a CPU: bf16 and gradient checkpointing. Each draws its own episodes. Times are CPU seconds.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

from torchft import Config
from torchft.generation.code_files import CodeFiles
from torchft.launcher.process import reuse_host_memory

# How the replies of the template "chatml-tools" are parsed, in transformers' notation.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def with_torchft(config, args):
    """Return each step's CPU seconds and reward. Held-out success is printed as it is measured."""
    from torchft import Trainer

    steps = []

    class Clock:
        def on_eval(self, trainer, metrics):
            print(f"held-out success after {metrics.step} steps: {metrics.extra['reward']:.3f}", flush=True)
            self.began = time.process_time()

        def on_step(self, trainer, metrics):
            steps.append((time.process_time() - self.began, metrics.extra["reward"]))
            self.began = time.process_time()

    with Trainer(config.replace({"checkpoint.init_from": args.first_stage}), callbacks=[Clock()]) as trainer:
        trainer.fit()
    return steps


def with_trl(config, args):
    """Return each step's CPU seconds and reward."""
    import torch
    import trl
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.trl_clock import StepClock

    grpo, files = config.grpo, CodeFiles()
    success = files.find(grpo.rewards[0], "scorer")

    def reward(completions, berth, **_):
        last_replies = [turns[-1].get("content") or "" for turns in completions]
        return [float(success(reply, {"berth": x})) for reply, x in zip(last_replies, berth, strict=True)]

    clock = StepClock(time.process_time)

    settings = trl.GRPOConfig(
        output_dir=config.run.dir,
        seed=args.seed,
        max_steps=config.train.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=config.train.global_batch_size * grpo.generations // 4,
        num_generations=grpo.generations,
        max_completion_length=config.needs.sampling.most_added_tokens,
        max_tool_calling_iterations=grpo.max_turns - 1,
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
    adapter = Path(args.first_stage, "export")
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    tokenizer.response_template = RESPONSE_TEMPLATE
    base = AutoModelForCausalLM.from_pretrained(config.model.source, dtype=torch.float32)
    records = map(json.loads, Path(config.data.train).read_text().splitlines())
    trainer = trl.GRPOTrainer(
        PeftModel.from_pretrained(base, adapter, is_trainable=True),
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(
            [x | {"prompt": [{"role": "user", "content": x["prompt"]}]} for x in records]
        ),
        processing_class=tokenizer,
        environment_factory=files.find(grpo.environment, "environment"),
        callbacks=[clock],
    )
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    return list(zip(clock.seconds, rewards, strict=False))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainer", choices=["torchft", "trl"])
    parser.add_argument("first_stage", help="the finished run of agent_sft.toml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="default: the config's")
    args = parser.parse_args()
    reuse_host_memory()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"run.dir": folder, "run.seed": args.seed} | (
            {"train.steps": args.steps} if args.steps else {}
        )
        run = with_trl if args.trainer == "trl" else with_torchft
        seconds, rewards = zip(*run(Config.from_toml("agent.toml", overrides), args), strict=True)
    print("reward at each step:", *(f"{each:.2f}" for each in rewards))
    print("CPU seconds of each step:", *(f"{each:.1f}" for each in seconds))
    print(f"{fmean(seconds):.1f} CPU seconds a step")


if __name__ == "__main__":
    main()
