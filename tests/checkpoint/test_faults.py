"""Kills and a full disk, through the real Trainer."""

import os
import random

import pytest

from harness.faults import torment
from tests.support.checkpoints import fill_disk_under, names_in
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, status, tiny_config, train
from torchft import StorageError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("variant", "aims"),
    [
        ("sft, full, 2 ranks", ["update", "saving", "pruning"]),
        ("grpo, LoRA, 1 rank", ["scoring", "upload", "export"]),
    ],
)
def test_a_short_fault_campaign(tmp_path, variant, aims):
    # `torment` fails unless each exit code is true, and the run ends bit-identical to a calm one.
    assert len(torment(tmp_path, variant, aims, random.Random(1), steps=7)) >= 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_on_one_rank_fails_the_run_and_it_resumes(tmp_path):
    settings = {
        "checkpoint.every_steps": 2,
        "checkpoint.keep": 1,
        "train.steps": 8,
        "train.global_batch_size": 2,
    }
    config, calm = (tiny_config(tmp_path / name, overrides=settings) for name in ("full", "calm"))

    def train_until_full():
        fill_disk_under("step-000004/__1_0.distcp")
        with pytest.raises(StorageError, match=r"step-000004/__1_0\.distcp: disk full"):
            train(config)

    run_ranks(2, train_until_full, join=False)
    assert status(config.run.dir)["state"] == "failed"
    assert names_in(tmp_path / "full" / "checkpoints") == ["step-000002"]
    assert train(config, ranks=2)[0].step == 3
    train(calm, ranks=2)
    assert_same_run(config.run.dir, calm.run.dir)
