"""The real launcher, rendezvous and `torchft train`, around a scripted Trainer."""

import os
import shlex
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import cloudpickle
import psutil
import pytest

from harness.processes import is_alive, wait_for
from tests.support import stand_in_rank
from tests.support.ranks import free_port, start_ranks
from tests.support.runs import status
from torchft.cli.main import main
from torchft.errors import DataError
from torchft.launcher import rendezvous
from torchft.run_dir import RunDirectory

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, folder):
        self.folder, self.nodes, self.endpoint = folder, [], f"127.0.0.1:{free_port()}"
        self._python = folder / "python"
        self._python.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-u", stand_in_rank.__file__])} "$@"'
        )
        self._python.chmod(0o755)

    def start(self, script, *arguments, patience=60, **variables):
        """A node whose ranks play `script`."""
        draft = self.folder / "draft"
        draft.write_bytes(cloudpickle.dumps(script))
        draft.replace(self.folder / "script")
        variables |= {"STAND_IN_FOLDER": self.folder, "RDZV_ENDPOINT": self.endpoint, "TMPDIR": self.folder}
        python, log = str(self._python), self.folder / f"log-{len(self.nodes)}"

        def node():
            del os.environ["RANK"], os.environ["OMP_NUM_THREADS"]
            os.environ.update({name: str(value) for name, value in variables.items()})
            os.dup2(os.open(log, os.O_CREAT | os.O_WRONLY | os.O_APPEND), 2)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.executable = python
            rendezvous.MIN_JOIN_TIMEOUT = timedelta(seconds=patience)
            os._exit(main(["launch", "--config=debug.toml", f"--run.dir={log.parent}/run", *arguments]))

        [(process, _)] = start_ranks(1, node, join=False)
        self.nodes.append(process)
        return process

    def wait_for(self, *names):
        wait_for(lambda: all((self.folder / name).exists() for name in names))

    def codes(self):
        for node in self.nodes:
            node.join(90)
        return [node.exitcode for node in self.nodes]

    def log(self, node=0):
        return (self.folder / f"log-{node}").read_text()

    def pids(self, rank="*"):
        return [int(pid) for file in self.folder.glob(f"starts-{rank}") for pid in file.read_text().split()]


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    orphans = [pid for pid in cluster.pids() if is_alive(pid)]
    for pid in [node.pid for node in cluster.nodes if node.is_alive()] + orphans:
        os.kill(pid, signal.SIGKILL)
    assert not orphans


def test_a_healthy_job_adds_no_noise_and_passes_its_arguments_on(cluster):
    def script(trainer):
        assert (trainer.size, trainer.config.data.system) == (2, "it's $$x$$ ${local_rank}")
        assert os.environ["OMP_NUM_THREADS"] == "1"

    cluster.start(script, "--data.system", "it's $$x$$ ${local_rank}", NGPU=2)
    assert cluster.codes() == [0]
    assert [line[:15] for line in cluster.log().splitlines()] == ["The Hugging Fac", "To talk to it: "]
    assert not list(cluster.folder.glob("torchft-*"))


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        (["--train.step", "3"], {}, "Did you mean train.steps?"),
        (["--parallel.replicate", "2"], {"NPROC": 3}, "These would: 1, 3"),
        ([], {"NNODES": "4:1"}, "NNODES=4:1"),
    ],
)
def test_a_mistake_that_shows_before_the_launch_starts_no_rank(cluster, arguments, variables, text):
    cluster.start(None, *arguments, **variables)
    assert (cluster.codes(), cluster.pids()) == ([2], [])
    assert text in cluster.log() and cluster.log().count("\n") == 1


def test_a_mistake_is_printed_once_and_not_retried(cluster):
    def script(trainer):
        raise DataError("line 3 is not JSON")

    cluster.start(script, NPROC=2, MAX_RESTARTS=3)
    assert (cluster.codes(), cluster.log()) == ([2], "error: line 3 is not JSON\n")
    assert len(cluster.pids()) <= 2


def test_every_node_shows_the_failing_ranks_error_and_ends_a_rank_that_hangs(cluster):
    def script(trainer):
        if trainer.rank == 0:
            time.sleep(600)
        if trainer.rank == 1:
            (trainer.folder / "lost").touch()
            raise RuntimeError("[gloo/transport/tcp/pair.cc:1] Connection closed by peer")
        while not (trainer.folder / "lost").exists():
            time.sleep(0.02)
        raise ZeroDivisionError("the cause")

    for _ in range(3):
        cluster.start(script, NNODES=3)
    assert cluster.codes() == [1, 1, 1]
    for log in map(cluster.log, range(3)):
        assert log.count("error: ") == 1 and "error: rank 2 " in log
        assert log.endswith("ZeroDivisionError: the cause\n")


@pytest.mark.parametrize(("allowed", "code"), [(1, 1), (2, 0)])
def test_a_crash_is_retried_as_often_as_allowed(cluster, allowed, code):
    def script(trainer):
        if trainer.attempt <= 2:
            os.kill(os.getpid(), signal.SIGKILL)

    cluster.start(script, MAX_RESTARTS=allowed)
    assert (cluster.codes(), len(cluster.pids())) == ([code], allowed + 1)
    assert cluster.log().count("was ended by signal 9") == 2


