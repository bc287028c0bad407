"""The Trainer as other programs use it."""

import json
import math
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchft
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_run,
    edit_manifest,
    logged,
    saved_tensors,
    status,
    tiny_config,
    train,
)
from torchft import ConfigError, EarlyStopping, StorageError, Trainer, TrainingError
from torchft.checkpoint.store import committed
from torchft.objectives.sft import SupervisedObjective

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"prompt": "Hi", "completion": "Ahoy"}]


def test_every_public_name_exists():
    assert all(getattr(torchft, name).__name__ == name for name in torchft.__all__)


def test_a_trainer_leaves_the_process_as_it_found_it(tmp_path, capsys):
    handler, threads, random = (
        signal.getsignal(signal.SIGTERM),
        threading.active_count(),
        torch.get_rng_state(),
    )
    with Trainer(tiny_config(tmp_path, None, {"train.steps": 50})) as trainer:
        for _ in trainer.steps():
            assert signal.getsignal(signal.SIGTERM) == handler
            break
    assert not dist.is_initialized() and threading.active_count() <= threads
    assert torch.get_rng_state().equal(random) and capsys.readouterr().out == ""
    assert (status(tmp_path)["state"], status(tmp_path)["checkpoint"]) == ("stopped", 1)


def test_a_loop_can_be_left_and_taken_up_again(tmp_path):
    train(tiny_config(tmp_path / "whole"))
    with Trainer(tiny_config(tmp_path / "paused")) as trainer:
        assert next(trainer.steps()).step == 1
        trainer.fit()
    assert_same_run(tmp_path / "whole", tmp_path / "paused")


def test_callbacks_hear_everything_in_order(tmp_path):
    heard = []

    class Listener:
        def __getattr__(self, hook):
            if not hook.startswith("on_"):
                raise AttributeError(hook)
            return lambda trainer, *_: heard.append(f"{hook[3:]} {trainer.step}")

    train(tiny_config(tmp_path, None, {"train.steps": 2}), callbacks=[Listener()], eval_data=ROWS)
    assert heard == ["start 0", "eval 0", "step 1", "step 2", "eval 2", "checkpoint 2", "end 2"]


@pytest.mark.slow
def test_a_custom_optimizer_resumes_exactly_and_is_not_swapped_unnoticed(tmp_path):
    def sgd(groups):
        return torch.optim.SGD(groups, momentum=0.9)

    train(tiny_config(tmp_path / "whole"), optimizer=sgd)
    train(tiny_config(tmp_path / "resumed"), stop_at=2, optimizer=sgd)
    with pytest.raises(ConfigError, match='was "SGD", is now "adamw"'):
        train(tiny_config(tmp_path / "resumed"))
    train(tiny_config(tmp_path / "resumed"), optimizer=sgd)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
def test_early_stopping_keeps_its_count_across_a_resume(tmp_path):
    config = tiny_config(tmp_path, None, {"train.steps": 9, "optimizer.lr": 0.0, "eval.every_steps": 1})
    for stop_at, expected in [(2, [1, 2]), (None, [3]), (None, [])]:
        taken = train(config, stop_at=stop_at, callbacks=[EarlyStopping(patience=3)], eval_data=ROWS)
        assert [metrics.step for metrics in taken] == expected
    assert status(tmp_path)["state"] == "finished"


def test_early_stopping_counts_small_gains_as_none_and_goes_on_from_an_earlier_releases_count(tmp_path):
    config = tiny_config(tmp_path, None, {"train.steps": 9, "eval.every_steps": 1})
    train(config, stop_at=1, eval_data=ROWS)
    before, after = logged(tmp_path, "eval_loss")
    assert after < before
    counted = {"callback.EarlyStopping": {"best": before, "misses": 1}}
    edit_manifest(tmp_path, lambda manifest: manifest.parts.update(counted))
    taken = train(config, callbacks=[EarlyStopping(patience=3, min_delta=100.0)], eval_data=ROWS)
    assert [metrics.step for metrics in taken] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, None])
def test_one_rank_stops_all_inside_the_callers_group(tmp_path, number):
    def work():
        with Trainer(tiny_config(tmp_path), handle_signals=True) as trainer:
            for metrics in trainer.steps():
                if (trainer.rank, metrics.step) == (1, 2):
                    os.kill(os.getpid(), number) if number else trainer.request_stop()
        return trainer.state, trainer.step, dist.is_initialized()

    assert run_ranks(2, work) == [("stopped", 2, True)] * 2
    assert status(tmp_path)["checkpoint"] == 2


