"""TRL's side of benchmarks.speed, without its defaults that slow a CPU: bf16 and gradient checkpointing."""

import json
import tempfile
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback


class Pauses(TrainerCallback):
    def __init__(self, pause):
        self.pause = pause

    def on_train_begin(self, args, state, control, **_):
        self.pause("ready")

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.pause("step", loss=logs["loss"])


def read_examples(job, split):
    return json.loads(Path(job.folder, f"{split}-trl.json").read_text())


def held_out_loss(trainer, examples):
    """The mean over tokens, as torchft reports it. `evaluate` would give the mean of the batches' means."""
    total = count = 0
    trainer.model.eval()
    with torch.no_grad():
        for example in examples:
            tokens, labels = torch.tensor([example["input_ids"]]), torch.tensor(example["labels"][1:])
            at = (labels != -100).nonzero().flatten()
            logits = trainer.model(input_ids=tokens, logits_to_keep=at, use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(logits, labels[at], reduction="sum").item()
            count += len(at)
    return total / count


def train(job, pause):
    settings = (trl.DPOConfig if job.dpo else trl.SFTConfig)(
        output_dir=tempfile.mkdtemp(dir=job.folder),
        per_device_train_batch_size=job.trl_batch,
        gradient_accumulation_steps=job.batch // job.trl_batch,
        max_steps=job.steps,
        max_length=2048,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = (trl.DPOTrainer if job.dpo else trl.SFTTrainer)(
        model=AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
        args=settings,
        train_dataset=Dataset.from_list(read_examples(job, "train")),
        processing_class=AutoTokenizer.from_pretrained(job.model),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job.lora else None,
        callbacks=[Pauses(pause)],
    )
    if job.evaluate:
        pause("eval", loss=held_out_loss(trainer, read_examples(job, "eval")))
    trainer.train()
    if job.evaluate:
        pause("eval", loss=held_out_loss(trainer, read_examples(job, "eval")))
