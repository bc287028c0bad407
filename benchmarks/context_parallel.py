"""Runs under context parallelism against one rank's, on a tiny model: the largest relative error of each.

python -m benchmarks.context_parallel
"""

import json
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from tests.support.ranks import run_ranks
from tests.support.runs import logged, tiny_config, train

FIELDS = ("loss", "grad_norm", "eval_loss")
METHODS = {"full": {}, "LoRA": {"adapter.rank": 4, "parallel.offload_embedding": True}}
_LEAN = {"parallel.recompute": "full", "parallel.keep_attention": True, "parallel.offload_activations": True}
LAYOUTS = {
    "plain": {},
    "lean": _LEAN | {"train.micro_batch_tokens": 8, "parallel.reshard_after_forward": True},
    "HSDP": {"parallel.replicate": 2, "train.micro_batch_tokens": 40},
}
# An objective, a method, a layout, and the context before and after a resume.
ONE_OF_EACH = [
    ("sft", "full", "lean", (4, 2)),
    ("sft", "LoRA", "HSDP", (2, 1)),
    ("dpo", "full", "HSDP", (4, 4)),
    ("dpo", "LoRA", "lean", (2, 2)),
]


def run(folder, objective, method, overrides, stop_at=None):
    options = {"train.objective": objective, "train.global_batch_size": 3, "optimizer.lr": 1e-4}
    config = tiny_config(folder, overrides=options | METHODS[method] | overrides)
    chats = [json.loads(line)["messages"] for line in Path(config.data.train).read_text().splitlines()[:10]]
    wrong = [{"role": "assistant", "content": "No."}]
    records = [
        {"prompt": chat[:1], "chosen": chat[1:], "rejected": wrong}
        if objective == "dpo"
        else {"messages": chat}
        for chat in chats
    ]
    train(config, stop_at=stop_at, train_data=records[:7], eval_data=records[7:])


def compare(folder, ranks, cases, steps=4):
    """Where the context changes, the run is stopped halfway and resumed."""

    def on_each_rank():
        for number, (objective, method, layout, contexts) in enumerate(cases):
            legs = (
                zip(contexts, (steps // 2, None), strict=True)
                if contexts[0] != contexts[1]
                else [(contexts[0], None)]
            )
            for context, stop_at in legs:
                overrides = LAYOUTS[layout] | {"parallel.context": context, "train.steps": steps}
                run(folder / str(number), objective, method, overrides, stop_at)

    run_ranks(ranks, on_each_rank, timeout=60 * steps)
    errors = {}
    for number, case in enumerate(cases):
        if not (alone := folder / f"{case[0]}-{case[1]}").exists():
            run(alone, *case[:2], {"train.steps": steps, "parallel.offload_embedding": False})
        found, expected = (
            np.concatenate([logged(x, f) for f in FIELDS]) for x in (folder / str(number), alone)
        )
        errors[case] = float(np.abs(found / expected - 1).max())
    return errors


def main():
    worst = 0.0
    for ranks, contexts in [(2, (2, 2)), (4, (4, 4)), (4, (2, 2)), (8, (4, 4)), (4, (4, 2))]:
        layouts = ["plain", "lean"] if contexts == (ranks, ranks) else ["HSDP"]
        with tempfile.TemporaryDirectory() as scratch:
            cases = list(product(("sft", "dpo"), METHODS, layouts, [contexts]))
            for case, error in compare(Path(scratch), ranks, cases, steps=20).items():
                print(
                    f"{ranks} ranks, contexts {contexts}, {', '.join(case[:3])}: {error:.1e}",
                    flush=True,
                )
                worst = max(worst, error)
    return int(worst > 1e-4)


if __name__ == "__main__":
    raise SystemExit(main())
