"""`torchft launch`: this node's ranks, under torchrun's agent."""

import argparse
import os
import sys

from torchft.cli import exit_codes
from torchft.cli.launcher.job import read_job
from torchft.cli.launcher.stop import JobEnded, StopRequest
from torchft.cli.options import add_config_argument, load_config
from torchft.cli.process import lasting_imports
from torchft.cli.signals import on_stop_signals
from torchft.cli.streams import outliving_the_reader

VARIABLES = """environment variables:
  NPROC (or NGPU)  ranks on this node. Default: the visible GPUs, else 1.
  NNODES           nodes in the job, or MIN:MAX for an elastic one. Default: Slurm's, else 1.
  RDZV_ENDPOINT    host:port on one of the nodes, the same on all. Default: on Slurm's first node.
  MAX_RESTARTS     how often a crashed job comes back from its last checkpoint. Default: 0.
  PYTHON           the interpreter that run_train.sh tries first.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser, default="quickstart.toml")
    parser.epilog = f"{VARIABLES}\n{parser.epilog}"


def run(args: argparse.Namespace) -> int:
    stop = StopRequest()
    with outliving_the_reader(), on_stop_signals(stop.handle):
        try:
            _launch(args, stop)
        except JobEnded as end:
            if end.ending.message:
                print(end.ending.message, file=sys.stderr)
            return end.ending.code
    return exit_codes.CRASHED


def _launch(args: argparse.Namespace, stop: StopRequest) -> None:
    config, job = load_config(args), read_job(os.environ)
    # torch prints a C++ stack for each lost connection. It reads this as it loads; the ranks keep theirs.
    level = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = level or "FATAL"
    with lasting_imports():
        from torchft.cli.launcher.node import run_node

    if level is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    run_node(job, config, [f"--config={args.config}", *args.argv], stop)