def test_restarts_do_not_stretch_the_time_limit(cluster):
    def script(trainer):
        if trainer.attempt == 1:
            os._exit(3)
        trainer.train_until_stopped()

    cluster.start(script, "--run.max_minutes", "0.02", MAX_RESTARTS=1)
    assert cluster.codes() == [75]


@pytest.mark.parametrize(
    ("number", "target", "seconds_to_save"),
    [(signal.SIGTERM, "launcher", 6), (signal.SIGINT, "launcher", 0), (signal.SIGUSR1, "rank", 0)],
)
def test_a_signal_on_one_node_saves_and_stops_all_for_good(cluster, number, target, seconds_to_save):
    for _ in range(2):
        cluster.start(lambda trainer: trainer.train_until_stopped(seconds_to_save), NNODES=2, MAX_RESTARTS=3)
    cluster.wait_for("training-0", "training-1")
    os.kill(cluster.nodes[1].pid if target == "launcher" else cluster.pids(1)[0], number)
    assert cluster.codes() == [75, 75]
    assert len(list(cluster.folder.glob("saved-*"))) == len(cluster.pids()) == 2
    assert "error" not in cluster.log(0) + cluster.log(1)


def test_the_ranks_of_a_killed_launcher_save_although_their_output_has_no_reader(cluster):
    def script(trainer):
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        trainer.train_until_stopped()

    launcher = cluster.start(script)
    cluster.wait_for("training-0")
    launcher.kill()
    cluster.wait_for("saved-0")
    wait_for(lambda: not is_alive(cluster.pids()[0]))


def test_a_second_ctrl_c_gives_up_the_save(cluster):
    launcher = cluster.start(lambda trainer: trainer.train_until_stopped(600))
    cluster.wait_for("training-0")
    os.kill(launcher.pid, signal.SIGINT)
    time.sleep(1.5)
    os.kill(launcher.pid, signal.SIGINT)
    assert cluster.codes() == [75]
    assert "without saving" in cluster.log()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_signal_before_training_ends_the_wait(cluster, nodes):
    launcher = cluster.start(lambda trainer: time.sleep(600), NNODES=nodes)
    cluster.wait_for("log-0")
    wait_for(lambda: cluster.pids() or "waiting for" in cluster.log())
    os.kill(launcher.pid, signal.SIGUSR1)
    assert cluster.codes() == [75]
    assert cluster.log().count("stopped before training began") == 1


def test_a_late_node_is_let_in_after_a_save_and_costs_no_restart(cluster):
    def script(trainer):
        if trainer.size == 1:
            trainer.train_until_stopped()
        (trainer.folder / f"rank-{trainer.rank}-of-{trainer.size}").write_text(str(os.getppid()))

    host = cluster.start(script, "--parallel.timeout_seconds=10", NNODES="1:2")
    cluster.wait_for("training-0")
    cluster.start(script, "--parallel.timeout_seconds=10", NNODES="1:2")
    assert cluster.codes() == [0, 0]
    cluster.wait_for("saved-0", "rank-1-of-2")
    assert Path(cluster.folder, "rank-0-of-2").read_text() == str(host.pid)


def test_a_node_gives_up_on_a_frozen_host(cluster):
    def script(trainer):
        while not (trainer.folder / "frozen").exists():
            time.sleep(0.02)
        os._exit(3)

    host = cluster.start(script, NNODES=2)
    wait_for(lambda: psutil.Process(host.pid).net_connections())
    other = cluster.start(script, NNODES=2, MAX_RESTARTS=3, patience=3)
    cluster.wait_for("starts-0", "starts-1")
    os.kill(host.pid, signal.SIGSTOP)
    (cluster.folder / "frozen").touch()
    other.join(60)
    assert other.exitcode == 1 and "is unreachable" in cluster.log(1)


@pytest.mark.parametrize(("last_event", "code"), [("resume", 76), ("checkpoint", 75)])
def test_a_checkpoint_from_the_mirror_is_no_progress(cluster, last_event, code):
    def script(trainer):
        (run := trainer.folder / "run").mkdir()
        (run / "events.jsonl").write_text(f'{{"step": 5, "event": "{last_event}"}}')
        RunDirectory(str(run)).write_status("stopped", 5, 10, 5)
        trainer.state = "stopped"

    cluster.start(script, STALLED_CODE=76)
    assert cluster.codes() == [code]


def test_the_status_of_a_killed_rank_0_is_corrected(cluster):
    def script(trainer):
        (trainer.folder / "run").mkdir()
        RunDirectory(trainer.config.run.dir).write_status("running", 7, 10, 5)
        os.kill(os.getpid(), signal.SIGKILL)

    cluster.start(script)
    assert cluster.codes() == [1]
    assert status(cluster.folder / "run") == {
        "state": "failed",
        "step": 7,
        "total_steps": 10,
        "checkpoint": 5,
    }
