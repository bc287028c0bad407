"""Saves and verified loads of a model with AdamW state, beside bare dcp.save and dcp.load in the same run.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.checkpoint_speed SCRATCH_FOLDER

Both sides sync their files, read them from the page cache, and load into tensors that exist already.
"""

import argparse
import shutil
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from torchft import CheckpointManager, Config, ModelState, OptimizerState
from torchft.checkpoint.store import describe_file
from torchft.distributed.process_groups import World
from torchft.model.recipe import ModelRecipe
from torchft.precision import POLICIES
from torchft.pretrained.loading import copy_weights, open_base
from torchft.pretrained.spec import open_spec


def trained_states(config: Config, world: World) -> dict[str, ModelState | OptimizerState]:
    """The sharded model in fp32, and AdamW after one step on random gradients."""
    inputs, policy = open_spec(config), POLICIES["fp32"]
    model = ModelRecipe.trained(config, inputs.args).build(policy)
    fully_shard(model, mesh=world.device_mesh)
    model.to_empty(device=world.device)
    copy_weights(model, open_base(inputs), policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.to_local().uniform_(-1, 1)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": ModelState(model), "optimizer": OptimizerState(model, optimizer)}


def measure(config: Config, world: World, scratch: Path, rounds: int) -> tuple[dict[str, list[float]], int]:
    """The seconds that each thing took in each round, and the size of a checkpoint."""
    states, seconds = trained_states(config, world), defaultdict(list)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        world.ranks.any(False)
        started = time.perf_counter()
        yield
        seconds[name].append(max(world.ranks.all_gather(time.perf_counter() - started)))

    def bare_state() -> dict[str, object]:
        return {"model": states["model"].state_dict(), "optimizer": states["optimizer"].state_dict()["state"]}

    with CheckpointManager(scratch / "ours", states, keep=1) as manager:
        for step in range(rounds):
            bare = scratch / f"bare-{step}"
            with timed("dcp.save"):
                dcp.save(bare_state(), checkpoint_id=bare)
            with timed("dcp.load"):
                dcp.load(bare_state(), checkpoint_id=bare)
            with timed("hashing its files"):
                for file in sorted(bare.glob("*.distcp"))[world.rank :: world.size]:
                    describe_file(file)
            if world.rank == 0:
                shutil.rmtree(bare)
            with timed("save: training waits"):
                manager.save(step)
            with timed("save: in the background"):
                manager.wait()
            with timed("verified load"):
                checkpoint = manager.load()
    return seconds, sum(entry.size for entry in checkpoint.manifest.files.values())


def report(seconds: dict[str, list[float]]) -> None:
    for name, rounds in seconds.items():
        print(f"{name:<26}" + "".join(f"{value:8.2f} s" for value in rounds))
    usual = {name: statistics.median(rounds) for name, rounds in seconds.items()}
    stall, load = max(seconds["save: training waits"][1:]), usual["verified load"]
    print(f"longest wait from the second save on: {stall / usual['dcp.save']:.1%} of dcp.save")
    print(f"verified load: {load / usual['dcp.load']:.2f} of dcp.load, and", end=" ")
    print(f"{load / (usual['dcp.load'] + usual['hashing its files']):.2f} of dcp.load with hashing (medians)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 11))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    config = Config.from_dict(
        {"run": {"dir": "unused"}, "model": {"source": args.model}, "data": {"train": "unused"}}
    )
    with closing(World(config.parallel)) as world:
        scratch = args.scratch / world.ranks.broadcast(f"checkpoint-speed-{time.time_ns()}")
        try:
            seconds, size = measure(config, world, scratch, args.rounds)
        finally:
            if world.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
        if world.rank == 0:
            print(f"{args.model}: {size / 1e9:.2f} GB on {world.size} ranks, torch {torch.__version__}")
            report(seconds)


if __name__ == "__main__":
    main()
