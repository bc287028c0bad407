"""Chats of 8 turns with reasoning, learned in branches: against one example a turn, without prefix sharing.

python -m benchmarks.branches
python -m benchmarks.branches --answer 0.125

Reasoning is a quarter of a turn's tokens, the answer is the share `--answer`, and the user has the rest.
The model is a small Llama with random weights, the byte tokenizer, and Qwen3's template as TRL ships it.
"""

import argparse
import importlib.util
import json
import random
import shutil
import string
import tempfile
import time
from pathlib import Path

import torch

from torchft import Config, Trainer
from torchft.config.config import shipped_configs
from torchft.launcher.process import reuse_host_memory

TURNS = 8
SHAPE = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "max_position_embeddings": 4096,
}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
# The tokens that the template adds to the user's text, to the reasoning and to the answer.
AROUND_QUESTION = 19
AROUND_REASONING = 19
AROUND_ANSWER = 1


def make_chat(turn_tokens, answer_share):
    """Return the turns of one chat of random letters."""

    def letters(count):
        return "".join(random.choices(string.ascii_lowercase, k=count))

    reasoning = turn_tokens // 4
    answer = round(turn_tokens * answer_share)
    turns = []
    for _ in range(TURNS):
        question = letters(turn_tokens - reasoning - answer - AROUND_QUESTION)
        reply = (
            f"<think>\n{letters(reasoning - AROUND_REASONING)}\n</think>\n\n{letters(answer - AROUND_ANSWER)}"
        )
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return turns


def measure(model, records, share, steps):
    """Train on all records in each step. Returns the first step, its gradients and the least CPU seconds."""
    template = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja"
    settings = {
        "run.dir": str(model.with_name(f"run-{share}")),
        "model.source": str(model),
        "model.chat_template": str(template),
        "data.eval": None,
        "data.max_seq_len": 4096,
        "train.global_batch_size": len(records),
        "train.steps": steps,
        "train.share_prefixes": share,
        "export.final": False,
    }
    gradients = []

    def make_optimizer(groups):
        def keep(optimizer, *_):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            gradients.append(torch.cat([weight.grad.to_local().flatten() for weight in weights]))

        optimizer = torch.optim.SGD(groups)
        optimizer.register_step_pre_hook(keep)
        return optimizer

    taken = []
    seconds = []
    with Trainer(
        Config.from_toml("debug.toml", settings), train_data=records, optimizer=make_optimizer
    ) as trainer:
        began = time.process_time()
        for step in trainer.steps():
            taken.append(step)
            seconds.append(time.process_time() - began)
            began = time.process_time()
    return taken[0], gradients[0], min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turn-tokens", type=int, default=128)
    parser.add_argument(
        "--answer", type=float, nargs="+", default=[0.375], help="its share of a turn's tokens"
    )
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    reuse_host_memory()
    random.seed(0)
    for answer_share in args.answer:
        chat = make_chat(args.turn_tokens, answer_share)
        turns = [{"prompt": chat[:end], "completion": chat[end]["content"]} for end in range(1, len(chat), 2)]
        with tempfile.TemporaryDirectory() as folder:
            model = Path(shutil.copytree(shipped_configs() / "debug_model", Path(folder, "model")))
            config = model / "config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | SHAPE))
            ours, our_gradients, our_seconds = measure(model, [{"messages": chat}], True, args.steps)
            plain, gradients, seconds = measure(model, turns, False, args.steps)
        print(
            f"answer {answer_share}: {ours.computed_tokens:,} of {plain.computed_tokens:,} tokens "
            f"({ours.computed_tokens / plain.computed_tokens:.3f}), "
            f"{our_seconds:.2f} of {seconds:.2f} CPU seconds "
            f"({our_seconds / seconds:.3f}). The losses differ by {abs(ours.loss - plain.loss):.1e}, and the "
            f"gradients by {(our_gradients - gradients).norm() / gradients.norm():.1e} of their norm"
        )


if __name__ == "__main__":
    main()
