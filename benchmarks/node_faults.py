"""Nodes that are killed, frozen, cut off or late, as network namespaces on this machine.

    sudo .venv/bin/python -m benchmarks.node_faults

Needs Linux, root and iproute2. The namespaces have no route to anything but each other.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

RUN_TRAIN = Path(__file__).parents[1] / "run_train.sh"
NODES = 3
FAULTS = ["killed", "frozen", "cut-off", "late"]
TOLERANCE = 1e-4


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class Node:
    namespace: str
    address: str

    def signal_all(self, number: int) -> None:
        for pid in ip("netns", "pids", self.namespace).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)


@contextmanager
def network() -> Iterator[tuple[str, list[Node]]]:
    """A switch's namespace, and nodes that are each plugged into it as port<index>."""
    switch = f"torchft-{os.getpid()}"
    nodes = [Node(f"{switch}-{index}", f"10.0.0.{index + 1}") for index in range(NODES)]
    with ExitStack() as undo:
        for namespace in [switch, *(node.namespace for node in nodes)]:
            ip("netns", "add", namespace)
            undo.callback(ip, "netns", "delete", namespace)
        ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for index, node in enumerate(nodes):
            undo.callback(node.signal_all, signal.SIGKILL)
            cable = ["type", "veth", "peer", "name", "eth0", "netns", node.namespace]
            ip("-n", switch, "link", "add", "name", f"port{index}", "up", "master", "switch", *cable)
            ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", node.namespace, "link", "set", "dev", device, "up")
        yield switch, nodes


class Run:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder = folder
        self.launchers: dict[int, subprocess.Popen] = {}
        self._args = args
        folder.mkdir()

    def start(self, index: int, nodes: list[Node], count: str) -> None:
        variables = {"NNODES": count, "RDZV_ENDPOINT": f"{nodes[0].address}:29400", "MAX_RESTARTS": "2"}
        variables |= {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TORCHFT_CACHE": str(self.folder / f"cache-{index}")}
        settings = {
            "run.dir": self.folder / "run",
            "train.steps": self._args.steps,
            "optimizer.lr": 3e-4,
            "checkpoint.every_steps": 20,
            "parallel.timeout_seconds": self._args.timeout,
        }
        command = [RUN_TRAIN, "--config=debug.toml", *(f"--{key}={value}" for key, value in settings.items())]
        with (self.folder / f"node-{index}.log").open("w") as log:
            self.launchers[index] = subprocess.Popen(
                ["ip", "netns", "exec", nodes[index].namespace, *command],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120 + 4 * self._args.timeout
        while not condition():
            if self.launchers[0].poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the job did not go on:\n{self.log()}")
            time.sleep(0.05)

    def log(self) -> str:
        return (self.folder / "node-0.log").read_text()

    def step(self) -> int:
        status = self.folder / "run" / "status.json"
        return json.loads(status.read_text())["step"] if status.exists() else 0

    def lines(self, name: str) -> list[dict]:
        return [json.loads(line) for line in (self.folder / "run" / name).read_text().splitlines()]

    def finish(self, survivors: range) -> list[float]:
        codes = [self.launchers[index].wait(600) for index in survivors]
        if any(codes):
            sys.exit(f"the nodes exited with {codes}:\n{self.log()}")
        return [line["loss"] for line in self.lines("metrics.jsonl") if "loss" in line]


def undisturbed(run: Run) -> list[float]:
    with network() as (_, nodes):
        run.start(0, nodes, "1")
        return run.finish(range(1))


def disturbed(run: Run, fault: str) -> tuple[list[float], float]:
    """The losses, and the seconds from the fault until the run was further than it had ever been."""
    with network() as (switch, nodes):
        for index in range(NODES - 1 if fault == "late" else NODES):
            run.start(index, nodes, f"{NODES - 1}:{NODES}")
        run.wait_until(lambda: run.step() >= 30)
        if "as node 1 of 3" not in run.log() and fault != "late":
            sys.exit(f"the job began without its third node:\n{run.log()}")
        struck = time.monotonic()
        if fault == "late":
            run.start(NODES - 1, nodes, f"{NODES - 1}:{NODES}")
        elif fault == "cut-off":
            # Off the bridge the link stays up, so packets vanish and no one is told.
            ip("-n", switch, "link", "set", "dev", f"port{NODES - 1}", "nomaster")
        else:
            nodes[-1].signal_all(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        run.wait_until(lambda: run.log().count("starting as node") > 1)
        furthest = run.step()
        run.wait_until(lambda: run.step() > furthest)
        seconds = time.monotonic() - struck
        return run.finish(range(NODES if fault == "late" else NODES - 1)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=10, help="parallel.timeout_seconds")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs and their logs")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the namespaces are removed
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        expected = undisturbed(Run(folder / "undisturbed", args))
        print("| fault | nodes | resumed from step | seconds to recover | largest relative loss difference |")
        print("|---|---|---|---|---|")
        for fault in args.faults:
            run = Run(folder / fault, args)
            losses, seconds = disturbed(run, fault)
            worst = max(abs(loss / want - 1) for loss, want in zip(losses, expected, strict=True))
            sizes = " -> ".join(re.findall(r"as node 1 of (\d+)", run.log()))
            resumed = [line["step"] for line in run.lines("events.jsonl") if line["event"] == "resume"]
            print(f"| {fault} | {sizes} | {resumed[0]} | {seconds:.1f} | {worst:.1e} |", flush=True)
            if worst > TOLERANCE:
                sys.exit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
