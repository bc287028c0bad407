"""`torchft plot`: the curves of runs, as one picture."""

import argparse
from pathlib import Path

from torchft.errors import UserError, printable
from torchft.launcher import exit_codes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run directory")
    parser.add_argument("--to", metavar="FILE", type=Path, required=True, help="a .png or .svg file")


def run(args: argparse.Namespace) -> int:
    from torchft.metrics.plot import plot

    if args.overrides:
        raise UserError(f"torchft plot reads no config, so it does not take --{next(iter(args.overrides))}")
    plot(args.runs, args.to)
    print(printable(f"wrote {args.to}"))
    return exit_codes.FINISHED
