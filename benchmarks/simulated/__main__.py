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
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.simulated import quickstart
from harness.full_size import judge, paper
from harness.full_size.parts import PARTS, Part, PartFailed, config_part, run_part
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
    """Return the part of that name, or one for that config file, with the command line's changes."""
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


def gib(count):
    return f"{count / 2**30:.2f}"


def describe_summary(part, result):
    """Yield the lines that every part prints: its layout, kernels and memory, and each round's counts."""
    totals = result["totals"]
    yield from (line.removeprefix("INFO ") for line in result["log"] if line.startswith("INFO layout"))
    yield judge.chosen_kernels(result)
    yield (
        f"GiB: {gib(result['planned_bytes'])} planned, {gib(judge.held_bytes(result))} held "
        f"({judge.plan_error(result):+.1%}), of {gib(result['card_bytes'])}. That is "
        f"{gib(totals['peak_reserved_bytes'])} reserved and {gib(totals['nccl_bytes'])} of NCCL's; "
        f"{gib(totals['peak_allocated_bytes'])} allocated. {totals['allocator_retries']} retries"
    )
    yield f"communicators: {len(totals['communicators'])}, {result['communicators_at_start']} before step 1"
    for number, each in enumerate(result["rounds"], 1):
        if part.measure == "steps":
            yield (
                f"step {number}: {each['tokens']:,} tokens, {each['micro_batches']} micro-batches here, "
                f"{each['launches']:,} launches ({each['triton_launches']:,} Triton), "
                f"{each['matmuls'] // each['micro_batches']:,} matmul calls a micro-batch, "
                f"{each['operations_before_matmul']} operations before the first, {each['syncs']} syncs, "
                f"{each['new_graphs']} new graphs"
            )
        else:
            yield (
                f"round {number}: {each['captures']} captures, {each['replays']} replays, "
                f"{each['decoding_launches']} launches beside them a token "
                f"({each['sampling_launches']} for the head and sampling), "
                f"{each['cudnn_calls']} cuDNN attention calls in {each['new_cudnn_shapes']} new shapes, "
                f"{each['launches']:,} launches, {each['syncs']} syncs, {each['new_graphs']} new graphs"
            )
    if part.on_paper:
        yield from describe_paper_time(result)


def describe_paper_time(result):
    """Yield the last step's work, and the time that it would take at the rates of paper.py."""
    step, work = result["rounds"][-1], paper.work(result["kernel_list"])
    yield (
        f"a step: {work['large_flops'] / 1e12:.1f} TFLOP in large matmuls, {work['float8_flops'] / 1e12:.1f} "
        f"in float8 ones, {work['thin_bytes'] / 1e9:.1f} GB through thin ones, "
        f"{work['other_bytes'] / 1e9:.1f} GB through other kernels"
    )
    seconds = paper.seconds_without_attention(work, step["operations_before_matmul"])
    yield "ms on paper, without attention: " + ", ".join(f"{k} {1000 * v:.0f}" for k, v in seconds.items())
    rates = paper.tokens_per_second(work, step)
    yield "tokens/s on paper: " + ", ".join(f"{rate:,.0f} with {name}" for name, rate in rates.items())


def describe_streams(result):
    """Yield the memory reserved for each stream. The default stream is first."""
    yield "GiB reserved by stream: " + ", ".join(map(gib, result["totals"]["reserved_bytes_by_stream"]))


def describe_kernels(result):
    """Yield a line for each name of kernel, with its calls and bytes. Those that move the most come first."""
    calls, moved = Counter(), Counter()
    for kernel in result["kernel_list"]:
        calls[kernel["kind"], kernel["name"]] += 1
        moved[kernel["kind"], kernel["name"]] += kernel["bytes"]
    for (kind, name), total in moved.most_common():
        yield f"{total / 1e9:8.2f} GB {calls[kind, name]:5} x  {kind:14}{name}"


def run_and_print(name, part, options):
    """Run a part and print its counts. Returns whether all is as it should be."""
    print(f"{name}, on {part.ranks} x simulated {part.card}", flush=True)
    try:
        result = run_part(part)
    except PartFailed as error:
        print(f"  FAULT: {error}")
        return False
    faults = judge.faults(part, result)
    lines = list(describe_summary(part, result))
    if options.streams:
        lines += describe_streams(result)
    if options.kernels and "kernel_list" in result:
        lines += describe_kernels(result)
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
