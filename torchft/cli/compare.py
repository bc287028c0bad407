"""`torchft compare`: the settings in which runs differ, beside their best evaluations."""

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
    """Print the comparison of the runs, as a table or as JSON."""
    refuse_overrides(args)
    runs = compare(args.runs)
    if args.json:
        print(json.dumps(runs))
        return exit_codes.FINISHED
    # Every metric that any of the runs has, in the order in which they first appear.
    metrics = list(dict.fromkeys(name for each in runs for name in each["best"] if name != "step"))
    headings = ("run", *runs[0]["settings"], "state", "best step", *metrics)
    print_table([headings, *(_row(each, metrics) for each in runs)])
    return exit_codes.FINISHED


def _row(run: dict[str, Any], metrics: list[str]) -> tuple[str, ...]:
    """A run's cells in the table, with its values of `metrics` at its best step."""
    best = run["best"]
    settings = [_setting(value) for value in run["settings"].values()]
    values = ["-" if best.get(name) is None else f"{best[name]:.4f}" for name in metrics]
    return (run["run"], *settings, run["state"], str(best.get("step", "-")), *values)


def _setting(value: Any) -> str:
    """A config value as a cell: a text as it is, "-" for one that is not set, and any other as JSON."""
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
