"""Users' functions that run at once, and scorers that are `async`, take a group, or do not apply."""

import asyncio
import sys
import threading

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.ranks import run_ranks
from torchft import UserError
from torchft.config.sections import FunctionsConfig
from torchft.data.prompts import Prompt
from torchft.distributed.ranks import Ranks
from torchft.generation.concurrency import Caller, CallTimedOut
from torchft.generation.scorers import Scorer
from torchft.generation.scoring import score_replies
from torchft.generation.user_code import Interrupted
from torchft.objectives.grpo import group_advantages

PATIENCE = 60  # seconds, which only a failing test waits


def score(function, replies, group_size=1, check_stop=lambda: None, **settings):
    numbers = [index // group_size for index in range(len(replies))]
    prompts = [Prompt(f"line {number}", {"n": number}, [], None) for number in numbers]
    caller = Caller(FunctionsConfig(**{"timeout_seconds": PATIENCE} | settings))
    scorers = {"mine": Scorer("mine", function)}
    scores = score_replies(scorers, prompts, replies, Ranks(), check_stop, caller, group_size)
    return [each["mine"] for each in scores]


@pytest.mark.parametrize("wrapped", [False, True])
def test_async_scorers_run_64_at_once(wrapped):
    all_are_waiting = asyncio.Barrier(64)
    running = set()
    most = 0

    async def judge(reply, record):
        nonlocal most
        running.add(reply)
        most = max(most, len(running))
        await all_are_waiting.wait()
        running.remove(reply)
        return int(reply)

    function = (lambda reply, record: judge(reply, record)) if wrapped else judge
    assert score(function, [str(n) for n in range(256)]) == list(range(256))
    assert most == 64


def test_a_slow_call_holds_up_no_other():
    last_has_run = asyncio.Event()

    async def judge(reply, record):
        if record["n"] == 0:
            await last_has_run.wait()
        if record["n"] == 39:
            last_has_run.set()
        return record["n"]

    assert score(judge, ["a"] * 40, concurrency=2) == list(range(40))


def test_plain_scorers_are_on_the_main_thread_unless_threads_are_asked_for():
    def is_on_main(reply, record):
        return threading.current_thread() is threading.main_thread()

    assert score(is_on_main, ["a"] * 3) == [1, 1, 1]
    all_are_waiting = threading.Barrier(3, timeout=PATIENCE)
    assert sorted(score(lambda *_: all_are_waiting.wait(), ["a"] * 3, threads=True)) == [0, 1, 2]


def test_every_call_is_on_one_loop_also_where_the_program_runs_its_own():
    loops = []

    async def judge(reply, record):
        loops.append(asyncio.get_running_loop())
        return 1

    async def notebook_cell():
        return score(judge, ["a"])

    assert score(judge, ["a"]) == asyncio.run(notebook_cell()) == [1]
    assert loops[0] is loops[1] and loops[0].is_running()


def test_a_time_out_names_the_record_and_cancels_the_call():
    cancelled = threading.Event()

    async def judge(reply, record):
        try:
            return 1 if record["n"] == 0 else await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.Event().wait()  # and even then it does not return

    with pytest.raises(UserError, match=r"line 1: the scorer mine gave no result after 0.05 s.*functions\."):
        score(judge, ["a", "b"], timeout_seconds=0.05)
    assert cancelled.wait(PATIENCE)


def test_a_thread_that_hangs_gives_up_its_slot():
    release = threading.Event()
    caller = Caller(FunctionsConfig(threads=True, concurrency=1, timeout_seconds=0.05))
    futures = [caller.submit(release.wait) for _ in range(2)]
    assert [type(future.exception(PATIENCE)) for future in futures] == [CallTimedOut] * 2
    release.set()


@pytest.mark.parametrize("error", [SystemExit, TimeoutError, StopIteration, asyncio.CancelledError])
def test_no_error_of_a_scorer_ends_the_loop_or_passes_for_a_time_out(error):
    async def fails(reply, record):
        raise error

    with pytest.raises(UserError, match="line 0: the scorer mine failed with"):
        score(fails, ["a"])
    with pytest.raises(UserError, match="line 0: the scorer mine failed with SystemExit"):
        score(lambda *_: sys.exit(), ["a"], threads=True)


def test_a_stop_cancels_the_calls_that_run_and_starts_no_more():
    started = []
    cancelled = threading.Event()

    async def judge(reply, record):
        started.append(reply)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    checks = iter([False])  # the first comes when the calls have been started

    def check_stop():
        if next(checks, True) and started:
            raise Interrupted

    with pytest.raises(Interrupted):
        score(judge, ["a", "b"], check_stop=check_stop, concurrency=1)
    assert cancelled.wait(PATIENCE) and started == ["a"]


def test_a_scorer_may_take_a_group_and_give_none():
    def place_by_length(replies, record):
        return None if record["n"] == 1 else np.argsort([len(reply) for reply in replies]).argsort()

    assert score(place_by_length, ["aaa", "a", "aa"] * 2, group_size=3) == [2, 0, 1, None, None, None]
    with pytest.raises(UserError, match=r"line 0: .* gave \[1\], and not a list of 2 scores"):
        score(lambda replies, record: [1], ["a", "b"], group_size=2)
    with pytest.raises(UserError, match=r"gave nan, .*\nThe reply was 'b'"):
        score(lambda replies, record: [1, np.nan], ["a", "b"], group_size=2)


@pytest.mark.parametrize("scale", [False, True])
def test_a_reply_without_a_reward_has_no_advantage_and_shifts_no_other(scale):
    rewards = np.array([[1, np.nan, 3], [np.nan, 5, np.nan], [np.nan] * 3])
    gap = 1 / (2**0.5 + 1e-4) if scale else 1
    np.testing.assert_allclose(group_advantages(rewards, scale), [[-gap, 0, gap], [0] * 3, [0] * 3])


@pytest.mark.slow
def test_a_group_is_scored_on_one_rank_and_a_time_out_stops_all():
    async def own_rank(replies, record):
        return [dist.get_rank()] * len(replies)

    async def hangs_once(reply, record):
        return await asyncio.Event().wait() if record["n"] == 1 else 0

    def on_each_rank():
        with pytest.raises(UserError, match="line 1: the scorer mine gave no result"):
            score(hangs_once, ["a", "b"], timeout_seconds=0.5)
        return score(own_rank, ["a"] * 60, group_size=20)

    assert run_ranks(2, on_each_rank) == [[0] * 20 + [1] * 20 + [0] * 20] * 2
