"""torchft's side of benchmarks.speed: the Trainer, with its defaults unless the job says otherwise."""

import tempfile

from torchft import Config, Trainer


def configure(job):
    data = {"train": f"{job.folder}/train.jsonl", "shuffle": False, "cache_dir": f"{job.folder}/cache"}
    if not job.dpo:
        data |= {"prompt": "{question}", "completion": "{answer}", "system": job.system}
    if job.evaluate:
        data["eval"] = f"{job.folder}/eval.jsonl"
    sections = {
        "run": {"dir": tempfile.mkdtemp(dir=job.folder)},
        "model": {"source": job.model},
        "data": data,
        "train": {
            "objective": "dpo" if job.dpo else "sft",
            "global_batch_size": job.batch,
            "steps": job.steps,
            "micro_batch_tokens": job.micro_batch_tokens,
            "share_prefixes": job.share,
        },
        "optimizer": {"lr": job.lr},
        "schedule": {"kind": "constant", "warmup_steps": 0},
        "precision": {"policy": "fp32"},
    }
    return Config.from_dict(sections | ({"adapter": {}} if job.lora else {}))


class Pauses:
    def __init__(self, pause, short_turns):
        self.pause, self.short_turns, self.flops = pause, short_turns, 0

    def on_start(self, trainer):
        trainer.model.register_forward_pre_hook(self.count)
        self.pause("ready")

    def count(self, model, inputs):
        self.flops += model.flops(inputs[0]) if model.training else 0
        if self.short_turns:
            self.pause("pass")

    def on_step(self, trainer, metrics):
        flops, self.flops = self.flops, 0
        self.pause("step", loss=metrics.loss, tokens=metrics.tokens, flops=flops)

    def on_eval(self, trainer, metrics):
        self.pause("eval", loss=metrics.eval_loss)


def train(job, pause):
    with Trainer(configure(job), callbacks=[Pauses(pause, job.short_turns)]) as trainer:
        trainer.fit()
