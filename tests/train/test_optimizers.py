"""8-bit AdamW and Muon on several ranks, and with the trainer's other features."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

from tests.support.objectives import ROWS, Probe, width_of
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, saved_tensors, tiny_config, train
from tests.train.test_custom_model import Mixer
from torchft import ConfigError, Trainer
from torchft.optim import orthogonalize
from torchft.optim.adamw8bit import AdamW8bit
from torchft.optim.muon import Muon

pytestmark = pytest.mark.slow

NAMES = ["adamw8bit", "muon"]
ADAMW = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "state_dtype": torch.float32, "seed": 0}
# Uneven and empty shards, matrices that cross shards, and a width that the blocks do not divide.
WEIGHTS = [((7, 70), [7]), ((1, 9), [1]), ((18, 5), [8, 5, 5]), ((3, 5, 6), [5] * 3), ((5,), None)]


def place(x, mesh):
    return distribute_tensor(x, mesh, [Replicate(), Shard(0)], src_data_rank=None) if mesh else x


def optimize(name, mesh=None):
    """The weights after three steps."""
    generator = torch.Generator().manual_seed(0)
    weights = [nn.Parameter(place(torch.zeros(shape), mesh)) for shape, _ in WEIGHTS]
    groups = [{"params": weights, "param_names": [str(index) for index in range(len(weights))]}]
    matrices = {weight: heights for weight, (_, heights) in zip(weights, WEIGHTS, strict=True) if heights}
    muon = {"matrices": matrices, "dtype": torch.float32}
    optimizer = Muon(groups, **muon, **ADAMW) if name == "muon" else AdamW8bit(groups, **ADAMW)
    for _ in range(3):
        for weight in weights:
            weight.grad = place(torch.randn(weight.shape, generator=generator), mesh)
        optimizer.step()
    return [(weight.full_tensor() if mesh else weight).detach() for weight in weights]


def work(mesh=None):
    """The operations in this rank's matrix products, for eight matrices of one shape."""
    with FlopCounterMode(display=False) as counter:
        tensors = {place(torch.ones(8 * count, 6), mesh): [8] * count for count in (1, 1, 1, 2, 3)}
        orthogonalize.orthogonalize_(tensors, torch.float32)
    return counter.get_total_flops()


def test_any_mesh_gives_one_ranks_update_and_shares_the_work():
    def on_each_mesh():
        orthogonalize.ROUND_ELEMENTS = 30  # several rounds
        names = ("replicate", "shard")
        meshes = [init_device_mesh("cpu", shape, mesh_dim_names=names) for shape in [(1, 4), (2, 2), (4, 1)]]
        return [([optimize(name, mesh) for name in NAMES], work(mesh)) for mesh in meshes]

    expected, all_work = [optimize(name) for name in NAMES], work()
    for rank in run_ranks(4, on_each_mesh):
        for found, share in rank:
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)
            assert share == all_work / 4 > 0


def test_a_resume_from_three_ranks_on_two_follows_one_rank(tmp_path, tiny_model):
    methods = {"full": {}, "lora": {"adapter.rank": 2}}  # whose third shard of A is empty
    cases = [(name, method) for name in NAMES for method in methods]

    def run(folder, stop_at=None):
        for name, method in cases:
            options = methods[method] | {"optimizer.name": name, "train.steps": 5}
            config = tiny_config(tmp_path / name / method / folder, tiny_model, options)
            train(config, stop_at=stop_at, train_data=ROWS)

    run("one")
    run_ranks(3, run, "moved", 2)
    run_ranks(2, run, "moved")
    for folder in (tmp_path / name / method for name, method in cases):
        for field in ("loss", "grad_norm"):
            assert logged(folder / "moved", field) == pytest.approx(logged(folder / "one", field), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("own", ["model", "objective"])
def test_they_train_and_resume_exactly_with_other_features(tmp_path, tiny_model, name, own):
    settings, arguments = {
        "model": ({"precision.policy": "fp16-mixed", "parallel.cpu_offload": True}, lambda: Mixer),
        "objective": ({"precision.policy": "bf16-pure"}, lambda: Probe(width_of(tiny_model))),
    }[own]  # one layer of the objective never has a gradient
    for folder, stop_at in [("whole", None), ("resumed", 2), ("resumed", None)]:
        config = tiny_config(tmp_path / folder, tiny_model, settings | {"optimizer.name": name})
        train(config, stop_at=stop_at, train_data=ROWS, **{own: arguments()})
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    losses = logged(tmp_path / "whole")
    assert losses == sorted(set(losses), reverse=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_planner_knows_the_state_and_a_resume_keeps_the_optimizer(tmp_path, tiny_model, name):
    config = tiny_config(tmp_path, tiny_model, {"optimizer.name": name, "train.steps": 1})
    with Trainer(config, train_data=ROWS) as trainer:
        trainer.fit()
        job = trainer._resolved.plan.job
    saved = [x for (part, _), x in saved_tensors(tmp_path).items() if part == "optimizer" and x.ndim]
    assert job.optimizer_bytes == sum(x.nbytes for x in saved)
    with pytest.raises(ConfigError, match=f'optimizer.name: was "{name}", is now "adamw"'):
        Trainer(config.replace({"optimizer.name": "adamw", "run.allow_changes": True}), train_data=ROWS)
