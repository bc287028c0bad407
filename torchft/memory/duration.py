"""A rough time for a step, from its arithmetic and an assumed share of a GPU's peak rate."""

import torch

from torchft.memory.planner import Plan
from torchft.model.batch import plain_batch
from torchft.model.flops import forward_flops
from torchft.model.recompute import recomputed_indices

ASSUMED_UTILIZATION = 0.5  # of the data sheet's dense 16-bit rate


def step_seconds(plan: Plan, tflops: float) -> float:
    """For a step of the longest sequences, with its recomputation. Traffic is taken to be hidden."""
    job = plan.job
    batch = plain_batch(torch.zeros(job.longest + job.sampled_tokens, dtype=torch.int64))
    flops = job.model.flops(batch)
    for index in recomputed_indices(plan.recompute, job.args.n_layers):
        linear, attention = forward_flops(job.args, job.model.blocks[index], index, batch)
        flops += linear + attention * (not plan.keep_attention)
    sequences = job.most_tokens / batch.nodes  # on the busiest context group
    return flops * sequences / (job.mesh.context * ASSUMED_UTILIZATION * tflops * 1e12)
