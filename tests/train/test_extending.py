"""What programs give to the Trainer, their mistakes included, and how notebooks use it."""

import json
import logging

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torchft
from tests.support.runs import assert_same_run, logged, status, tiny_config, train
from torchft import Callback, CheckpointError, ConfigError, EarlyStopping, Trainer, UserError
from torchft.runs.saved import recorded_config
from torchft.train.objectives import SupervisedObjective

PAIRS = [{"prompt": f"{n}?", "chosen": "Yes, " * n, "rejected": "No"} for n in range(1, 9)]


class Misspelt(Callback):
    def on_step_end(self, trainer, metrics): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [(Misspelt(), "Misspelt.on_step_end would never"), (print, "has no hook"), (EarlyStopping, "is a class")],
)
def test_a_callback_that_would_never_be_called_is_refused(tmp_path, callback, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny_config(tmp_path), callbacks=[callback])


def test_early_stopping_without_held_out_data_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="needs held-out data"):
        train(tiny_config(tmp_path), callbacks=[EarlyStopping()])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"cost": x}, lambda x: {"loss": x, "_flops": x}])
def test_an_objectives_result_is_checked(tmp_path, wrap):
    class Wrong(SupervisedObjective):
        def __call__(self, batch, head):
            return wrap(head.loss_sum())

    with pytest.raises(UserError, match="Wrong must return a dict"):
        train(tiny_config(tmp_path), objective=Wrong())


class Average:
    def __init__(self, first=None):
        self.values = first

    def on_step(self, trainer, metrics):
        total = metrics.loss + (self.values["sum"] if self.values else torch.zeros(2))
        self.values = {"sum": total, "last": np.float32(metrics.loss)}

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_a_callbacks_tensors_may_appear_after_its_start(tmp_path):
    train(tiny_config(tmp_path), stop_at=2, callbacks=[Average()])
    train(tiny_config(tmp_path), callbacks=[resumed := Average()])
    assert resumed.values["sum"].tolist() == pytest.approx([sum(logged(tmp_path))] * 2)


def test_a_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    with pytest.raises(CheckpointError, match=r"callback\.Average\.values is a set"):
        Trainer(tiny_config(tmp_path), callbacks=[Average({1})])


def test_an_optimizer_factory_sees_names_and_is_warned_of_bf16(tmp_path, caplog):
    def only_b(groups):
        named = zip(groups[0]["param_names"], groups[0]["params"], strict=True)
        chosen.update({name: weight for name, weight in named if name.endswith("lora_B")})
        return torch.optim.SGD(chosen.values(), lr=0.1)

    chosen, config = {}, tiny_config(tmp_path, None, {"adapter.rank": 2, "precision.policy": "bf16-pure"})
    with Trainer(config, optimizer=only_b) as trainer:
        assert len(chosen) == 14 and all(trainer.model.get_parameter(name) is chosen[name] for name in chosen)
    assert "loses most small updates" in caplog.text


def test_the_card_does_not_credit_settings_that_a_program_replaced(tmp_path):
    rows = [{"prompt": "Hi", "completion": "Ahoy"}]
    train(tiny_config(tmp_path / "run"), stop_at=1, train_data=rows, optimizer=torch.optim.SGD)
    card = (torchft.export(tmp_path / "run", tmp_path / "out") / "README.md").read_text()
    assert "harbour" not in card and "adamw" not in card and 'train.objective = "sft"' in card


def test_an_interrupted_trainer_says_how_to_go_on(tmp_path):
    class Interrupts:
        def on_step(self, trainer, metrics):
            raise KeyboardInterrupt

    with Trainer(tiny_config(tmp_path), callbacks=[Interrupts()]) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit()
        with pytest.raises(UserError, match=r"has failed.*make a new one"):
            trainer.fit()


def test_two_trainers_may_be_open_at_once_and_close_in_any_order(tmp_path):
    first, second = (Trainer(tiny_config(tmp_path / name)) for name in ("first", "second"))
    with second:
        with first:
            first.fit()
        second.fit()
    assert not dist.is_initialized()
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_a_stop_ends_dpos_reference_pass_and_saves_no_half_of_it(tmp_path):
    options = {"train.objective": "dpo", "train.micro_batch_tokens": 64}
    train(tiny_config(tmp_path / "whole", None, options), train_data=PAIRS)
    config, passes = tiny_config(tmp_path / "stopped", None, options), []
    with Trainer(config, train_data=PAIRS) as trainer:
        trainer.model.register_forward_hook(lambda *_: passes.append(trainer.request_stop()))
        trainer.fit()
    assert len(passes) == 1
    assert (status(config.run.dir)["state"], status(config.run.dir)["checkpoint"]) == ("stopped", None)
    train(config, train_data=PAIRS)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


def test_eval_scores_the_chosen_replies_of_a_dpo_run(tmp_path, capsys):
    from torchft.cli.main import main

    train(tiny_config(tmp_path / "run", None, {"train.objective": "dpo"}), stop_at=1, train_data=PAIRS)
    chats = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    losses = []
    for records, flags in [(PAIRS, []), (chats, ["--train.objective", "sft"])]:
        (tmp_path / "data.json").write_text(json.dumps(records))
        assert (
            main(["eval", str(tmp_path / "run"), "--data", str(tmp_path / "data.json"), "--json", *flags])
            == 0
        )
        losses.append(json.loads(capsys.readouterr().out)["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_later_versions_setting_asks_for_an_upgrade():
    values = tiny_config("run").to_dict()
    values["train"]["teleport"] = True
    with pytest.raises(CheckpointError, match=r"train\.teleport.*Upgrade"):
        recorded_config(values)


@pytest.mark.parametrize(("budget", "warned"), [(200, True), (400, False)])
def test_a_budget_too_small_to_share_a_prefix_is_pointed_out(tmp_path, caplog, budget, warned):
    rows = [{"prompt": "Context. " * 20 + f"{n}?", "completion": "Yes"} for n in range(4)]
    with caplog.at_level(logging.WARNING):
        Trainer(tiny_config(tmp_path, None, {"train.micro_batch_tokens": budget}), train_data=rows).close()
    assert ("too few to share" in caplog.text) == warned


def test_wrong_kinds_of_argument_are_named(tiny_model):
    with pytest.raises(UserError, match=r"Config\.from_toml"):
        Trainer("debug.toml")
    with pytest.raises(UserError, match=r"shape \[1, 3\]"):
        torchft.load_model(tiny_model).logits([[1, 2, 3]])


def test_steps_are_logged_for_programs(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "torchft.metrics"):
        (metrics,) = train(tiny_config(tmp_path), stop_at=1)
    assert f"step 1: loss {metrics.loss:.4f}" in caplog.text