@pytest.mark.slow
def test_the_clock_stops_the_run_after_at_least_one_step(tmp_path):
    config = tiny_config(tmp_path, None, {"run.max_minutes": 1e-6})
    assert [len(train(config)), len(train(config))] == [1, 1]
    assert status(tmp_path)["state"] == "stopped"


class Poisoned(SupervisedObjective):
    """Makes the loss, or only the gradient, NaN on the last rank at some steps."""

    def __init__(self, steps, gradient_only=False):
        self.steps, self.gradient_only, self.step = steps, gradient_only, 0

    def weights(self, supervised_tokens):
        self.step += 1
        return supervised_tokens

    def __call__(self, batch, head):
        loss = head.loss_sum() * 1
        if self.step in self.steps and dist.get_rank() == dist.get_world_size() - 1:
            loss.register_hook(lambda gradient: gradient * math.nan)
            return {"loss": loss if self.gradient_only else loss + math.nan}
        return {"loss": loss}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "gradient_only"), [(1, False), (2, True)])
def test_a_non_finite_step_is_skipped_and_changes_nothing(tmp_path, ranks, gradient_only):
    config = tiny_config(tmp_path, None, {"checkpoint.every_steps": 1})
    taken = train(config, ranks, stop_at=2, objective=Poisoned({2}, gradient_only))
    taken += train(config, ranks, stop_at=3, objective=Poisoned(set()))
    assert [metrics.skipped for metrics in taken] == [False, True, False]
    before, after = (saved_tensors(tmp_path / f"checkpoints/step-00000{step}") for step in (1, 2))
    assert all(before[key].equal(after[key]) for key in before)
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path).values())


def test_several_non_finite_steps_in_a_row_fail_the_run(tmp_path):
    config = tiny_config(
        tmp_path, None, {"train.steps": 9, "train.max_skipped_steps": 2, "checkpoint.every_steps": 1}
    )
    with pytest.raises(TrainingError, match="2 steps in a row, up to step 5"):
        train(config, objective=Poisoned({2, 4, 5}))
    assert status(tmp_path)["state"] == "failed"
    assert list(committed(tmp_path / "checkpoints")) == [1, 3]


def test_the_best_evaluation_can_be_saved_whenever_it_comes(tmp_path):
    options = {"train.steps": 12, "optimizer.lr": 0.03, "eval.every_steps": 1, "checkpoint.keep": 1}
    train(
        tiny_config(tmp_path, None, options | {"checkpoint.on_best": True}),
        eval_data=[{"text": "0123456789"}],
    )
    losses = logged(tmp_path, "eval_loss")[1:]
    best = 1 + losses.index(min(losses))
    assert best < 12 and list(committed(tmp_path / "checkpoints")) == [best, 12]


def test_running_out_of_memory_ends_with_advice(tmp_path):
    class Greedy(SupervisedObjective):
        def __call__(self, batch, head):
            raise torch.OutOfMemoryError

    with pytest.raises(TrainingError, match=r"out of memory.*--\w+\.\w+"):
        train(tiny_config(tmp_path), objective=Greedy())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_failed_write_on_rank_0_stops_every_rank(tmp_path):
    def work():
        with pytest.raises(StorageError, match="disk full"), Trainer(tiny_config(tmp_path)) as trainer:
            for metrics in trainer.steps():
                if (trainer.rank, metrics.step) == (0, 1):
                    (tmp_path / ".status.json.new").symlink_to("/dev/full")
        return trainer.state

    assert run_ranks(2, work) == ["failed", "failed"]


@pytest.mark.slow
def test_chosen_steps_are_profiled(tmp_path):
    train(tiny_config(tmp_path, None, {"profile.steps": [2]}))
    (trace,) = (tmp_path / "profile").iterdir()
    assert trace.name == "step-000002-rank-0.json"
    assert any("AdamW" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_embedding_example(tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "embed_trainer.py", tmp_path)
    assert capsys.readouterr().out.endswith("saved step-000012\nfinished\n")
    assert logged(tmp_path, "eval_loss")[-1] < logged(tmp_path, "eval_loss")[0]


@pytest.mark.slow
def test_the_distillation_example(tmp_path, monkeypatch, tiny_model):
    run_example(monkeypatch, "distill.py", tiny_model, tmp_path)
    assert 0 < logged(tmp_path, "eval_loss")[-1] < 0.9 * logged(tmp_path, "eval_loss")[0]


@pytest.mark.slow
def test_the_reward_model_example(tmp_path, monkeypatch):
    run_example(monkeypatch, "reward_model.py", tmp_path)
    assert logged(tmp_path, "eval_loss")[0] == pytest.approx(math.log(2))
    assert logged(tmp_path, "eval_accuracy")[-1] == 1 and len(logged(tmp_path, "score_norm")) == 12
