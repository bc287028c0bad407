"""Resume is exact, and never continues the wrong run."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support.models import write_tiny_model
from tests.support.runs import assert_same_run, logged, saved_tensors, status, tiny_config, train
from torchft import CheckpointError, Config, ConfigError, Trainer

LORA = {"adapter.rank": 4, "adapter.dropout": 0.1}


@pytest.fixture
def stopped(tmp_path, tiny_model):
    """Makes configs for an adapter run that has stopped at step 2 of 4."""

    def config(overrides=None):
        return tiny_config(tmp_path / "run", tiny_model, LORA | (overrides or {}))

    train(config(), stop_at=2)
    return config


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_resume_from_every_step_of_three_epochs(tmp_path, tiny_model, method, ranks):
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n)))} for n in range(1, 8)]
    options = method | {"train.steps": None, "train.epochs": 3, "train.global_batch_size": 4}
    data = {"train_data": rows, "eval_data": [{"prompt": "Count to none.", "completion": "Done"}]}
    whole = train(tiny_config(tmp_path / "whole", tiny_model, options), ranks, **data)
    assert [(metrics.epoch, metrics.examples) for metrics in whole] == [
        (e, n) for e in (1, 2, 3) for n in (4, 3)
    ]
    for step in range(1, 7):
        taken = train(tiny_config(tmp_path / "broken", tiny_model, options), ranks, step, **data)
        assert [metrics.step for metrics in taken] == [step]
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert logged(tmp_path / "broken", "eval_loss") == logged(tmp_path / "whole", "eval_loss")
    assert status(tmp_path / "broken")["state"] == "finished"


def test_an_adapter_checkpoint_holds_no_base_weights(stopped):
    names = [name for _, name in saved_tensors(stopped().run.dir)]
    assert names and all("lora_" in name for name in names)


@pytest.mark.slow
def test_saving_and_evaluating_do_not_change_the_run(tmp_path, tiny_model):
    quiet = tiny_config(tmp_path / "quiet", tiny_model, LORA)
    busy = {"run.dir": tmp_path / "busy", "checkpoint.every_steps": 1, "eval.every_steps": 1}
    train(quiet)
    train(quiet.replace(busy | {"data.eval": quiet.data.train.replace("_train.", "_eval.")}))
    assert_same_run(tmp_path / "quiet", tmp_path / "busy")


@pytest.mark.slow
def test_the_saved_config_reproduces_the_run(tmp_path, tiny_model):
    train(tiny_config(tmp_path / "first", tiny_model, LORA))
    train(Config.from_toml(tmp_path / "first/config.toml", {"run.dir": tmp_path / "second"}))
    assert_same_run(tmp_path / "first", tmp_path / "second")


@pytest.mark.slow
def test_a_finished_run_says_so_and_can_be_extended(stopped, caplog):
    caplog.set_level("INFO", "torchft")
    train(stopped())
    assert train(stopped()) == [] and "already finished" in caplog.text
    with pytest.raises(ConfigError, match=r"optimizer\.lr"):
        train(stopped({"optimizer.lr": 0.5}))
    assert status(stopped().run.dir)["state"] == "finished"
    extension = train(stopped({"train.steps": 6}))
    assert f"to {extension[0].lr:.3g} at step 5" in caplog.text
    assert logged(stopped().run.dir, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "change", [{"optimizer.lr": 0.5}, {"train.global_batch_size": 3}, {"train.steps": 3}]
)
def test_a_changed_setting_needs_consent(stopped, change):
    with pytest.raises(ConfigError, match=r"(?s)was .*, is now .*run\.allow_changes"):
        train(stopped(change))
    metrics = train(stopped(change | {"run.allow_changes": True, "schedule.kind": "constant"}))[0]
    assert (metrics.step, metrics.lr) == (3, change.get("optimizer.lr", 3e-3))
    assert metrics.examples == change.get("train.global_batch_size", 8)


@pytest.mark.slow
def test_what_defines_the_run_cannot_change(stopped, tmp_path):
    other_data = tmp_path / "other.jsonl"
    other_data.write_text(Path(stopped().data.train).read_text().replace("Ahoy", "Hello", 1))
    for change, message in [
        ({"adapter.rank": 8}, r"adapter\.rank: was 4, is now 8"),
        ({"adapter": None}, r"adapter\.rank: was 4, is now unset"),
        ({"run.seed": 1}, r"run\.seed"),
        ({"precision.policy": "bf16-mixed"}, r"precision\.policy"),
        ({"data.train": other_data}, r"(?s)the training data.*other\.jsonl"),
        ({"data.train_on": "all"}, r"(?s)the training data.*data\.train_on"),
        ({"model.source": write_tiny_model(tmp_path / "other", seed=1)}, "the base model"),
        ({"train.steps": 1}, "past the end"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(stopped(change | {"run.allow_changes": True}))
    assert len(train(stopped())) == 2


@pytest.mark.slow
def test_a_full_run_refuses_another_base_and_outlives_its_own(tmp_path):
    source = write_tiny_model(tmp_path / "model")
    train(tiny_config(tmp_path / "run", source), stop_at=2)
    with pytest.raises(ConfigError, match="the base model"):
        train(tiny_config(tmp_path / "run", write_tiny_model(tmp_path / "other", seed=1)))
    (source / "model.safetensors").unlink()
    assert len(train(tiny_config(tmp_path / "run", source))) == 2


@pytest.mark.slow
def test_the_run_the_base_and_the_data_can_all_move(stopped, tmp_path, tiny_model):
    copy = shutil.copytree(stopped().run.dir, tmp_path / "copy")
    moved = {"model.source": shutil.copytree(tiny_model, tmp_path / "base")}
    moved["data.train"] = shutil.copy(stopped().data.train, tmp_path / "data.jsonl")
    train(Config.from_toml(copy / "config.toml", moved))
    assert status(stopped().run.dir)["step"] == 2
    train(stopped())
    assert_same_run(copy, stopped().run.dir)


def test_a_run_never_starts_from_zero_over_lost_checkpoints(stopped):
    shutil.rmtree(Path(stopped().run.dir) / "checkpoints")
    with pytest.raises(CheckpointError, match="saved at step 2"):
        train(stopped())
    assert len(logged(stopped().run.dir)) == 2


def test_a_missing_optimizer_is_an_error_unless_reset_is_asked_for(tmp_path, tiny_model, caplog):
    config = tiny_config(tmp_path, tiny_model, {"checkpoint.save_optimizer": False})
    train(config, stop_at=2)
    assert {part for part, _ in saved_tensors(tmp_path)} == {"model"}
    with pytest.raises(CheckpointError, match="missing_optimizer"):
        train(config)
    assert len(train(config.replace({"checkpoint.missing_optimizer": "reset"}))) == 2
    assert "optimizer, which starts afresh" in caplog.text


def test_init_from_takes_the_weights_alone(stopped, tmp_path):
    fresh = {"run.dir": tmp_path / "new", "checkpoint.init_from": stopped().run.dir, "train.steps": 0}
    with pytest.raises(CheckpointError, match="another base model"):
        train(stopped(fresh | {"model.source": write_tiny_model(tmp_path / "other", seed=1)}))
    with pytest.raises(CheckpointError, match="--merge"):
        train(stopped(fresh | {"adapter": None}))
    train(stopped(fresh))
    before = saved_tensors(stopped().run.dir)
    for key, tensor in saved_tensors(tmp_path / "new").items():
        assert tensor.equal(before[key] if key[0] == "adapter" else torch.zeros_like(tensor))


@pytest.mark.slow
def test_a_run_outlives_the_adapter_that_it_started_from(stopped, tmp_path, tiny_model):
    train(stopped({"export.final": True}))
    config = tiny_config(tmp_path / "whole", tiny_model, {"adapter.init_from": tmp_path / "run/export"})
    resumed = config.replace({"run.dir": tmp_path / "resumed"})
    train(config)
    train(resumed, stop_at=2)
    shutil.rmtree(tmp_path / "run")
    train(resumed)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_a_live_run_cannot_be_taken(stopped):
    with Trainer(stopped()), pytest.raises(ConfigError, match="another trainer"):
        Trainer(stopped())
    assert len(train(stopped())) == 2


def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(ConfigError, match="is not a run"):
        train(tiny_config(tmp_path))
    assert (tmp_path / "config.toml").read_text() == "mine"
