"""What programs give to the Trainer, their mistakes included, and how notebooks use it."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchft
from tests.support.runs import assert_same_run, logged, status, tiny_config, train
from torchft import (
    Callback,
    CheckpointError,
    CheckpointManager,
    ConfigError,
    EarlyStopping,
    Trainer,
    UserError,
)
from torchft.engine.engine import Engine
from torchft.objectives.sft import SupervisedObjective
from torchft.run_dir import RunDirectory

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
    assert "harbour" not in card and "adamw" not in card and '\nobjective = "sft"' in card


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


@pytest.mark.slow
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


class Tripled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 3 * self.inner(x)


def add_gate(model):
    model.blocks[0].mlp.gate = nn.Parameter(torch.ones(1))


def swap_norm(model):
    model.model.norm.weight = nn.Parameter(torch.ones(model.args.dim))


def swap_frozen(model):
    model.model.norm.weight = nn.Parameter(torch.ones(model.args.dim), requires_grad=False)


def unfreeze(model):
    model.model.norm.requires_grad_()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (add_gate, "mlp.gate"),
        (swap_norm, "norm.weight"),
        (swap_frozen, "norm.weight"),
        (unfreeze, "norm.weight"),
    ],
)
def test_a_parameter_that_comes_later_is_refused_at_the_next_step(tmp_path, change, name):
    with Trainer(tiny_config(tmp_path, None, {"adapter.rank": 2})) as trainer:
        next(steps := trainer.steps())
        change(trainer.model)
        with pytest.raises(UserError, match=f"{name} was added"):
            next(steps)
    assert len(logged(tmp_path)) == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", [{}, {"adapter.rank": 2}], ids=["full", "lora"])
def test_replacements_without_new_parameters_train_resume_and_export(tmp_path, method, ranks):
    def wrap(trainer):
        first, last = trainer.model.blocks
        first.mlp.up_proj, last.mlp = Tripled(first.mlp.up_proj), nn.Identity()
        norm = nn.RMSNorm(trainer.model.args.dim, 0.1)
        norm.weight, first.input_layernorm = first.input_layernorm.weight, norm

    def hook(trainer):
        first, last = trainer.model.blocks
        first.mlp.up_proj.register_forward_hook(lambda module, inputs, output: 3 * output)
        last.mlp.forward, first.input_layernorm.eps = lambda x: x, 0.1

    for name, change, stop_at in [("hooked", hook, None), ("wrapped", wrap, 2), ("wrapped", wrap, None)]:
        config = tiny_config(tmp_path / name, None, method | {"export.final": True})
        train(config, ranks, stop_at, callbacks=[SimpleNamespace(on_start=change)])
    assert_same_run(tmp_path / "hooked", tmp_path / "wrapped")
    hooked, wrapped = (next(tmp_path.glob(f"{name}/export/*.safetensors")) for name in ("hooked", "wrapped"))
    assert hooked.read_bytes() == wrapped.read_bytes()


@pytest.mark.slow
def test_logged_values_join_the_current_line(tmp_path):
    class Logs(SupervisedObjective):
        def __call__(self, batch, head):
            trainer.log(grad_mode=torch.is_grad_enabled())
            return super().__call__(batch, head)

        def on_step(self, trainer, metrics):
            trainer.log(in_hook=torch.tensor([metrics.step / 2]), twice=1.23456789)

        def on_eval(self, trainer, metrics):
            trainer.log(in_eval=np.int64(metrics.step))

    options = {"train.steps": 2, "eval.every_steps": 1, "checkpoint.every_steps": 1}
    rows = [{"prompt": "Hi", "completion": "Ahoy"}]
    for _ in range(2):
        config = tiny_config(tmp_path, None, options)
        with Trainer(config, eval_data=rows, objective=Logs(), callbacks=[Logs()]) as trainer:
            metrics = next(trainer.steps())
            trainer.log(in_loop=metrics.step, twice=0)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    names = ["step", "grad_mode", "in_hook", "in_loop", "twice", "in_eval"]
    assert [[line.get(name) for name in names] for line in lines] == [
        [0, False, None, None, None, 0],
        [1, True, 0.5, 1, 0, None],
        [1, False, None, None, None, 1],
        [2, True, 1.0, 2, 0, None],
        [2, False, None, None, None, 2],
    ]


@pytest.mark.parametrize("values", [{"loss": 1.0}, {"note": "text"}, {"many": torch.ones(2)}])
def test_what_cannot_be_logged_is_named(tmp_path, values):
    with Trainer(tiny_config(tmp_path)) as trainer, pytest.raises(UserError, match=next(iter(values))):
        trainer.log(**values)


def test_the_tokenizer_is_the_runs(tmp_path):
    with Trainer(tiny_config(tmp_path, None, {"model.add_tokens": ["<ahoy>"]})) as trainer:
        assert trainer.tokenizer.encode("<ahoy>") == [trainer.model.args.vocab_size - 1]
        assert trainer.tokenizer.decode(trainer.tokenizer.encode("Naïve <ahoy>")) == "Naïve <ahoy>"


@pytest.mark.slow
def test_a_steps_time_is_the_wall_clocks_without_evaluations_and_saves(tmp_path, monkeypatch):
    """On a clock that only the status file, evaluations and saves advance."""
    clock = SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def slow(*args, **options):
            clock.now += seconds
            return function(*args, **options)

        return slow

    monkeypatch.setattr("torchft.train.clock.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Engine, "train_step", taking(1, Engine.train_step))
    monkeypatch.setattr(RunDirectory, "write_status", taking(2, RunDirectory.write_status))
    monkeypatch.setattr(CheckpointManager, "save", taking(100, CheckpointManager.save))
    config = tiny_config(tmp_path, None, {"eval.every_steps": 1, "checkpoint.every_steps": 1})
    steps = train(config, eval_data=[{"text": "Ahoy"}])
    assert [step.tokens / step.tokens_per_s for step in steps] == pytest.approx([1, 3, 3, 3])


def test_logits_go_to_the_device_that_computes_and_not_where_offloaded_weights_wait(tmp_path, tiny_model):
    with (
        Trainer(tiny_config(tmp_path, tiny_model, {"parallel.cpu_offload": True})) as trainer,
        torch.no_grad(),
    ):
        torch.testing.assert_close(
            trainer.model.logits([1, 2]), torchft.load_model(tiny_model).logits([1, 2])
        )
        assert trainer.model.compute_device == trainer.device
    model = torchft.load_model(tiny_model)
    model.compute_device, model.forward = torch.device("meta"), lambda batch: batch.tokens
    assert model.logits([1, 2]).is_meta


@pytest.mark.slow
def test_a_run_that_freezes_some_weights_resumes(tmp_path):
    freeze = SimpleNamespace(on_start=lambda trainer: trainer.model.blocks[0].requires_grad_(False))
    for name, stop_at in [("whole", None), ("resumed", 2), ("resumed", None)]:
        train(tiny_config(tmp_path / name), stop_at=stop_at, callbacks=[freeze])
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
