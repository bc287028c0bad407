"""GRPO's sampling, rewards and evaluation. Its loss is in tests/objectives/test_against_trl.py."""

import json
import math
import random
import signal
import time

import pytest
import torch.distributed as dist
from torch import nn

from tests.support import post_training as data
from tests.support.data import write_jsonl
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, saved_tensors, train
from torchft import ConfigError, DataError, Trainer, TrainingError, UserError
from torchft.checkpoint.store import find_checkpoint
from torchft.cli.main import main
from torchft.config import ParallelConfig
from torchft.data.prompts import Prompt
from torchft.distributed.process_groups import World
from torchft.generation.scorers import Scorer
from torchft.generation.scoring import score_replies
from torchft.metrics.json_lines import read_json_lines
from torchft.objectives.grpo import GRPOObjective
from torchft.objectives.sft import SupervisedObjective


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return data.write_stopping_model(tmp_path_factory.mktemp("model"))


def config_of(folder, source, overrides=None):
    return data.small_config(folder, source, data.GRPO | (overrides or {}))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"adapter.dropout": 0.5}, {"grpo.temperature": 0.6}])
def test_every_sampled_log_probability_is_the_trainers(tmp_path, source, monkeypatch, overrides):
    gaps, log_probs = [], GRPOObjective.log_probs

    def compared(self, batch, head):
        found = log_probs(self, batch, head)
        gaps.append((found - batch.target_extras["sampled"]).abs().max().item())
        return found

    monkeypatch.setattr(GRPOObjective, "log_probs", compared)
    steps = train(config_of(tmp_path, source, overrides), train_data=data.PROMPTS, rewards=[data.scattered])
    assert len(gaps) >= 3 and max(gaps) < 1e-4
    # A group's prompt is computed once.
    assert all(each.computed_tokens < each.tokens / 2 for each in steps)


@pytest.mark.slow
def test_a_step_without_signal_changes_nothing_and_resumes(tmp_path, source, caplog):
    def run(folder, reward, steps, stop_at=None):
        config = config_of(tmp_path / folder, source, {"train.steps": steps, "grpo.max_tokens": 2})
        return train(config, stop_at=stop_at, train_data=data.PROMPTS, rewards={"own": reward})

    run("start", lambda *_: 0.1, 0)
    steps = run("run", lambda *_: 0.1, 11, stop_at=10)
    assert {(x.loss, x.grad_norm, x.computed_tokens, x.extra["no_signal_share"]) for x in steps} == {
        (0, 0, 0, 1)
    }
    assert "10 steps in a row have had nothing to learn from" in caplog.text
    before, after = saved_tensors(tmp_path / "start"), saved_tensors(tmp_path / "run")
    assert before and all(after[key].equal(before[key]) for key in before)
    assert run("run", data.scattered, 11)[0].grad_norm > 0


