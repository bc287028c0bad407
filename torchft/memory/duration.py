"""A rough time for a step, from its FLOPs and an assumed share of a GPU's peak rate."""

import torch

from torchft.memory.planner import Plan
from torchft.model.batch import plain_batch
from torchft.model.flops import linear_forward_flops
from torchft.model.recompute import recomputed_indices

ASSUMED_UTILIZATION = 0.5  # of the data sheet's dense 16-bit rate


def step_seconds(plan: Plan, tflops: float) -> float:
    """Estimate the time of a step of the longest sequences, on GPUs whose peak rate is `tflops`.

    Recomputation is counted. Communication is taken to overlap with arithmetic, and so to cost nothing.
    """
    job = plan.job
    batch = plain_batch(torch.zeros(job.longest + job.sampled_tokens, dtype=torch.int64))
    flops = job.model.flops(batch)
    blocks = job.model.blocks
    for index in recomputed_indices(plan.recompute, len(blocks)):
        block = blocks[index]
        flops += linear_forward_flops(block.stages, batch.nodes, job.args.experts_per_token)
        is_kept = plan.keep_attention and block.mixer.cost(job.policy.compute.itemsize).kept > 0
        if not is_kept:
            flops += block.mixer.flops(batch.paths)
    sequences = job.most_tokens / batch.nodes  # on the busiest context group
    return flops * sequences / (job.mesh.context * ASSUMED_UTILIZATION * tflops * 1e12)
