"""Runs full-size jobs on a simulated GPU, prints what they ask of it, and exits with 1 if that is too much.

    python -m benchmarks.simulated                                  every part
    python -m benchmarks.simulated llama8b.toml --varied --streams
    python -m benchmarks.simulated llama8b_qlora.toml --card 4090 --train.global_batch_size 2
    python -m benchmarks.simulated lora fp8 --kernels

A config runs on the card and the number of ranks that its header names, on records of its full length.
`lora` and `fp8` are 8B LoRA at 4 x 4,096 tokens on an H100, with the step's time on paper. `generation` and
`grpo` use that model too. `quickstart` trains SmolLM2 with values and compares its losses with the CPU's.
Only that one downloads anything. It needs a CUDA build of torch. See docs/simulated-gpu.md.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.simulated import describe, judge, quickstart
from benchmarks.simulated.parts import PARTS, Part, config_part
from benchmarks.simulated.run import PartFailed, run_part
from simulated_gpu.build import CannotSimulate
from simulated_gpu.cards import CARDS
from torchft.cli.options import split_overrides
from torchft.errors import UserError

NAMES = [*PARTS, "quickstart"]


def make_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.simulated",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Any config key may be given as --section.key VALUE.",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"a config file, or: {', '.join(NAMES)}")
    parser.add_argument("--card", choices=CARDS, help="in place of the part's own")
    parser.add_argument("--ranks", type=int, help="in place of the part's own")
    parser.add_argument("--steps", type=int, help="how many to take; 3 by default")
    parser.add_argument("--varied", action="store_true", default=None, help="records of chat-like lengths")
    parser.add_argument("--streams", action="store_true", help="print the bytes reserved for each stream")
    parser.add_argument("--kernels", action="store_true", help="print a step's kernels with their bytes")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the last step's launches in order")
    return parser


def find_part(name, options, overrides):
    if name not in PARTS and not Path(name).is_file():
        raise UserError(f"{name} is neither a config file nor one of {', '.join(NAMES)}")
    part = PARTS.get(name) or config_part(name) or Part(name)
    given = {key: getattr(options, key) for key in ("card", "ranks", "steps", "varied")}
    return replace(
        part,
        overrides=part.overrides | overrides,
        lists_kernels=part.on_paper or options.kernels,
        **{key: value for key, value in given.items() if value is not None},
    )


def run_and_print(name, part, options):
    """Returns whether all is as it should be."""
    print(f"{name}, on {part.ranks} x simulated {part.card}", flush=True)
    try:
        result = run_part(part)
    except PartFailed as error:
        print(f"  FAULT: {error}")
        return False
    faults, lines = judge.faults(part, result), [*describe.summary(part, result)]
    if options.streams:
        lines += describe.streams(result)
    if options.kernels and "kernel_list" in result:
        lines += describe.kernels(result)
    if options.trace:
        options.trace.write_text("\n".join(result["rounds"][-1]["events"]) + "\n")
    for line in lines + [f"FAULT: {fault}" for fault in faults]:
        print(f"  {line}", flush=True)
    return not faults


def main():
    parser = make_parser()
    try:
        overrides, words = split_overrides(sys.argv[1:])
        options = parser.parse_args(words)
        names = options.parts or NAMES
        parts = {name: find_part(name, options, overrides) for name in names if name != "quickstart"}
        passed = [run_and_print(name, part, options) for name, part in parts.items()]
        if "quickstart" in names:
            passed.append(quickstart.run_and_print(options.card or "H100", overrides))
    except (UserError, CannotSimulate) as error:
        parser.exit(2, f"error: {error}\n")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
