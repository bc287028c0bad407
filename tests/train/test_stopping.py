"""Long phases stop when asked, and the run loses nothing by it."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness.processes import wait_for
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, status, tiny_config, train
from torchft import EarlyStopping, Trainer
from torchft.checkpoint.store import committed, find_checkpoint
from torchft.objectives.sft import SupervisedObjective
from torchft.train import stopping

HELD_OUT = [{"text": f"{n} bottles " * 6} for n in range(40)]
OPTIONS = {"eval.every_steps": 2, "train.micro_batch_tokens": 256}


class Disturbed(SupervisedObjective):
    """The last rank calls `action` in the second micro-batch of the evaluation after `step`."""

    def __init__(self, step=None, action=None):
        self.at, self.action, self.step, self.seen = step, action, 0, 0

    def on_step(self, trainer, metrics):
        self.step, self.seen = metrics.step, 0

    def __call__(self, batch, head):
        if not torch.is_grad_enabled():
            self.seen += 1
            if (self.step, self.seen) == (self.at, 2) and dist.get_rank() == dist.get_world_size() - 1:
                self.action()
        return super().__call__(batch, head)


def run(config, step=None, action=None, callbacks=()):
    """How many micro-batches its last evaluation took."""
    objective = Disturbed(step, action)
    train(
        config,
        objective=objective,
        callbacks=[objective, *callbacks],
        eval_data=HELD_OUT,
        handle_signals=True,
    )
    return objective.seen


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def assert_same_evaluations(one, other):
    assert_same_run(one, other)
    for field in ("step", "eval_loss"):
        assert logged(one, field) == logged(other, field)
    assert find_checkpoint(one).score == find_checkpoint(other).score == logged(one, "eval_loss")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "step"), [(1, 0), (1, 2), (1, 4), (2, 2)])
def test_a_signal_cuts_an_evaluation_which_a_resume_takes_again(tmp_path, ranks, step):
    calm, cut = (tiny_config(tmp_path / name, None, OPTIONS) for name in ("calm", "cut"))

    def both():
        assert run(calm) > 3 and run(cut, step, terminate) == 2
        assert status(cut.run.dir) == {
            "state": "stopped",
            "step": step,
            "total_steps": 4,
            "checkpoint": step or None,
        }
        assert len(logged(cut.run.dir, "eval_loss")) == step // 2
        run(cut)

    both() if ranks == 1 else run_ranks(ranks, both)
    assert_same_evaluations(calm.run.dir, cut.run.dir)


def test_a_signal_is_acknowledged_at_once(tmp_path, caplog):
    def terminate_and_wait():
        terminate()
        wait_for(lambda: "got SIGTERM: saving and stopping" in caplog.text, 20)

    caplog.set_level("INFO", "torchft")
    assert run(tiny_config(tmp_path, None, OPTIONS), 2, terminate_and_wait) == 2


def test_the_clock_cuts_an_evaluation(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    config = tiny_config(tmp_path, None, OPTIONS | {"run.max_minutes": 10})
    assert run(config, 2, lambda: clock.append(599)) == 2
    assert (status(tmp_path)["state"], find_checkpoint(tmp_path).step) == ("stopped", 2)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4])
def test_a_save_that_is_due_is_safe_before_the_evaluation(tmp_path, step):
    def crash():
        assert max(committed(tmp_path / "cut/checkpoints")) == step
        raise KeyError

    options = OPTIONS | ({"checkpoint.every_steps": 2} if step == 2 else {})
    calm, cut = (tiny_config(tmp_path / name, None, options) for name in ("calm", "cut"))
    run(calm, callbacks=[EarlyStopping()])
    with pytest.raises(KeyError):
        run(cut, step, crash, [EarlyStopping()])
    run(cut, callbacks=[EarlyStopping()])
    assert_same_evaluations(calm.run.dir, cut.run.dir)
    assert find_checkpoint(calm.run.dir).manifest.parts == find_checkpoint(cut.run.dir).manifest.parts


@pytest.mark.slow
def test_an_evaluation_that_outlasts_a_save_makes_one_due(tmp_path):
    with Trainer(tiny_config(tmp_path, None, OPTIONS), eval_data=HELD_OUT) as trainer:
        trainer._checkpointer.seconds_to_save = 0
        trainer.fit()
    assert list(committed(tmp_path / "checkpoints")) == [2, 4]


@pytest.mark.slow
def test_what_a_callback_changes_in_an_evaluation_is_saved_and_announced_once(tmp_path):
    class Shrinks:
        announced = ()

        def on_eval(self, trainer, metrics):
            trainer.model.get_parameter("model.norm.weight").data.mul_(0.5)

        def on_checkpoint(self, trainer, path):
            self.announced += (find_checkpoint(path).step,)

    options = OPTIONS | {"checkpoint.every_steps": 2}
    calm, cut = (tiny_config(tmp_path / name, None, options) for name in ("calm", "cut"))
    train(calm, eval_data=HELD_OUT, callbacks=[callback := Shrinks()])
    for stop_at in (2, None):
        train(cut, stop_at=stop_at, eval_data=HELD_OUT, callbacks=[Shrinks()])
    assert_same_evaluations(calm.run.dir, cut.run.dir)
    assert callback.announced == (2, 4)


@pytest.mark.slow
def test_an_evaluation_that_was_logged_and_not_saved_stands_once(tmp_path):
    class Crashes:
        def on_eval(self, trainer, metrics):
            if metrics.step == 4:
                raise KeyError

    config = tiny_config(tmp_path, None, OPTIONS)
    with pytest.raises(KeyError):
        train(config, eval_data=HELD_OUT, callbacks=[Crashes()])
    assert train(config, eval_data=HELD_OUT) == []
    assert logged(tmp_path, "step") == [0, 1, 2, 2, 3, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["trainer.resume", "reporting.MetricsLogger"])
def test_a_start_that_crashes_says_so_and_the_next_goes_on(tmp_path, monkeypatch, place):
    config = tiny_config(tmp_path, None, {"train.steps": 2})
    train(config, stop_at=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(f"torchft.train.{place}", lambda *_: 1 / 0)
        train(config)
    assert status(tmp_path) == {"state": "failed", "step": 1, "total_steps": 2, "checkpoint": 1}
    assert len(train(config)) == 1


@pytest.mark.slow
def test_a_resume_keeps_as_many_checkpoints_as_the_run_was_told_to(tmp_path):
    mirror = tmp_path / "mirror"
    settings = {"checkpoint.every_steps": 1, "train.global_batch_size": 1, "checkpoint.mirror": str(mirror)}
    config = tiny_config(run := tmp_path / "run", None, settings)
    train(config.replace({"checkpoint.keep": 9}), stop_at=3)
    train(config)
    assert list(committed(run / "checkpoints")) == list(committed(mirror / "checkpoints")) == [1, 2, 3, 4]
    train(config.replace({"checkpoint.keep": 2, "train.steps": 5}))
    assert list(committed(run / "checkpoints")) == list(committed(mirror / "checkpoints")) == [4, 5]


def test_a_signal_cuts_the_export(tmp_path):
    config = tiny_config(tmp_path, None, {"export.final": True})
    callback = SimpleNamespace(on_step=lambda trainer, metrics: metrics.step == 4 and terminate())
    train(config, callbacks=[callback], handle_signals=True)
    assert status(tmp_path)["state"] == "stopped" and not list(tmp_path.glob("*export*"))
    assert train(config) == [] and (tmp_path / "export/model.safetensors").exists()
