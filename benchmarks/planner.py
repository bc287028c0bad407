"""The planner's estimate beside the measured peak of tensor memory, over a grid of small real runs.

    python -m benchmarks.planner                  the whole grid
    python -m benchmarks.planner mixed distill    these variants
    python -m benchmarks.planner --long 8192      what context parallelism and tiles save at this length

A variant is run for every method, on 1 and 2 ranks, and a supervised one with recomputation off and on.
The exit code is 1 if an estimate is more than 10% off.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from harness import planned_runs
from harness.planned_runs import OBJECTIVES, VARIANTS

TOLERANCE = 0.1
NAMES = [*VARIANTS, *OBJECTIVES]


def grid(scratch, names):
    """Yield a row for each run of the named variants: its name, the estimate and the measured peak."""
    for number, (name, ranks) in enumerate(product(names, (1, 2))):
        compare = planned_runs.compare_objective if name in OBJECTIVES else planned_runs.compare_variant
        yield from compare(scratch / str(number), name, ranks)


def report(rows):
    """Print the rows, and return the exit code."""
    errors = []
    for name, estimated, measured in rows:
        errors.append(estimated / measured - 1)
        sizes = f"planned {estimated / 2**20:9.1f} MiB  measured {measured / 2**20:9.1f} MiB"
        print(f"{name:<56}{sizes}  {errors[-1]:+.1%}", flush=True)
    print(f"{len(errors)} runs, from {min(errors):+.1%} to {max(errors):+.1%}")
    return int(max(map(abs, errors)) > TOLERANCE)


def report_long_sequence(scratch, length):
    """Print the narrow model's peak on one sequence, without and with each way of splitting it."""
    comparisons = {
        "at context 1 and 4": planned_runs.at_context_1_and_4,
        "without and with tiles": planned_runs.without_and_with_tiles,
    }
    for name, compare in comparisons.items():
        before, after = compare(scratch / compare.__name__, length)
        print(f"{name}: {before / 2**20:.1f} and {after / 2**20:.1f} MiB, {before / after:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--long", type=int, metavar="TOKENS", help="in place of the grid")
    args = parser.parse_args()
    if unknown := [name for name in args.variants if name not in NAMES]:
        parser.error(f"there is no variant {unknown[0]}. Choose from {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as scratch:
        if args.long:
            report_long_sequence(Path(scratch), args.long)
            return 0
        return report(grid(Path(scratch), args.variants))


if __name__ == "__main__":
    raise SystemExit(main())
