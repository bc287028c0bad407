"""The defaults that follow the objective or the data, and configs as runs have stored them."""

import pytest

from tests.support import post_training as data
from tests.support.data import write_jsonl
from tests.support.models import write_tiny_model
from tests.support.runs import assert_same_run, edit_manifest, logged, tiny_config, train
from torchft import Config, ConfigError, load_model
from torchft.train.resolve import objective_settings


@pytest.mark.parametrize(
    ("overrides", "beta"),
    [
        ({}, 0.1),
        ({"train.dpo_loss": "simpo"}, 2.0),
        ({"train.dpo_loss": "simpo", "train.dpo_beta": 0.1}, 0.1),
    ],
)
def test_beta_follows_the_loss(overrides, beta):
    config = tiny_config("run", None, {"train.objective": "dpo"} | overrides)
    assert objective_settings(config)["train.dpo_beta"] == beta


@pytest.mark.slow
def test_kto_evens_out_its_labels_and_a_resume_keeps_that(tmp_path):
    records = [record | {"label": index > 0} for index, record in enumerate(data.CHATS)]
    default = data.small_config(tmp_path / "default", None, {"train.objective": "kto"})
    train(default, stop_at=1, train_data=records)
    train(default, train_data=records)
    train(default.replace({"run.dir": tmp_path / "set", "kto.undesirable_weight": 5.0}), train_data=records)
    assert_same_run(tmp_path / "default", tmp_path / "set")


def test_a_key_that_version_0_1_stored_and_ignored_does_not_stop_a_resume(tmp_path):
    train(tiny_config(tmp_path, None, {"train.steps": 2}), stop_at=1)
    edit_manifest(tmp_path, lambda manifest: manifest.metadata["config"]["train"].update(dpo_beta=0.2))
    file = tmp_path / "config.toml"
    file.write_text(file.read_text().replace("dpo_beta = 0.1", "dpo_beta = 0.2"))
    with pytest.raises(ConfigError, match="dpo_beta needs"):  # this version's file, which a user has edited
        Config.from_toml(file)
    file.write_text(file.read_text().partition("\n")[2])
    assert [metrics.step for metrics in train(Config.from_toml(file))] == [2]


@pytest.mark.slow
def test_a_project_that_has_moved_whole_opens_and_repeats_its_run(tmp_path):
    old, new = tmp_path / "old", tmp_path / "deeper" / "new"
    base = write_tiny_model(old / "base")
    write_jsonl(old / "part-1.jsonl", data.CHATS)
    train(
        data.small_config(old / "runs/first", base, {"adapter.rank": 2, "data.train": old / "part-*.jsonl"})
    )
    new.parent.mkdir()
    old.rename(new)
    load_model(new / "runs/first")
    train(Config.from_toml(new / "runs/first/config.toml", {"run.dir": new / "runs/again"}))
    assert logged(new / "runs/again") == logged(new / "runs/first")
