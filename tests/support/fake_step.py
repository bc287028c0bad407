"""Builds a config as one rank of many, and takes a step, without GPUs or weights.

The process group and the tensors are fakes: shapes, dtypes and collectives are real, values do not exist.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from torchft import Config
from torchft.data.examples import Example, TokenSequence
from torchft.data.loader import Batch, Loader
from torchft.distributed.process_groups import World
from torchft.engine.engine import Engine
from torchft.formats.hf_config import args_from_config
from torchft.kernels.attention import flash_attention
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import GroupedMM
from torchft.kernels.fused_loss import FusedLoss, chunk_rows
from torchft.kernels.selection import Selection
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.model.args import ModelArgs
from torchft.model.execution import Kernels
from torchft.model.recipe import ModelRecipe
from torchft.objectives.sft import SupervisedObjective
from torchft.optim.registry import make_optimizer
from torchft.precision import resolve_policy
from torchft.pretrained.materialize import OnRanks, materialize
from torchft.train.build import make_loader, planned_execution

GPU_BYTES = 80 * 2**30
EXAMPLE_TOKENS = 1024


def read_args(file: Path) -> ModelArgs:
    return args_from_config(json.loads(file.read_text()), file)


@contextmanager
def fake_engine(config: Config, args: ModelArgs, ranks: int) -> Iterator[tuple[Engine, Plan, Loader]]:
    """Rank 0's model and optimizer, made as the Trainer makes them, in the layout planned for such GPUs."""
    config = config.replace(
        {"precision.policy": "bf16-mixed", "optimizer.lr": 1e-5, "parallel.compile": False}
    )
    policy = resolve_policy(config.precision, "cpu")
    plan = Plan.of(Job(config, args, policy, ranks, "cuda", config.data.assumed_seq_len, GPU_BYTES))
    config = config.replace(plan.settings)
    # Unchecked, since fakes have no values to compare.
    loss = FusedLoss(chunk_rows("cuda", GPU_BYTES, args.vocab_size))
    kernels = Kernels(flash_attention, FusedBlock(groups=GroupedMM), loss)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            closing(World(config.parallel)) as world,
            FakeTensorMode(allow_non_fake_inputs=True),
            patch("torchft.kernels.cpu.has_native_matmul", return_value=True),  # in bf16, as a GPU does
            patch(
                "torchft.pretrained.materialize.select_kernels", return_value=Selection(kernels, False, {})
            ),
            # Fakes are weakly referenced, so `to_empty` would refuse those that FSDP does not manage.
            patch("torch.utils.weakref", SimpleNamespace(getweakrefs=lambda _: [])),
        ):
            place = OnRanks(world, config.parallel, plan.job.reduce_once)
            live = materialize(
                ModelRecipe.trained(config, args), None, policy, place, planned_execution(plan)
            )
            loader = make_loader(config, args, world)

            def optimizer(groups):
                return make_optimizer(groups, live.model, config.optimizer, policy, 0, False)

            yield Engine(live.model, live.sharding, world, loader, optimizer, config.optimizer), plan, loader
    finally:
        dist.destroy_process_group()


def generated_example(number: int, length: int) -> Example:
    """It shares no prefix with another, and its second half is supervised."""
    return Example(number, (TokenSequence(np.full(length, number), np.arange(length) >= length // 2),))


class Collectives(TorchDispatchMode):
    """The bytes of whole tensors that go through each kind of collective."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for kind in ("allgather", "reduce_scatter", "allreduce"):
            if operator.namespace == "c10d" and kind in operator.name():
                tensors = args[0] if kind == "allreduce" else args[:2]
                self.bytes[kind] += max(tensor.nbytes for tensor in tensors)
        return operator(*args, **(kwargs or {}))


def take_step(engine: Engine, batch: Batch) -> Counter[str]:
    """`Engine.train_step` without the loss and the norm, which would read values. Returns the traffic."""
    with Collectives() as seen:
        engine.forward_backward(batch, SupervisedObjective())
    for name, weight in engine.model.named_parameters():
        if weight.requires_grad and weight.grad.to_local().shape != weight.to_local().shape:
            raise AssertionError(f"the gradient of {name} is not sharded like it")
    engine.optimizer.step()
    return seen.bytes


def measure(config: Config, args: ModelArgs, ranks: int, length: int = EXAMPLE_TOKENS) -> dict[str, object]:
    with fake_engine(config, args, ranks) as (engine, plan, loader):
        batch = loader.make_step(
            [generated_example(n, length) for n in range(config.train.global_batch_size)]
        )
        traffic = take_step(engine, batch)
        return {
            "parameters": sum(weight.numel() for weight in engine.parameters.of_model.values()),
            "on rank 0": sum(
                state["exp_avg"].to_local().numel() for state in engine.optimizer.state.values()
            ),
            "fits": plan.fits,
            "micro-batches": len(batch.micro_batches),
            "reshard": plan.reshard_after_forward,
            **{f"{kind} bytes": traffic[kind] for kind in ("allgather", "reduce_scatter", "allreduce")},
        }
