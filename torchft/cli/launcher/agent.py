"""torchrun's agent, changed in how it watches the ranks.

torchrun's own takes every exit code but 0 for a crash, leaves a saving rank 30 seconds, and does not hear
of another node's failure until a collective times out.
"""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen
from typing import Any, cast

from torch.distributed import Store
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from torchft.cli.exit_codes import CRASHED, FINISHED, STOPPED
from torchft.cli.failure import STOPPED_EARLY, Ending, report_file
from torchft.cli.launcher.job import Job
from torchft.cli.launcher.rendezvous import Board, Rendezvous
from torchft.cli.launcher.stop import JobEnded, StopRequest
from torchft.config import Config
from torchft.errors import TorchftError
from torchft.runs.directory import RunDirectory
from torchft.train.stopping import STOP_SIGNALS

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# After a failure: for rank 0 to record it, and for the other nodes to read it.
_PARTING_SECONDS = 5
_ABANDONED = Ending(STOPPED, "stopped without saving; the same command resumes from the last checkpoint")


class Agent(LocalElasticAgent):
    """`run()` starts this node's ranks for each round of the rendezvous, and ends by raising JobEnded."""

    def __init__(self, spec: WorkerSpec, scratch: str, job: Job, config: Config, stop: StopRequest) -> None:
        super().__init__(spec, DefaultLogsSpecs(scratch))
        self._job, self._config, self._stop = job, config, stop
        self._started = time.monotonic()
        self._rounds = self._crashes = 0

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._stop.ranks_running = True
        self._rounds += 1
        if self._job.max_nodes > 1:
            node, nodes = cast(int, worker_group.group_rank), worker_group.group_world_size
            logger.info("starting as node %s of %s", node + 1, nodes)
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Wait for the round to end. Returning makes torchrun start another."""
        board = Board(cast(Store, worker_group.store))
        ending = self._watch(worker_group, board)
        regrouping = ending.code == STOPPED and board.read("regroup") and not board.read("stop")
        retrying = ending.code == CRASHED and self._crashes < self._job.max_restarts
        if ending.message and not regrouping:
            print(ending.message, file=sys.stderr, flush=True)
        board.count("informed", 1)
        self._end_ranks()
        if self._stop.signal or not board.reachable or not (regrouping or retrying):
            if worker_group.group_rank == 0:
                self._correct_status(ending)
                _wait_until(lambda: board.count("informed") == worker_group.group_world_size)
            if ending.code == CRASHED and not board.reachable:
                logger.warning("%s, which hosts the job, is out of reach", self._job.host)
            raise JobEnded(Ending(ending.code))
        self._stop.ranks_running = False
        if retrying:
            self._crashes += 1
            logger.info("restart %s of %s, from the last checkpoint", self._crashes, self._job.max_restarts)
        return RunResult(WorkerState.FAILED)

    def _watch(self, group: WorkerGroup, board: Board) -> Ending:
        stopping = regrouping = False
        all_alive_at = time.monotonic()
        while not self._stop.impatient:
            codes = [process.poll() for process in self._processes]
            if all(code is None for code in codes):
                all_alive_at = time.monotonic()
            overdue = time.monotonic() - all_alive_at > self._config.parallel.timeout_seconds
            if failure := self._own_failure(group, codes, overdue):
                return Ending.from_json(board.post("ending", failure.to_json()))
            if note := board.read("ending"):
                return Ending.from_json(note)
            if None not in codes:
                return Ending(STOPPED if STOPPED in codes else FINISHED)
            if not stopping and (self._stop.signal or self._out_of_time()):
                stopping = True
                self._signal_ranks(self._stop.signal or signal.SIGTERM)
                board.post("stop")
            # The ranks agree on a stop, so it is enough for one node to ask.
            may_grow = group.group_rank == 0 and not stopping and not regrouping
            if may_grow and board.attempt(lambda: group.spec.rdzv_handler.num_nodes_waiting() > 0):
                regrouping = True
                logger.info("another node has come: saving, to go on with it")
                board.post("regroup")
                self._signal_ranks(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
        self._signal_ranks(signal.SIGKILL)
        board.post("stop")
        return Ending.from_json(board.post("ending", _ABANDONED.to_json()))

    def _own_failure(self, group: WorkerGroup, codes: list[int | None], overdue: bool) -> Ending | None:
        """What went wrong on this node. A rank that is killed or stuck cannot say so itself."""
        with suppress(FileNotFoundError):
            return Ending.from_json(report_file(self._context.error_files[0]).read_text())
        for worker, code in zip(group.workers, codes, strict=True):
            who = f"error: rank {worker.global_rank} (on {socket.gethostname()})"
            if code is None:
                if overdue:
                    return Ending(CRASHED, f"{who} did not exit with the others")
            elif -code in STOP_SIGNALS:  # before Python had come to its handlers
                return STOPPED_EARLY
            elif code < 0:
                hint = ", perhaps for lack of host memory" if code == -signal.SIGKILL else ""
                return Ending(CRASHED, f"{who} was ended by signal {-code} ({signal.strsignal(-code)}){hint}")
            elif code not in (FINISHED, STOPPED):
                return Ending(CRASHED, f"{who} exited with code {code}")
        return None

    def _out_of_time(self) -> bool:
        """Restarted ranks count run.max_minutes from their own start, which is too late."""
        minutes = self._config.run.max_minutes
        return self._rounds > 1 and minutes is not None and time.monotonic() - self._started > 60 * minutes

    def _correct_status(self, ending: Ending) -> None:
        """A rank 0 that was killed has left "running" behind. The lock shows that it is no one else's."""
        directory = RunDirectory(self._config.run.dir)
        with suppress(TorchftError, OSError):
            if directory.status().get("state") != "running" or ending.code not in (CRASHED, STOPPED):
                return
            with directory.claim():
                status = directory.status()
                status["state"] = "failed" if ending.code == CRASHED else "stopped"
                directory.write_status(**status)

    def _end_ranks(self) -> None:
        self._signal_ranks(signal.SIGTERM)
        _wait_until(lambda: all(process.poll() is not None for process in self._processes))
        self._signal_ranks(signal.SIGKILL)
        _wait_until(lambda: all(process.poll() is not None for process in self._processes))

    def _signal_ranks(self, number: int) -> None:
        for process in self._processes:
            if number == signal.SIGKILL:
                # With whatever it started, such as compile workers, even if the rank itself is gone.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            else:
                process.send_signal(number)

    @property
    def _context(self) -> Any:
        return self._pcontext

    @property
    def _processes(self) -> list[Popen]:
        return [handler.proc for handler in self._context.subprocess_handlers.values()]


def worker_spec(job: Job, ranks: int, rendezvous: Rendezvous, arguments: list[str]) -> WorkerSpec:
    return WorkerSpec(
        role="train",
        local_world_size=ranks,
        rdzv_handler=rendezvous,
        entrypoint=sys.executable,
        # torchrun reads each argument as a string.Template.
        args=("-u", "-m", "torchft", "train", *(word.replace("$", "$$") for word in arguments)),
        max_restarts=sys.maxsize,  # the Agent counts, since a round that lets a node in is no restart
        master_addr=job.host,
        master_port=rendezvous.port,
    )


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PARTING_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
