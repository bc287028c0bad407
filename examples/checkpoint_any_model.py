"""CheckpointManager in a loop of your own, around a model that is not a Llama.

    python examples/checkpoint_any_model.py runs/any-model --steps 200

Kill it at any instant and run it again: it ends with the same loss as a run that was left alone.
"""

import argparse

import torch
from torch import nn

from torchft import CheckpointManager, ModelState, OptimizerState

parser = argparse.ArgumentParser()
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
states = {"model": ModelState(model), "optimizer": OptimizerState(model, optimizer), "schedule": schedule}

with CheckpointManager(args.directory, states, keep=2) as checkpoints:
    resumed = checkpoints.load()
    done = resumed.step if resumed else 0
    print(f"starting after step {done}")
    for step in range(done + 1, args.steps + 1):
        # Each batch follows from its step, so that a resume needs no random state.
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        checkpoints.poll()
        if step % 20 == 0 or step == args.steps:
            checkpoints.save(step, score=loss.item())
            print(f"step {step}: loss {loss.item()}")
