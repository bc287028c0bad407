"""Stopping the real Trainer."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.processes import is_alive, wait_for
from tests.support.ranks import start_ranks
from tests.support.runs import status
from torchft.checkpoint.store import find_checkpoint
from torchft.cli.main import main

RUN_TRAIN = Path(__file__).parents[2] / "run_train.sh"
ENDLESS = ["--config", "debug.toml", "--train.steps", "100000"]

pytestmark = pytest.mark.slow


def wait_for_a_step(run):
    wait_for(lambda: (run / "status.json").exists() and status(run)["step"] > 0)


def assert_saved_and_stopped(run):
    assert (status(run)["state"], status(run)["step"]) == ("stopped", find_checkpoint(run).step)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_for_one_rank_stops_both(number, tmp_path):
    arguments = ["train", *ENDLESS, "--run.dir", str(tmp_path)]
    ranks = [process for process, _ in start_ranks(2, lambda: os._exit(main(arguments)), join=False)]
    try:
        wait_for_a_step(tmp_path)
        os.kill(ranks[1].pid, number)
        wait_for(lambda: not any(rank.is_alive() for rank in ranks))
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.exitcode for rank in ranks] == [75, 75]
    assert_saved_and_stopped(tmp_path)


def test_ctrl_c_on_a_terminal_saves_and_leaves_nothing_behind(tmp_path):
    folder = tmp_path / "my work"
    folder.mkdir()
    screen, terminal = pty.openpty()
    script = subprocess.Popen(
        [RUN_TRAIN, *ENDLESS],
        cwd=folder,
        env=os.environ | {"PYTHON": sys.executable, "NPROC": "1", "TERM": "xterm"},
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
    )
    os.close(terminal)
    shown, ranks = b"", []
    try:
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
                if not ranks and b"tokens/s" in shown:
                    ranks = psutil.Process(script.pid).children(recursive=True)
                    os.killpg(script.pid, signal.SIGINT)
                if b"resumes it" in chunk:  # as they exit, which must not change the outcome
                    time.sleep(0.1)
                    with suppress(ProcessLookupError):
                        os.kill(ranks[0].pid, signal.SIGTERM)
        assert script.wait(60) == 75, shown
    finally:
        script.kill()
        os.close(screen)
    assert_saved_and_stopped(folder / "runs" / "debug")
    assert ranks and not any(is_alive(rank.pid) for rank in ranks)
    assert b"\x1b[2K" in shown  # the bar redraws its line
    assert not [
        word
        for word in (b"Traceback", b"warning", b"Warning", b"elastic", b"before training")
        if word in shown
    ]
