"""The time of an 8B LoRA step on an H100 on paper: the simulator's counts, at assumed rates."""

from collections import Counter

# Assumptions, not measurements. They are what well-tuned kernels are reported to reach on an H100 SXM.
LARGE_MATMUL_FLOPS = 660e12
FLOAT8_MATMUL_FLOPS = 1050e12
THIN_MATMUL_BYTES = 2.2e12
OTHER_KERNEL_BYTES = 2.7e12
ATTENTION_SECONDS = {"FlashAttention 2": 0.215, "FlashAttention 3 or 4": 0.125}  # for 4 x 4,096 tokens
# After a step's sync the device idles until the host reaches the next step's first matmul.
FEW_OPERATIONS, SHORT_IDLE_SECONDS, LONG_IDLE_SECONDS = 100, 0.010, 0.060


def work(kernels):
    """Add up a step's FLOPs and bytes by kind. A large matmul's addend counts among the other bytes."""
    flops, moved = Counter(), Counter()
    for kernel in kernels:
        flops[kernel["kind"]] += kernel["flops"]
        moved["thin" if kernel["kind"] == "thin matmul" else "other"] += kernel["bytes"]
    return {
        "large_flops": flops["large matmul"],
        "float8_flops": flops["float8 matmul"],
        "thin_bytes": moved["thin"],
        "other_bytes": moved["other"],
    }


def seconds_without_attention(work, operations_before_matmul):
    """Return the seconds that each kind of a step's work takes at the assumed rates."""
    return {
        "large matmuls": work["large_flops"] / LARGE_MATMUL_FLOPS,
        "float8 matmuls": work["float8_flops"] / FLOAT8_MATMUL_FLOPS,
        "thin matmuls": work["thin_bytes"] / THIN_MATMUL_BYTES,
        "other kernels": work["other_bytes"] / OTHER_KERNEL_BYTES,
        "idle": SHORT_IDLE_SECONDS if operations_before_matmul <= FEW_OPERATIONS else LONG_IDLE_SECONDS,
    }


def tokens_per_second(work, step):
    """Return the step's rate on paper, for each version of FlashAttention."""
    rest = sum(seconds_without_attention(work, step["operations_before_matmul"]).values())
    return {name: step["tokens"] / (rest + seconds) for name, seconds in ATTENTION_SECONDS.items()}
