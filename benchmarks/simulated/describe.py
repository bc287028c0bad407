"""A part's counts, as lines to print."""

from collections import Counter

from benchmarks.simulated import judge, paper


def gib(count):
    return f"{count / 2**30:.2f}"


def summary(part, result):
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
        yield from _on_paper(result)


def _on_paper(result):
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


def streams(result):
    """The default stream is first."""
    yield "GiB reserved by stream: " + ", ".join(map(gib, result["totals"]["reserved_bytes_by_stream"]))


def kernels(result):
    """Those of one name are added up, and those that move the most come first."""
    calls, moved = Counter(), Counter()
    for kernel in result["kernel_list"]:
        calls[kernel["kind"], kernel["name"]] += 1
        moved[kernel["kind"], kernel["name"]] += kernel["bytes"]
    for (kind, name), total in moved.most_common():
        yield f"{total / 1e9:8.2f} GB {calls[kind, name]:5} x  {kind:14}{name}"