@pytest.mark.slow
def test_it_learns_and_the_best_step_goes_by_the_reward(tmp_path, source, capsys):
    (tmp_path / "own.py").write_text(
        "def letters(reply, record):\n    return sum(map(str.isalpha, reply)) / 4\n"
    )
    file = write_jsonl(tmp_path / "prompts.jsonl", [{"question": each} for each in data.QUESTIONS])
    overrides = {
        "grpo.rewards": [f"{tmp_path}/own.py:letters", "valid_json"],
        "grpo.reward_weights": [2.0, 0.0],
    }
    overrides |= {"data.train": str(file), "data.eval": {"a": str(file)}, "data.prompt": "{question}"}
    overrides |= {"grpo.max_tokens": 4, "grpo.generations": 8, "train.steps": 12, "export.final": True}
    steps = train(config_of(run := tmp_path / "run", source, overrides | {"eval.every_steps": 6}))
    assert all(each.extra["reward"] == pytest.approx(2 * each.extra["reward_letters"]) for each in steps)
    rewards = logged(run, "eval_reward")
    assert rewards == logged(run, "eval_reward_a") and rewards[0] < 0.5 and rewards[-1] > 1.2
    assert find_checkpoint(run, best=True).score == -max(rewards)
    card = (run / "export" / "README.md").read_text()
    assert str(tmp_path) not in card and f"eval_reward = {round(rewards[-1], 4)}" in card

    kept = read_json_lines(run / "rollouts.jsonl")
    assert len(kept) == 12 * 8 and len({each["prompt"] for each in kept[:8]}) == 1
    assert len({each["reply"] for each in kept[:8]}) > 4
    assert [each["reward_letters"] for each in kept] == [sum(map(str.isalpha, x["reply"])) / 4 for x in kept]
    capsys.readouterr()
    assert main(["eval", str(run), "--data", str(file), "--json", "--config", str(run / "config.toml")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["eval_loss"], found["eval_reward"]) == (None, rewards[-1])
    assert main(["generate", str(run), "--data", str(file), "--to", str(tmp_path / "out.jsonl")]) == 0


@pytest.mark.slow
def test_ranks_agree_on_a_scorer_that_fails_or_does_not_repeat(tmp_path, source):
    def run():
        def broken(reply, record):
            return math.nan if dist.get_rank() else 0

        with pytest.raises(
            UserError, match=r"train_data, index \d: the scorer broken gave nan.*\nThe reply was"
        ):
            train(config_of(tmp_path / "broken", source), train_data=data.PROMPTS, rewards=[broken])
        noise = random.Random(dist.get_rank())
        steps = train(
            config_of(tmp_path / "run", source), train_data=data.PROMPTS, rewards=[lambda *_: noise.random()]
        )
        return [(each.loss, each.extra["reward_lambda"]) for each in steps]

    first, second = run_ranks(2, run)
    assert first == second


@pytest.mark.slow
def test_a_scorer_may_outlast_the_timeout():
    def score():
        dist.barrier()
        ranks = World(ParallelConfig(timeout_seconds=1.5)).ranks
        judge = Scorer("judge", lambda reply, _: time.sleep(2 * ranks.rank) or len(reply))
        return score_replies({"judge": judge}, [Prompt("", {}, [], None)] * 2, ["a", "bc"], ranks)

    assert run_ranks(2, score) == [[{"judge": 1}, {"judge": 2}]] * 2


@pytest.mark.slow
def test_a_model_that_has_diverged_fails_the_run(tmp_path, source):
    config = config_of(
        tmp_path, source, {"precision.policy": "fp16-mixed", "optimizer.lr": 1.0, "train.steps": 8}
    )
    with pytest.raises(TrainingError, match="not finite"):
        train(config, train_data=data.PROMPTS, rewards=[data.scattered])


@pytest.mark.slow
def test_the_samplers_rounding_is_not_clipped(tmp_path, source):
    still = {
        "optimizer.lr": 0.0,
        "grpo.iterations": 2,
        "grpo.epsilon": 1e-4,
        "precision.policy": "bf16-mixed",
    }
    steps = train(config_of(tmp_path, source, still), train_data=data.PROMPTS, rewards=[data.scattered])
    assert max(x.extra["log_prob_difference"] for x in steps) > 1e-4
    assert [x.extra["clipped_share"] for x in steps] == [0, 0, 0]


@pytest.mark.slow
def test_a_signal_cuts_the_scoring_and_a_resume_takes_the_step_again(tmp_path, source):
    def run(name, signal_at=None):
        calls = []

        def reward(reply, record):
            calls.append(reply)
            if len(calls) == signal_at:
                signal.raise_signal(signal.SIGTERM)
            return data.scattered(reply, record)

        config = config_of(tmp_path / name, source, {"grpo.generations": 8})
        with Trainer(config, train_data=data.PROMPTS, rewards=[reward], handle_signals=True) as trainer:
            trainer.fit()
        return trainer.state, trainer.step, len(calls)

    assert run("cut", 24 + 1) == ("stopped", 1, 24 + 16)
    assert (run("cut"), run("calm")) == (("finished", 3, 48), ("finished", 3, 72))
    assert_same_run(tmp_path / "cut", tmp_path / "calm")


@pytest.mark.slow
def test_eval_scores_a_base_as_its_run_does_also_on_pairs(tmp_path, tiny_model, capsys):
    (tmp_path / "own.py").write_text("def length(reply, record):\n    return len(reply)\n")
    file = str(write_jsonl(tmp_path / "pairs.jsonl", data.PAIRS[:2]))
    keys = {"train.objective": "grpo", "grpo.rewards": f"{tmp_path}/own.py:length", "grpo.max_tokens": 3}
    overrides = keys | {"grpo.rewards": [keys["grpo.rewards"]], "data.train": file, "data.eval": file}
    train(config_of(tmp_path / "run", tiny_model, overrides | {"train.steps": 1}))
    capsys.readouterr()
    flags = [f"--{key}={value}" for key, value in keys.items()]
    assert main(["eval", str(tiny_model), "--data", file, "--json", *flags]) == 0
    assert (
        json.loads(capsys.readouterr().out)["eval_reward"] == logged(tmp_path / "run", "eval_reward")[0] > 0
    )


def test_a_reward_and_a_held_out_set_cannot_share_a_name(tmp_path):
    file = str(write_jsonl(tmp_path / "prompts.jsonl", data.PROMPTS))
    config = config_of(tmp_path / "run", None, {"data.train": file, "data.eval": {"length": file}})
    with pytest.raises(ConfigError, match="eval_reward_length would be two figures"):
        Trainer(config, rewards=[data.length])


@pytest.mark.slow
def test_a_resume_notices_other_rewards_and_other_columns(tmp_path, source):
    config = config_of(tmp_path, source)
    train(config, stop_at=1, train_data=data.PROMPTS, rewards=[data.scattered])
    with pytest.raises(ConfigError, match='the rewards: was "reward_scattered", is now "reward_length"'):
        Trainer(config, train_data=data.PROMPTS, rewards=[data.length])
    with pytest.raises(ConfigError, match="the training data is not what"):
        Trainer(config, train_data=[each | {"number": 1} for each in data.PROMPTS], rewards=[data.scattered])


@pytest.mark.parametrize(
    ("overrides", "options", "error", "message"),
    [
        ({}, {}, ConfigError, "grpo.rewards is missing"),
        ({"grpo.rewards": ["exact_match"]}, {}, DataError, "index 0: it has no reply of its own"),
        ({"grpo.reward_weights": [1.0, 2.0]}, {"rewards": [len]}, ConfigError, "for each of the 1 rewards"),
        ({}, {"rewards": [lambda *_: 0, lambda *_: 1]}, ConfigError, "two rewards have the same name"),
        ({}, {"rewards": data.length}, UserError, "rewards takes a list"),
        (
            {"eval.best": "loss"},
            {"rewards": [len], "eval_data": data.PROMPTS},
            ConfigError,
            "of reward, reward_len",
        ),
        ({}, {"objective": SupervisedObjective()}, ConfigError, 'cannot replace "grpo"'),
        ({}, {"model": lambda: nn.Linear(1, 1)}, ConfigError, "for torchft's own models"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, overrides, options, error, message):
    with pytest.raises(error, match=message):
        Trainer(config_of(tmp_path, None, overrides), train_data=data.PROMPTS, **options)


@pytest.mark.slow
def test_async_scorers_of_groups_that_may_not_apply(tmp_path, source):
    async def places(replies, record):
        return [None, 1, 2, None] if len(replies) == 4 else [None]  # an evaluation's group is one reply

    def first_only(replies, record):
        return [0.5, *[None] * (len(replies) - 1)]

    config = config_of(tmp_path, source, {"train.steps": 1, "grpo.scale_rewards": False})
    rewards = [places, first_only]
    (step,) = train(config, train_data=data.PROMPTS[2:], eval_data=data.PROMPTS[:2], rewards=rewards)
    expected = {"reward": 3.5 / 3, "reward_places": 1.5, "reward_first_only": 0.5, "unscored_share": 0.25}
    assert {name: step.extra[name] for name in expected} == pytest.approx(expected)
    lines = list(read_json_lines(tmp_path / "rollouts.jsonl"))
    assert [line["reward"] for line in lines] == [0.5, 1, 2, None]
    assert [line["advantage"] for line in lines] == pytest.approx([-2 / 3, -1 / 6, 5 / 6, 0])
    evaluation = next(line for line in read_json_lines(tmp_path / "metrics.jsonl") if "eval_reward" in line)
    assert evaluation["eval_reward"] == 0.5 and "eval_reward_places" not in evaluation
