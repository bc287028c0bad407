"""Train from your own program: records from memory, a callback, and a loop that you can see into.

python examples/embed_trainer.py RUN_DIR
"""

import sys

from torchft import Config, EarlyStopping, Trainer


class AnnounceCheckpoints:
    def on_checkpoint(self, trainer, path):
        if trainer.rank == 0:
            print("saved", path.name)


sums = [{"question": f"{a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]
config = Config.from_toml(
    "debug.toml",
    overrides={
        "run.dir": sys.argv[1],
        "data.prompt": "{question}",
        "data.completion": "{answer}",
        "train.steps": 12,
        "eval.every_steps": 4,
    },
)
callbacks = [EarlyStopping(patience=2), AnnounceCheckpoints()]

with Trainer(config, train_data=sums[10:], eval_data=sums[:10], callbacks=callbacks) as trainer:
    for metrics in trainer.steps():
        if trainer.rank == 0:
            print(f"step {metrics.step}: loss {metrics.loss:.3f}")
print(trainer.state)
