"""Writes the runs in fixtures/. Those of a released format are never written again.

    python -m tests.checkpoint.write_fixtures FOLDER [KIND...]

FOLDER's path ends up in the manifests. Its content is then copied to fixtures/format-N. To record what a
release stores, run this file with that release's tree as the working directory and as PYTHONPATH.
"""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.distributed.tensor import DTensor

from tests.support.models import write_tiny_model
from tests.support.ranks import run_ranks
from tests.support.runs import logged, train
from torchft import Config, Trainer
from torchft.checkpoint.store import find_checkpoint

ADAPTER = {"adapter.rank": 2, "adapter.targets": ["q_proj", "down_proj"]}
WEIGHTS_ONLY = {"checkpoint.save_optimizer": False}
SMALL = {"adapter.rank": 2, "adapter.targets": ["down_proj"]}
GRPO = {
    "train.objective": "grpo",
    "data.train": "sft.jsonl",
    "grpo.rewards": ["rewards.py:code_points"],
    "grpo.generations": 2,
    "grpo.max_tokens": 3,
    "grpo.log_groups": 0,
}
KINDS = {
    "full": (2, {}),
    "full-weights-only": (1, WEIGHTS_ONLY),
    "adapter": (2, ADAPTER),
    "adapter-weights-only": (1, ADAPTER | WEIGHTS_ONLY),
    "adapter-dpo-fp16": (1, ADAPTER | {"train.objective": "dpo", "precision.policy": "fp16-mixed"}),
    # Those below were written by version 0.1.0 at its last commit.
    "lora-added-token": (1, SMALL | {"model.add_tokens": ["<sum>"]}),
    "dpo-default-lr": (1, SMALL | {"train.objective": "dpo", "optimizer.lr": None}),
    "kto": (1, SMALL | {"train.objective": "kto"}),
    "grpo": (1, ADAPTER | GRPO | {"grpo.beta": 0.5, "checkpoint.init_from": "adapter"}),
    "distill": (
        1,
        SMALL | {"train.objective": "distill", "distill.teacher": "full", "data.train": "sft.jsonl"},
    ),
    "muon": (1, SMALL | {"optimizer.name": "muon"}),
    "adamw8bit": (1, SMALL | {"optimizer.name": "adamw8bit"}),
    "best": (1, SMALL | {"data.eval": "held_out.jsonl", "eval.every_steps": 1, "optimizer.lr": 1.5}),
    "mirror": (1, SMALL | {"checkpoint.mirror": "mirror", "run.dir": "mirrored"}),
    "olmo2-split-as-gpt2": (1, SMALL | {"model.source": "olmo2", "model.init": "random"}),
}


def write_model(folder):
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "tie_word_embeddings": True}
    write_tiny_model(folder / "model", num_attention_heads=2, num_key_value_heads=1, **shape)


def write_olmo2(folder):
    """As in OLMo 2's real files, the class that is named splits words otherwise than tokenizer.json."""
    words = pre_tokenizers.Split(Regex(r"\p{L}+|\p{N}|[^\p{L}\p{N}]"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "10", "12", "14"]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [("1", digit) for digit in "024"]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    files = {
        "config.json": json.dumps({"model_type": "olmo2", "vocab_size": 260, **shape}),
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>"}),
    }
    (folder / "olmo2").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / "olmo2" / name).write_text(text, encoding="utf-8")


def write_data(folder):
    records = [{"prompt": f"{n} + {n}?", "chosen": str(2 * n), "rejected": str(n + 1)} for n in range(2, 8)]
    chats = [{"prompt": record["prompt"], "completion": record["chosen"]} for record in records]
    labelled = [chat | {"label": index % 2 == 0} for index, chat in enumerate(chats)]
    held_out = [{"prompt": "1 + 1?", "completion": "two"}]
    for name, lines in [("dpo", records), ("sft", chats), ("kto", labelled), ("held_out", held_out)]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "rewards.py").write_text(
        "def code_points(reply, record):\n    return sum(map(ord, reply)) % 7\n"
    )


def stop_after_three_steps(config):
    """A hash of each trained weight, taken from the live model."""
    with Trainer(config) as trainer:
        for metrics in trainer.steps():
            if metrics.step == 3:
                trainer.request_stop()
        trainer.model.state_dict()  # reshards
        weights = {name: one for name, one in trainer.model.named_parameters() if one.requires_grad}
        whole = {
            name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in weights.items()
        }
        return {
            name: hashlib.sha256(one.detach().view(torch.uint8).numpy()).hexdigest()
            for name, one in whole.items()
        }


def write_run(folder, kind):
    ranks, overrides = KINDS[kind]
    settings = {
        "run": {"dir": folder / kind},
        "model": {"source": folder / "model"},
        "data": {"train": folder / f"{overrides.get('train.objective', 'sft')}.jsonl"},
        "train": {"global_batch_size": 4, "steps": 6},
        "optimizer": {"lr": 0.02},
        "export": {"final": False},
    }
    config, ahead = Config.from_dict(settings, overrides), folder / "ahead"
    hashes = run_ranks(ranks, stop_after_three_steps, config, join=False)[0]
    train(config.replace({"run.dir": ahead, "checkpoint.mirror": None}))
    expected = {"sha256": hashes, "losses": logged(ahead)}
    if config.data.eval:
        best = find_checkpoint(folder / kind, best=True)
        expected["best"] = {"step": best.step, "eval_loss": best.score}
    (folder / kind / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (folder / kind / ".lock").unlink(missing_ok=True)
    if config.checkpoint.mirror:
        shutil.rmtree(config.run.dir)
    shutil.rmtree(ahead)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    if not (target / "model").exists():
        write_model(target)
    write_olmo2(target)
    write_data(target)
    os.chdir(target)  # where the paths in KINDS start
    for name in sys.argv[2:] or KINDS:
        write_run(target, name)
