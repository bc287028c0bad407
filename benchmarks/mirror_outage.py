"""Times the steps of a run whose mirror, seaweedfs on loopback, is up, frozen and killed.

    python -m benchmarks.mirror_outage WEED

WEED is the path of seaweedfs's `weed`, which conda-forge has.
"""

import argparse
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fault_campaign import make_config
from tests.support.runs import status
from tests.support.servers import S3Server
from torchft import Trainer
from torchft.checkpoint.store import find_checkpoint

MIRROR = "s3://bucket/run"


def time_steps(steps: Iterator[object], seconds: float, state: str) -> None:
    """By the wall clock, so that a step includes its save."""
    times, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        next(steps)
        times.append(1000 * (time.monotonic() - began))
    print(
        f"server {state}: {len(times)} steps, median {statistics.median(times):.0f} ms, "
        f"mean {statistics.mean(times):.0f} ms, slowest {max(times):.0f} ms"
    )


def outage(scratch: Path, server: S3Server, seconds: float) -> None:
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
    parser.add_argument("weed")
    parser.add_argument("--seconds", type=float, default=60, help="of each outage")
    args = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="mirror-outage-"))  # it stays if a check fails
    with S3Server(args.weed, scratch / "server") as server:
        os.environ.update(server.environment)
        outage(scratch, server, args.seconds)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
