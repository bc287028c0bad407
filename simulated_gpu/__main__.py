"""Runs a command on a simulated GPU. Every process that it starts is on that card too.

    python -m simulated_gpu H100 --ranks 8 -- ./run_train.sh --config llama8b.toml --model.source FOLDER
    python -m simulated_gpu H100 --values -- pytest --gpu

Without --values nothing is computed, so a model of any size fits, and every number read back is 0.
Times and tokens a second mean nothing here. See docs/simulated-gpu.md.
"""

import argparse
import os
import sys
from pathlib import Path

from simulated_gpu.build import CannotSimulate
from simulated_gpu.cards import CARDS
from simulated_gpu.environment import environment


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m simulated_gpu",
        usage="%(prog)s CARD [OPTION...] -- COMMAND...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--values", action="store_true", help="compute real values on the CPU: small models")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="be rank 0 of a job of N ranks")
    parser.add_argument("--old-driver", action="store_true", help="have a driver too old for this torch")
    parser.add_argument("--report", type=Path, metavar="FILE", help="append each process's totals, as JSON")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    options, command = parser.parse_args(words[:end]), words[end + 1 :]
    if not command:
        parser.error("give the command to run after --")
    try:
        os.execvpe(command[0], command, environment(**vars(options)))
    except CannotSimulate as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: cannot run {command[0]}: {error}\n")


if __name__ == "__main__":
    main()
