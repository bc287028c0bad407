"""GRPO runs that get SIGKILL at random instants until they finish, beside an undisturbed one.

python -m benchmarks.grpo_kills --kills 20 --ranks 1

A tiny model trains all its weights, with a KL penalty and two updates a step, and saves at every step.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from tests.support import post_training as data
from tests.support.ranks import run_ranks, start_ranks
from tests.support.runs import assert_same_run, logged, train

STEPS = 12
SETTINGS = {"train.steps": STEPS, "grpo.beta": 0.1, "grpo.iterations": 2, "checkpoint.every_steps": 1}


def run(folder, source):
    config = data.small_config(folder, source, data.GRPO | SETTINGS)
    return train(config, train_data=data.PROMPTS, eval_data=data.PROMPTS, rewards=[data.scattered])


def kill_once(folder, source, ranks, delay):
    """`delay` seconds after the run has written its status. False if it finished first."""
    status = folder / "status.json"
    before = status.exists() and status.stat().st_mtime_ns
    started = start_ranks(ranks, run, folder, source, join=False)
    result = started[0][1]
    while (status.exists() and status.stat().st_mtime_ns) == before and not result.poll(0.005):
        pass
    ended = result.poll(delay)
    for process, _ in started:
        process.kill()
        process.join()
    return not ended


def campaign(folder, kills, ranks, seed):
    draw, source = random.Random(seed), data.write_stopping_model(folder / "model")
    steps = run_ranks(ranks, run, folder / "undisturbed", source, join=False)[0]
    longest = 4 * sum(each.tokens / each.tokens_per_s for each in steps) / STEPS
    done = runs = 0
    while done < kills:
        disturbed, runs = folder / f"run-{runs}", runs + 1
        while done < kills and kill_once(disturbed, source, ranks, draw.uniform(0, longest)):
            done += 1
        run_ranks(ranks, run, disturbed, source, join=False)
        assert_same_run(disturbed, folder / "undisturbed")
        assert logged(disturbed, "eval_reward") == logged(folder / "undisturbed", "eval_reward")
        assert (disturbed / "rollouts.jsonl").read_text() == (
            folder / "undisturbed/rollouts.jsonl"
        ).read_text()
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        runs = campaign(Path(scratch), args.kills, args.ranks, args.seed)
    print(f"{args.kills} kills in {runs} runs and {time.monotonic() - began:.0f} s: each ended bit-identical")
