"""A run that follows another starts from exactly the model that the first ended with."""

import shutil

import pytest
import torch

from tests.support import post_training as data
from tests.support.exports import OWN_TEMPLATE
from tests.support.reference import TOKENS, difference, logits
from tests.support.runs import assert_same_run, logged, train
from torchft import CheckpointError, Config, ConfigError, Trainer, export, load_model

pytestmark = pytest.mark.slow

WITH_ADDED = torch.cat([TOKENS, torch.arange(256, 260)])
RECORDS = [*data.CHATS, {"prompt": "Say <|endoftext|>", "completion": "No."}]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A QLoRA run with a template and tokens of its own, beside its base and its two exports."""
    folder = tmp_path_factory.mktemp("first")
    (folder / "own.jinja").write_text("{{ tone }}" + OWN_TEMPLATE)
    settings = {
        "model.chat_template": folder / "own.jinja",
        "model.template_args": {"tone": "Be brief. "},
        "model.add_tokens": ["<done>", "<|endoftext|>"],
        "model.quantize": "nf4",
        "adapter.rank": 2,
        "optimizer.lr": 0.03,
    }
    train(
        data.small_config(folder / "run", data.write_stopping_model(folder / "base"), settings),
        train_data=RECORDS,
    )
    export(folder / "run", folder / "adapter")
    export(folder / "run", folder / "merged", merge=True)
    return folder


def second_config(first, run_dir, route, overrides=None):
    routes = {
        "checkpoint": {"adapter": {}, "checkpoint.init_from": first / "run"},
        "adapter": {"adapter.init_from": first / "adapter"},
        "merged": {"adapter.rank": 2, "model.source": first / "merged"},
    }
    return data.small_config(run_dir, first / "base", routes[route] | (overrides or {}))


@pytest.mark.parametrize("route", ["checkpoint", "adapter", "merged"])
def test_it_has_the_first_runs_weights_format_and_stops(first, tmp_path, route):
    config = second_config(first, tmp_path, route)
    with (
        Trainer(Config.from_toml(first / "run/config.toml"), train_data=RECORDS) as ended,
        Trainer(config, train_data=RECORDS) as begun,
    ):
        assert difference(begun.model, ended.model, WITH_ADDED) < (1e-5 if route == "merged" else 1e-12)
        assert begun._datasets.train.fingerprint == ended._datasets.train.fingerprint
        assert begun._resolved.inputs.spec.stop_ids == ended._resolved.inputs.spec.stop_ids


@pytest.mark.parametrize(("route", "ranks"), [("checkpoint", 2), ("adapter", 1)])
def test_the_kl_penalty_is_toward_that_model_also_after_a_resume(first, tmp_path, route, ranks):
    options = {"ranks": ranks, "train_data": data.PROMPTS, "rewards": [data.scattered]}
    calm, cut = (
        second_config(first, tmp_path / x, route, data.GRPO | {"grpo.beta": 0.5}) for x in ("calm", "cut")
    )
    train(calm, **options)
    at_first, *later = logged(tmp_path / "calm", "kl")
    assert at_first < 1e-9 and min(later) > 1e-6
    train(cut, stop_at=1, **options)
    train(cut, **options)
    assert_same_run(tmp_path / "calm", tmp_path / "cut")


def test_a_penalty_cannot_be_added_once_the_starting_adapter_is_lost(first, tmp_path):
    config, options = (
        second_config(first, tmp_path, "adapter", data.GRPO),
        {"train_data": data.PROMPTS, "rewards": [data.length]},
    )
    train(config, stop_at=1, **options)
    with pytest.raises(ConfigError, match="has not kept the adapter"):
        train(config.replace({"grpo.beta": 0.1, "run.allow_changes": True}), **options)


def test_it_may_add_tokens_and_its_config_names_the_checkpoint(first, tmp_path):
    config = second_config(first, tmp_path, "checkpoint", {"model.add_tokens": ["<more>"]})
    with Trainer(config, train_data=RECORDS) as trainer:
        assert trainer.config.adapter.train_tokens == [256, 259, 260]
        expected = logits(load_model(first / "run"), WITH_ADDED)
        torch.testing.assert_close(logits(trainer.model, WITH_ADDED)[:, :260], expected)
    train(config, stop_at=1, train_data=RECORDS)
    assert [metrics.step for metrics in train(config, train_data=RECORDS)] == [2, 3]
    stored = Config.from_toml(tmp_path / "config.toml").checkpoint.init_from
    assert stored == str(first / "run/checkpoints/step-000003")


def test_a_template_that_has_been_edited_since_is_refused(first, tmp_path):
    template = shutil.copy(first / "own.jinja", tmp_path)
    settings = {"model.chat_template": template, "model.add_tokens": ["<done>"], "train.steps": 1}
    train(data.small_config(tmp_path / "one", first / "base", settings), train_data=data.CHATS)
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    config = data.small_config(tmp_path / "two", first / "base", {"checkpoint.init_from": tmp_path / "one"})
    with pytest.raises(CheckpointError, match="chat template is no longer what"):
        Trainer(config, train_data=data.CHATS)
