"""What a second model adds to one rank's memory: a teacher, or the reference of a KL penalty."""

from functools import lru_cache

from torchft.distributed.fsdp import fsdp_groups
from torchft.distributed.mesh import Mesh
from torchft.memory.job import Job, stored_bytes, trainable
from torchft.model.args import ModelArgs
from torchft.model.head import CHUNK_TARGETS
from torchft.model.recipe import ModelRecipe, keeps_starting_adapter
from torchft.precision import DtypePolicy

_FP32 = 4
_LOGIT_COPIES = 7  # of a chunk, in the divergence's backward: both models' log-probabilities, and gradients


def frozen_bytes(job: Job) -> int:
    """Its shards, its embeddings and head, which stay gathered, and the blocks in flight."""
    offload, shards, gathered = job.config.parallel.cpu_offload, 0, 0
    if frozen := job.teacher or ModelRecipe.reference(job.config, job.args):
        shards, gathered = _sizes(frozen, job.policy, job.mesh, offload)
    elif keeps_starting_adapter(job.config):  # the rest of that reference is the model's own base
        shards = sum(stored_bytes(trainable(job.weights), job.mesh.shard))
    return shards * (job.device_type == "cpu" or not offload) + gathered


def teacher_pass_bytes(job: Job, teacher: ModelArgs, tokens: int, tile: int) -> int:
    """The teacher runs at the student's head. Its blocks come first, and then the logits of both."""
    size = job.policy.compute.itemsize
    wide = max(teacher.ffn_dim, teacher.expert_ffn_dim * teacher.experts_per_token)
    in_block = (tile * 4 * wide + tokens * 4 * teacher.dim) * size
    logits = min(tokens, CHUNK_TARGETS[job.device_type]) * job.args.vocab_size * _FP32 * _LOGIT_COPIES
    return max(in_block, logits + tokens * teacher.dim * size)


@lru_cache(maxsize=16)
def _sizes(frozen: ModelRecipe, policy: DtypePolicy, mesh: Mesh, offload: bool) -> tuple[int, int]:
    model = frozen.build(policy)
    groups = fsdp_groups(model, policy, mesh, offload, reshard=True, host_embedding=False)
    root, *blocks = (
        sum(stored_bytes(group, mesh.shard)) * mesh.shard for group in (groups.root, *groups.blocks)
    )
    return sum(stored_bytes(model.parameters(), mesh.shard)), root + 2 * max(blocks, default=0)
