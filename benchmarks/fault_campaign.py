"""Disturbs real runs that have a mirror, and checks that each comes through.

    python -m benchmarks.fault_campaign grpo --faults 50
    python -m benchmarks.fault_campaign episodes --faults 20
    python -m benchmarks.fault_campaign sft --faults 50 --weed WEED
    python -m benchmarks.fault_campaign outage --weed WEED

`grpo`, `episodes` and `sft` signal and kill runs at random instants, and compare each with a calm run.
`outage` times the steps of a run whose mirror's server is up, frozen and killed.
The mirror is a folder, or with --weed an S3 server on loopback. WEED is the path of seaweedfs's `weed`, which
conda-forge has.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.faults import AIMS, VARIANTS, make_config, torment
from harness.ranks import PRELOADED, PROCESSES
from harness.runs import status
from harness.servers import S3Server
from torchft import Trainer
from torchft.checkpoint.store import find_checkpoint

BUCKET = "s3://bucket"
MIRROR = f"{BUCKET}/run"


@contextmanager
def scratch_and_server(weed: str | None) -> Iterator[tuple[Path, S3Server | None]]:
    """Make a folder for one run, and with `weed` start an S3 server. The folder stays if a check fails."""
    scratch = Path(tempfile.mkdtemp(prefix="fault-campaign-"))
    if weed:
        with S3Server(weed, scratch / "server") as server:
            os.environ.update(server.environment)
            yield scratch, server
    else:
        yield scratch, None
    shutil.rmtree(scratch)


def kill_runs(objective: str, count: int, seed: int, weed: str | None) -> None:
    """Disturb the objective's variants in turn, until `count` faults have hit a live run."""
    PROCESSES.set_forkserver_preload([*PRELOADED, "harness.faults"])
    rng = random.Random(seed)
    variants = itertools.cycle(name for name in VARIANTS if name.startswith(objective))
    faults = []
    while len(faults) < count:
        variant = next(variants)
        each_phase_twice = [*AIMS[objective], *AIMS[objective]]
        aims = each_phase_twice[: count - len(faults)]
        with scratch_and_server(weed) as (scratch, server):
            print(f"{variant}, in {scratch}: ", end="", flush=True)
            came = torment(scratch, variant, aims, rng, mirrors=BUCKET if server else "")
        print(f"bit-identical after {len(came)} faults", flush=True)
        faults += came
    print("phases:", dict(Counter(fault.phase for fault in faults)))
    print("signals:", dict(Counter(fault.number.name for fault in faults)))


def time_steps(steps: Iterator[object], seconds: float, state: str) -> None:
    """Take steps for `seconds`, and print their times. A step's time includes its save."""
    times, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        next(steps)
        times.append(1000 * (time.monotonic() - began))
    print(
        f"server {state}: {len(times)} steps, median {statistics.median(times):.0f} ms, "
        f"mean {statistics.mean(times):.0f} ms, slowest {max(times):.0f} ms"
    )


def outage(scratch: Path, server: S3Server, seconds: float) -> None:
    """Train while the server is up, frozen and killed. Once it is back, the mirror must get the last step."""
    config = make_config(scratch / "run", 10**6, {"checkpoint.mirror": MIRROR, "data.eval": None})
    with Trainer(config) as trainer:
        steps = trainer.steps()
        time_steps(steps, 5, "up, while warming up")
        time_steps(steps, seconds, "up")
        server.signal(signal.SIGSTOP)
        time_steps(steps, seconds, "frozen")
        server.stop()
        time_steps(steps, seconds, "killed")
        server.start()
    server.client().get(MIRROR, str(scratch / "mirror"), recursive=True)
    (newest := find_checkpoint(scratch / "mirror")).verify()
    assert newest.step == trainer.step == status(scratch / "mirror")["step"]
    print(f"once the server was back, the mirror got the last step, {newest.step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("campaign", choices=[*AIMS, "outage"])
    parser.add_argument("--faults", type=int, default=50, help="how many must hit a live run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="how long each outage lasts")
    parser.add_argument("--weed")
    args = parser.parse_args()
    if args.campaign != "outage":
        kill_runs(args.campaign, args.faults, args.seed, args.weed)
    elif args.weed:
        with scratch_and_server(args.weed) as (scratch, server):
            outage(scratch, server, args.seconds)
    else:
        parser.error("an outage needs a server to stop: give --weed")


if __name__ == "__main__":
    main()
