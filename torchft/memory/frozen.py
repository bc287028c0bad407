"""This module estimates what a second model, a teacher or a reference model, adds to a rank's memory."""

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
    """Return the device memory that a teacher's or a reference model's weights take on one rank.

    That is the rank's shards, unless they are offloaded from a GPU, and the weights that are gathered.
    """
    offload = job.config.parallel.cpu_offload
    shards = 0
    gathered = 0
    if frozen := job.teacher or ModelRecipe.reference(job.config, job.args):
        shards, gathered = _sizes(frozen, job.policy, job.mesh, offload)
    elif keeps_starting_adapter(job.config):  # the rest of that reference is the model's own base
        shards = sum(stored_bytes(trainable(job.weights), job.mesh.shard))
    if offload and job.device_type != "cpu":
        return gathered
    return shards + gathered


def teacher_pass_bytes(job: Job, teacher: ModelArgs, tokens: int, tile: int) -> int:
    """Return the peak of the activations in the teacher's forward pass over `tokens`, in tiles of `tile`.

    The teacher runs when the student reaches its head. Its blocks come first and then the logits of both
    models, so the peak is the larger of the two.
    """
    size = job.policy.compute.itemsize
    wide = max(teacher.ffn_dim, teacher.expert_ffn_dim * teacher.experts_per_token)
    in_block = (tile * 4 * wide + tokens * 4 * teacher.dim) * size
    logits = min(tokens, CHUNK_TARGETS[job.device_type]) * job.args.vocab_size * _FP32 * _LOGIT_COPIES
    return max(in_block, logits + tokens * teacher.dim * size)


@lru_cache(maxsize=16)
def _sizes(frozen: ModelRecipe, policy: DtypePolicy, mesh: Mesh, offload: bool) -> tuple[int, int]:
    """Return the bytes of one rank's shards of a frozen model, and those of its gathered weights.

    The embeddings and the head stay gathered, and two blocks are in flight at a time.
    """
    model = frozen.build(policy)
    groups = fsdp_groups(model, policy, mesh, offload, reshard=True, host_embedding=False)
    root, *blocks = (
        sum(stored_bytes(group, mesh.shard)) * mesh.shard for group in (groups.root, *groups.blocks)
    )
    return sum(stored_bytes(model.parameters(), mesh.shard)), root + 2 * max(blocks, default=0)
