"""The planner's estimate beside a fake-tensor trace of one rank of a job too large to run here.

python -m benchmarks.planner_trace llama-3.1-8b/config.json --config llama8b.toml --gpus 8

It takes `--section.key VALUE` overrides too.
"""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from benchmarks.fake_step import GPU_BYTES, fake_engine, read_args
from benchmarks.planner import report
from benchmarks.tensor_memory import tensor_memory
from torchft import Config
from torchft.cli.options import split_overrides
from torchft.data.examples import Example, TokenSequence
from torchft.data.loader import Batch, build_micro_batch
from torchft.memory.job import SWITCHES
from torchft.memory.preflight import parse_size
from torchft.model import offload


def fullest_batch(plan, loader):
    """Two full micro-batches, if a step can have as many, with every token supervised."""
    job, nodes = plan.job, plan.job.tokens_held(plan) * plan.job.mesh.context
    prefix, positions = job.shared_prefix, np.arange(job.longest + 1)  # the last token is only a label
    count = min((nodes - prefix) // (job.longest - prefix), job.most_tokens // job.longest)
    examples = [Example(n, (TokenSequence(n * (positions >= prefix), positions > 0),)) for n in range(count)]
    with unset_fake_temporarily():
        batch = build_micro_batch(examples, share=True, seed=0)
        batch = loader.slice_context(batch) if loader.slice_context else batch
    return Batch([batch] * (2 if job.most_tokens > nodes else 1), np.zeros(0), 0)


def compare(config, args, gpus, gpu_bytes=GPU_BYTES, shared_prefix=0):
    with (
        fake_engine(config, args, gpus, gpu_bytes, shared_prefix) as (engine, plan, loader),
        tensor_memory() as memory,
        patch.object(offload, "host_buffer", lambda like: memory.exclude(torch.empty_like(like))),
    ):
        memory.add(engine.model.parameters())
        if plan.offload_embedding:
            memory.exclude(engine.model.model.embed_tokens.weight)
        # Adam's two moments, as every step but the first finds them. The fused update makes no tensor.
        trained = [weight.to_local() for weight in engine.model.parameters() if weight.requires_grad]
        _moments = [torch.empty_like(shard) for shard in 2 * trained]
        memory.peak = 0
        engine.accumulate(fullest_batch(plan, loader), 1.0)
    switches = [name for name in ("reshard_after_forward", *SWITCHES) if getattr(plan, name)]
    name = f"{gpus} ranks, {plan.job.tokens_held(plan)} tokens, recompute {plan.recompute}"
    return ", ".join([name, *switches]) + " ", plan.peak_bytes, memory.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_config", type=Path, help="the model's config.json")
    parser.add_argument("--config", required=True)
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--gpu-memory", type=parse_size, default="80GiB", help="of each. Default: 80GiB")
    parser.add_argument("--shared-prefix", type=int, default=0)
    overrides, words = split_overrides(sys.argv[1:])
    options = parser.parse_args(words)
    config, args = Config.from_toml(options.config, overrides), read_args(options.model_config)
    return report([compare(config, args, options.gpus, options.gpu_memory, options.shared_prefix)])


if __name__ == "__main__":
    raise SystemExit(main())
