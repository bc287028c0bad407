"""The planner beside measurements. benchmarks/planner.py has the whole grid."""

from unittest.mock import patch

import pytest
import torch

from harness import planned_runs
from harness.tensor_memory import tensor_memory
from tests.support.ranks import run_ranks
from tests.support.runs import saved_tensors, tiny_config, train
from torchft.formats.source import open_source
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.precision import resolve_policy


def test_the_measure_follows_views_resizes_and_frees():
    with tensor_memory() as memory:
        kept = torch.ones(100)
        _view = kept[:10]
        torch.ones(1000)
        assert (memory.now, memory.peak) == (400, 4400)
        kept.untyped_storage().resize_(8000)
        kept.untyped_storage().resize_(0)
        assert (memory.now, memory.peak) == (0, 8000)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "ranks", "recompute"), [("fp32", 1, "full"), ("mixed", 2, "none")])
def test_the_peak_is_within_a_tenth_of_real_runs(tmp_path, variant, ranks, recompute):
    for name, estimated, measured in planned_runs.compare_variant(tmp_path, variant, ranks, [recompute]):
        assert estimated == pytest.approx(measured, rel=0.1), name


@pytest.mark.parametrize(
    "overrides", [{"precision.policy": "bf16-pure"}, {"adapter.also_train": ["lm_head"]}]
)
def test_the_checkpoints_size_is_that_of_its_tensors(tmp_path, overrides):
    config = tiny_config(tmp_path, overrides=overrides | {"train.steps": 1, "train.global_batch_size": 1})
    train(config)
    job = Job(
        config, open_source(config.model.source).args, resolve_policy(config.precision, "cpu"), 1, "cpu", 2
    )
    assert job.checkpoint_bytes() == sum(t.nbytes for t in saved_tensors(tmp_path).values() if t.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.7, 0.3, 0.2])
def test_a_run_that_follows_the_advice_stays_within_the_device(tmp_path, share):
    overrides = {"parallel.recompute": "none", "data.max_seq_len": 512, "train.micro_batch_tokens": 1024}
    config = planned_runs.small_config(tmp_path, {}, overrides | {"train.global_batch_size": 4})
    device_bytes = int(share * planned_runs.estimate(config, 1))
    args, policy = open_source(config.model.source).args, resolve_policy(config.precision, "cpu")
    advised = config.replace(Plan.of(Job(config, args, policy, 1, "cpu", 512, device_bytes)).overrides)

    def measure():
        with patch("torchft.train.layout.total_memory", return_value=device_bytes):
            _, measured = planned_runs.planned_and_measured(advised)
        return measured

    assert run_ranks(1, measure)[0] <= device_bytes


@pytest.mark.slow
def test_tiles_halve_the_peak_within_a_recomputed_block(tmp_path):
    whole, tiled = planned_runs.without_and_with_tiles(tmp_path, 1280)
    assert tiled < 0.55 * whole  # 0.5 is for sequences that are long beside the weights
