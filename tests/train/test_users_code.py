"""A user's code that fails, hangs or is interrupted costs no finished step, and falsifies none."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from tests.support import post_training as data
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, status, tiny_config, train
from torchft import TrainingError, UserError
from torchft.checkpoint.store import committed
from torchft.objectives.sft import SupervisedObjective
from torchft.train import stopping


class Judge:
    """A reward, and a callback. In step 2 it calls `action` for each reply, and returns what that does."""

    def __init__(self, action=None):
        self.action, self.step = action, 0

    def on_step(self, trainer, metrics):
        self.step = metrics.step

    def __call__(self, reply, record):
        return self.action() if self.action and self.step == 1 else data.scattered(reply, record)


def run_grpo(folder, action=None):
    config = data.small_config(folder, None, data.GRPO | {"grpo.max_tokens": 2, "train.steps": 2})
    judge = Judge(action)
    train(config, train_data=data.PROMPTS, rewards=[judge], callbacks=[judge], handle_signals=True)


def is_interrupted():
    """As a scorer whose program Ctrl-C has ended."""
    os.kill(os.getpid(), signal.SIGUSR1)
    return 0


def fails_as_it_is_interrupted():
    return 1 / is_interrupted()


def hangs():
    """Rank 0 hangs, and swallows errors. The last rank gets the signal."""
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGTERM)
    for _ in range(2 if dist.get_rank() == 0 else 0):
        with suppress(Exception):
            time.sleep(600)
    return 0


def times_out():
    if dist.get_rank() == dist.get_world_size() - 1:
        raise TimeoutError("no answer")
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "actions"),
    [(1, [is_interrupted, fails_as_it_is_interrupted, hangs, times_out]), (2, [hangs, times_out])],
)
def test_a_step_whose_scoring_goes_wrong_is_left_out_and_the_one_before_is_saved(tmp_path, ranks, actions):
    def all_runs():
        run_grpo(tmp_path / "calm")
        for action in actions:
            folder, state = tmp_path / action.__name__, "stopped"
            try:
                run_grpo(folder, action)
            except UserError as error:
                assert action is times_out and "no answer" in str(error)
                state = "failed"
            if os.environ["RANK"] == "0":
                assert status(folder) == {"state": state, "step": 1, "total_steps": 2, "checkpoint": 1}
            run_grpo(folder)

    run_ranks(ranks, all_runs, timeout=100)
    for action in actions:
        assert_same_run(tmp_path / "calm", tmp_path / action.__name__)
        assert logged(tmp_path / "calm", "reward") == logged(tmp_path / action.__name__, "reward")


class FailsInStepTwo(SupervisedObjective):
    """An objective, and a callback."""

    def __init__(self, where=None):
        self.where, self.step = where, 0

    def __call__(self, batch, head):
        if (self.where, self.step) == ("objective", 2) and torch.is_grad_enabled():
            raise KeyError
        return super().__call__(batch, head)

    def on_step(self, trainer, metrics):
        self.step = metrics.step
        if (self.where, self.step) == ("callback", 2):
            raise KeyError


@pytest.mark.slow
def test_an_error_in_an_objective_or_a_callback_saves_the_last_step(tmp_path):
    def run(name, where=None):
        config = tiny_config(tmp_path / name, None, {"train.steps": 3, "eval.every_steps": 2})
        code = FailsInStepTwo(where)
        return train(config, objective=code, callbacks=[code], train_data=data.CHATS, eval_data=data.CHATS)

    run("calm")
    for where in ("objective", "callback"):
        with pytest.raises(KeyError):
            run(where, where)
        assert status(tmp_path / where)["state"] == "failed" and len(run(where)) == 1
        assert_same_run(tmp_path / "calm", tmp_path / where)
        assert logged(tmp_path / "calm", "eval_loss") == logged(tmp_path / where, "eval_loss")


class FailsHalfway(torch.optim.SGD):
    steps = 0

    def step(self):
        super().step()
        self.steps += 1
        if self.steps == 2:
            raise KeyError


class Counts:
    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...

    def on_step(self, trainer, metrics):
        raise KeyError


@pytest.mark.parametrize("options", [{"optimizer": FailsHalfway}, {"callbacks": [Counts()]}])
def test_a_state_that_is_half_changed_is_not_saved(tmp_path, options):
    with pytest.raises(KeyError):
        train(tiny_config(tmp_path), train_data=data.CHATS, **options)
    assert not committed(tmp_path / "checkpoints")


def test_a_forked_child_can_be_terminated():
    with stopping.StopCondition(None).catching_signals(), stopping.StopCondition(None).catching_signals():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_a_second_ctrl_c_interrupts_unless_it_is_an_echo(monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 60)
    with stopping.StopCondition(None).catching_signals():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(stopping, "_ECHO_SECONDS", 0)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_a_reward_that_never_gives_a_signal_fails_the_run_across_a_resume(tmp_path):
    settings = {"train.steps": 10, "grpo.max_tokens": 1, "grpo.beta": 0.1, "export.final": True}
    config = data.small_config(tmp_path, None, data.GRPO | settings | {"train.global_batch_size": 1})
    options = {"train_data": data.PROMPTS, "rewards": [lambda reply, record: 1]}
    train(config, stop_at=5, **options)
    with pytest.raises(TrainingError, match="none of its 10 steps had anything to learn from"):
        train(config, **options)
    assert status(tmp_path)["state"] == "failed" and not (tmp_path / "export").exists()
