"""What a part's counts must be."""

from harness.full_size import paper

PLAN_TOLERANCE = 0.05
MOST_EXPERT_MATMULS = 3840  # in a micro-batch of the shipped mixture of experts
SAMPLED_ROWS = 256  # in each round of the parts that generate
# For the LoRA step of 4 x 4,096 tokens.
MOST_LAUNCHES, MOST_THIN_BYTES = 5000, 110e9
LEAST_ON_PAPER = {"bf16": 15_500, "float8": 21_000}  # tokens a second


def held_bytes(result):
    """Return what a plan predicts: the most bytes that torch's allocator reserved, and NCCL's buffers."""
    return result["totals"]["peak_reserved_bytes"] + result["totals"]["nccl_bytes"]


def plan_error(result):
    return held_bytes(result) / result["planned_bytes"] - 1


def chosen_kernels(result):
    return next(line for line in result["log"] if line.startswith("INFO kernels:")).removeprefix("INFO ")


def faults(part, result):
    """Return a sentence for each count of a part's result that is not as it should be."""
    totals, rounds = result["totals"], result["rounds"]
    found = [line for line in result["log"] if "failed its check" in line]
    must_be_zero = {
        "graphs were compiled after the start-up check": sum(each["new_graphs"] for each in rounds),
        "times the allocator had to empty its cache and retry": totals["allocator_retries"],
        "communicators were made after the start": sum(each["communicators"] for each in rounds),
        "things were done in a capture that a replay would get wrong": totals["capture_faults"],
    }
    if part.measure == "steps":
        found += _training_faults(part, result)
    else:
        must_be_zero["attention calls went to cuDNN"] = sum(each["cudnn_calls"] for each in rounds)
        must_be_zero["CUDA graphs were recorded again"] = sum(each["captures"] for each in rounds[1:])
        if not rounds[-1]["replays"]:
            found.append("decoding replayed no CUDA graph")
        if rounds[-1]["sampling_launches"] >= SAMPLED_ROWS:
            found.append("sampling launches a kernel for each row")
    if part.on_paper:
        found += _lora_faults(result)
    return found + [f"{count} {what}" for what, count in must_be_zero.items() if count]


def _training_faults(part, result):
    """Yield the faults of any training run: memory off the plan, and too many syncs or matmul calls."""
    # On shorter records the plan is only a bound.
    error = max(0, plan_error(result)) if part.varied else plan_error(result)
    if abs(error) > PLAN_TOLERANCE:
        yield f"the memory held is {error:+.1%} off the plan"
    kernels = chosen_kernels(result)
    has_experts = "experts:" in kernels
    reads_group_sizes = has_experts and "experts: grouped" not in kernels
    for number, step in enumerate(result["rounds"], 1):
        allowed = 1 + (2 * result["blocks"] * step["micro_batches"] if reads_group_sizes else 0)
        if step["syncs"] > allowed:
            yield f"step {number} has {step['syncs']} syncs, where {allowed} would do"
        if has_experts and step["matmuls"] > MOST_EXPERT_MATMULS * step["micro_batches"]:
            yield f"step {number} has over {MOST_EXPERT_MATMULS:,} matmul calls a micro-batch"


def _lora_faults(result):
    """Yield the faults of the 8B LoRA step, against its targets for time on paper, launches and traffic."""
    step, work = result["rounds"][-1], paper.work(result["kernel_list"])
    least = LEAST_ON_PAPER["float8" if work["float8_flops"] else "bf16"]
    if max(paper.tokens_per_second(work, step).values()) < least:
        yield f"under {least:,} tokens/s on paper"
    if step["operations_before_matmul"] > paper.FEW_OPERATIONS:
        yield f"over {paper.FEW_OPERATIONS} operations before the first matmul"
    if work["float8_flops"]:
        return
    if step["launches"] > MOST_LAUNCHES:
        yield f"over {MOST_LAUNCHES:,} launches a step"
    if work["thin_bytes"] > MOST_THIN_BYTES:
        yield f"over {MOST_THIN_BYTES / 1e9:.0f} GB through thin matmuls"
