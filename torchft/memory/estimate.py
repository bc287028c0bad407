"""One rank's memory use at each point of a step where it can peak.

On a GPU it is what torch's allocator reserves, and NCCL's buffers. The allocator keeps a pool for each CUDA
stream, and what one has freed is of no use to another. So the buffers that FSDP makes on its own streams
count at their largest throughout the step.

benchmarks/planner.py compares this arithmetic with real runs on a CPU, and benchmarks/simulated with a GPU's
allocator.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from torchft.distributed.fsdp import fsdp_groups, has_flat_adapter, reduce_dtype
from torchft.distributed.mesh import Mesh
from torchft.memory.activations import Activations
from torchft.memory.frozen import frozen_bytes
from torchft.memory.job import Job, Layout, elements, stored_bytes, trainable
from torchft.model.kv_cache import bytes_per_token
from torchft.model.linear import packed_weights
from torchft.model.transformer import Llama
from torchft.precision import DtypePolicy

_FP32 = 4
_COMMUNICATOR_BYTES = 512 * 2**20  # NCCL's buffers, as its users report them
# Freed blocks do not always suit the next tensor. These two are fitted to the simulated GPU's allocator.
_GAPS_SHARE = 0.03  # of the tensors that come and go in a step
_GAPS_BYTES = 256 * 2**20  # with cuBLAS's workspaces


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int
    gradients: int  # with the buffers in which they are reduced
    optimizer_state: int
    gathered_blocks: int  # with the embedding and the head
    activations: int
    logits: int
    kv_cache: int = 0
    frozen_model: int = 0  # a teacher, or the reference of a KL penalty
    allocator_gaps: int = 0  # reserved, between the tensors
    nccl_buffers: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def peak_usage(job: Job, layout: Layout) -> Usage:
    return max(peak_candidates(job, layout), key=lambda usage: usage.total)


def peak_candidates(job: Job, layout: Layout) -> list[Usage]:
    """Usage at each possible peak. It changes linearly through backward, so the middle blocks are skipped."""
    step, last = _Step(job, layout), job.args.n_layers - 1
    blocks = {last, max(last - 1, 0), min(last, 1), 0}
    return [
        step.gathering_root(),
        step.in_head(),
        *(usage for index in blocks for usage in step.in_block(index)),
        *(step.reducing_block(index) for index in blocks),
        step.in_embedding(),
        step.reducing_root(),
    ]


def generation_usage(job: Job, layout: Layout, gathered: bool, cache_tokens: int) -> Usage:
    """Between two steps. With `gathered`, all blocks stay gathered."""
    usage = _Step(job, replace(layout, reshard_after_forward=not gathered)).generating()
    return replace(usage, kv_cache=cache_tokens * bytes_per_token(job.args, job.policy.compute))


@lru_cache(maxsize=16)
def _group_sizes(
    model: Llama, policy: DtypePolicy, mesh: Mesh, offload: bool, reshard: bool, host_embedding: bool
) -> tuple[list[tuple[int, int]], bool]:
    """The gathered bytes and the trained elements, with padding, of the root's group and of a block's.

    The second result says whether a flat adapter takes the place of FSDP.
    """
    groups = fsdp_groups(model, policy, mesh, offload, reshard, host_embedding)
    packed, sizes = packed_weights(model), []
    for group in groups.root, max(groups.blocks, key=elements, default=set()):
        cast = elements(group - packed, mesh.shard) * policy.compute.itemsize
        gathered = cast + sum(stored_bytes(group & packed, mesh.shard))
        sizes.append((gathered * mesh.shard, elements(trainable(group), mesh.shard) * mesh.shard))
    return sizes, has_flat_adapter(model, groups)


class _Step:
    """Memory during a step. With accumulation it models a later micro-batch, when gradients already exist."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._activations, self._layers = job, Activations(job, layout), job.args.n_layers
        self._reshard = layout.reshard_after_forward
        self._accumulates = job.most_tokens > job.tokens_held(layout) * job.mesh.context
        self._keeps_whole_gradients = self._accumulates and job.reduce_once
        self._resident = job.device_type == "cpu" or not job.config.parallel.cpu_offload
        self._compute = job.policy.compute.itemsize
        self._reduce = reduce_dtype(job.policy, job.mesh, job.reduce_once).itemsize

        model, self._shards = job.model, job.mesh.shard
        self._weights = job.weight_bytes * self._resident + job.joined_bytes
        if layout.offload_embedding:  # it is whole on the host, which on a CPU is the device
            self._weights -= stored_bytes([job.embedding], self._shards)[0]
            self._weights += job.embedding.nbytes * (job.device_type == "cpu")
        self._optimizer_state = job.optimizer_bytes * self._resident

        self._frozen = frozen_bytes(job)

        offload = job.config.parallel.cpu_offload
        sizes, self._is_flat = _group_sizes(
            model, job.policy, job.mesh, offload, self._reshard, layout.offload_embedding
        )
        (self._root, self._root_trained), (self._block, self._block_trained) = sizes
        self._blocks_stay = not self._reshard and not self._block_trained  # gathered for the whole run
        self._trained_embedding = elements(trainable(model.model.embed_tokens.parameters()))
        self._head_gradient = elements(trainable(model.lm_head.parameters())) * self._compute
        self._on_gpu = job.device_type == "cuda"

    def gathering_root(self) -> Usage:
        """The all-gather's buffer and the copy out of it, while the first block is prefetched."""
        buffers = self._buffer(self._root) + self._buffer(self._block)
        return self._usage(self._gradients(0), self._gathered(1) + buffers, self._activations.hidden)

    def in_head(self) -> Usage:
        activations = self._activations.kept(self._layers) + self._activations.in_head()
        # Forward keeps its last all-gather buffer. That is the root's if the blocks stay gathered.
        gathered = self._gathered(0) + self._buffer(self._root if self._blocks_stay else self._block)
        return self._usage(
            self._gradients(0) + self._head_gradient, gathered, activations, self._activations.logits()
        )

    def in_block(self, index: int) -> list[Usage]:
        """The backward of a block's MLP and of its attention, while the block before is being reduced."""
        activations, done = self._activations, self._layers - 1 - index
        gradients = (
            self._gradients(done) + self._root_gradients() + self._block_trained * self._reduce * (done > 0)
        )
        gathered, kept = self._gathered(1) + self._prefetched(index), activations.kept(index)
        whole = self._block_trained * self._compute
        # Tiles sum their gradients in fp32. Without them, about down_proj's exists so far.
        in_mlp = whole + self._block_trained * _FP32 if activations.in_tiles(index) else whole // 4
        return [
            self._usage(gradients + in_mlp, gathered, kept + activations.in_mlp_backward(index)),
            self._usage(gradients + whole, gathered, kept + activations.in_attention_backward(index)),
        ]

    def reducing_block(self, index: int) -> Usage:
        gradients = self._gradients(self._layers - 1 - index) + self._root_gradients()
        gathered = self._gathered(0) + self._prefetched(index)
        activations = self._activations.kept(index) + self._activations.hidden
        return self._usage(gradients + self._reduction(self._block_trained), gathered, activations)

    def in_embedding(self) -> Usage:
        """The embedding's backward makes a full-size gradient, and a tied head's is then added to it."""
        tables = self._trained_embedding * (1 + self._job.args.tie_embeddings) * self._compute
        gradients = self._gradients(self._layers) + self._root_gradients() + tables
        in_flight = self._block_trained * self._reduce
        return self._usage(gradients + in_flight, self._gathered(0), self._activations.hidden)

    def reducing_root(self) -> Usage:
        """Except in the last micro-batch, weights that stay gathered are still in memory here."""
        stays = not self._reshard and self._accumulates and not self._job.reduce_once
        frozen_blocks = self._layers * self._block * self._blocks_stay
        gradients = self._gradients(self._layers) + self._reduction(self._root_trained)
        return self._usage(gradients, self._gathered(0) if stays else frozen_blocks, 0)

    def generating(self) -> Usage:
        """A block's pass over prompts, and each sequence's logits, with sampling's temporaries on a GPU."""
        job, activations = self._job, self._activations
        copies = 2 if self._on_gpu else 1
        logits = copies * job.generated_rows * job.args.vocab_size * (self._compute + _FP32)
        if job.config.needs.sampling:  # the log-probabilities and probabilities, for the entropy
            logits += 2 * job.generated_rows * job.args.vocab_size * _FP32
        gathered = self._gathered(2) + self._buffer(max(self._root, self._block))
        return self._usage(0, gathered, activations.in_prefill(), logits)

    def _usage(self, gradients: int, gathered: int, activations: int, logits: int = 0) -> Usage:
        usage = Usage(self._weights, gradients, self._optimizer_state, gathered, activations, logits)
        usage = replace(usage, frozen_model=self._frozen)
        if not self._on_gpu:
            return usage
        return replace(
            usage,
            gradients=gradients + self._reduction_pool(),
            gathered_blocks=gathered + self._gathering_pool(),
            allocator_gaps=self._gaps(gradients + gathered + activations + logits),
            nccl_buffers=self._job.mesh.communicators * _COMMUNICATOR_BYTES,
        )

    def _gaps(self, transient: int) -> int:
        """What the allocator holds between the tensors, of which `transient` bytes come and go in a step."""
        gaps = _GAPS_BYTES + int(_GAPS_SHARE * transient)
        if self._block_trained and not self._reshard:
            # The blocks are gathered between the first micro-batch's activations, and stay. So no freed
            # stretch is long enough for the buffer in which the root's gradients are reduced.
            gaps += self._root_trained * self._reduce
        return gaps

    def _gathering_pool(self) -> int:
        """The all-gathers' buffers: the root's beside the first block's, or three blocks' in flight."""
        if self._shards == 1:
            return 0
        cast_shard = max(self._root, self._block) // self._shards  # in the compute dtype, on its way in
        return max(self._root + self._block, 3 * self._block) + cast_shard

    def _reduction_pool(self) -> int:
        """The reduced gradients, and one group's more, which a later micro-batch is about to add to them."""
        if self._is_flat:
            return 0
        stored = self._job.policy.trainable.itemsize
        kept = (self._block_trained * self._layers + self._root_trained) * stored * self._resident
        adds = self._accumulates and not self._job.reduce_once
        is_copied = adds or stored != self._reduce or not self._resident
        arriving = max(self._block_trained, self._root_trained) * (
            self._reduce + stored * (stored != self._reduce)
        )
        return (kept + arriving * is_copied) // self._shards

    def _gathered(self, blocks_in_use: int) -> int:
        return self._root + self._block * (blocks_in_use if self._reshard else self._layers)

    def _buffer(self, group: int) -> int:
        """An all-gather's output, before it is copied out. On a GPU it is in `_gathering_pool`."""
        return group if self._shards > 1 and not self._on_gpu else 0

    def _prefetched(self, index: int) -> int:
        """The all-gather buffer of the block that backward prefetches."""
        return self._buffer(self._block) if self._reshard and index > 0 else 0

    def _gradients(self, blocks_done: int) -> int:
        """The gradients of earlier micro-batches, or else of the blocks whose backward is done."""
        trained = self._block_trained * blocks_done
        if self._accumulates:
            trained = self._block_trained * self._layers + self._root_trained
        if self._keeps_whole_gradients:
            return trained * self._reduce
        if self._on_gpu:  # they are in `_reduction_pool`
            return 0
        return trained // self._shards * self._job.policy.trainable.itemsize * self._resident

    def _root_gradients(self) -> int:
        """The root group's gradients, held until backward ends. The embedding's do not exist yet."""
        tied = self._job.args.tie_embeddings
        if self._keeps_whole_gradients and self._compute == self._reduce:
            return self._head_gradient * tied  # autograd has added the others to those kept
        embedding = 0 if tied else self._trained_embedding
        return (self._root_trained - embedding) * self._compute

    def _reduction(self, group: int) -> int:
        """A group's full gradients are copied to a buffer and freed. The buffer is reduced to a shard."""
        shards, buffer = self._shards, group * self._reduce
        gloo_copy = buffer if self._job.device_type == "cpu" and shards > 1 else 0
        if self._keeps_whole_gradients:
            return buffer + gloo_copy // shards
        stored = self._job.policy.trainable.itemsize
        shard = 0 if self._on_gpu else group // shards * (self._reduce + stored * (stored != self._reduce))
        return buffer + max(group * self._compute, shard + gloo_copy)
