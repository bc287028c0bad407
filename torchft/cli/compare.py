"""`torchft compare`."""

import argparse
import json
from pathlib import Path
from typing import Any

from torchft.cli.options import print_table, refuse_overrides
from torchft.launcher import exit_codes
from torchft.metrics.compare import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run directories")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each run")


def run(args: argparse.Namespace) -> int:
    refuse_overrides(args)
    runs = compare(args.runs)
    if args.json:
        print(json.dumps(runs))
        return exit_codes.FINISHED
    figures = dict.fromkeys(name for each in runs for name in each["best"] if name != "step")
    rows = [
        (
            each["run"],
            *map(_setting, each["settings"].values()),
            each["state"],
            str(each["best"].get("step", "-")),
            *("-" if each["best"].get(name) is None else f"{each['best'][name]:.4f}" for name in figures),
        )
        for each in runs
    ]
    print_table([("run", *runs[0]["settings"], "state", "best step", *figures), *rows])
    return exit_codes.FINISHED


def _setting(value: Any) -> str:
    return (
        "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
