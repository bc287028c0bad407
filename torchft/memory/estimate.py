"""What one rank holds at each moment of a step that can be its fullest.

The FSDP groups are those of parallel/sharding.py. benchmarks/planner.py holds this arithmetic to real runs.
"""

from dataclasses import dataclass

from torchft.memory.activations import Activations
from torchft.memory.job import Job, Layout
from torchft.memory.weights import (
    Weight,
    all_weights,
    block_weights,
    elements,
    frozen,
    root_weights,
    stored_bytes,
    trainable,
    trains,
)


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int
    gradients: int  # with the buffers in which they are reduced
    optimizer_state: int
    gathered_blocks: int  # with the embedding and the head
    activations: int
    logits: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def peak_usage(job: Job, layout: Layout) -> Usage:
    return max(moments(job, layout), key=lambda usage: usage.total)


def moments(job: Job, layout: Layout) -> list[Usage]:
    """Backward frees activations and adds gradients at a steady rate, so only its ends can be peaks."""
    step, last = _Step(job, layout), job.args.n_layers - 1
    blocks = {last, max(last - 1, 0), 0}
    return [
        step.gathering_root(),
        step.in_head(),
        *(step.in_block(index) for index in blocks),
        *(step.reducing_block(index) for index in blocks),
        step.in_embedding(),
        step.reducing_root(),
    ]


def _groups(job: Job, layout: Layout) -> tuple[list[Weight], list[Weight]]:
    """The weights of the root's FSDP group, and of each block's."""
    root, block, policy = root_weights(job), block_weights(job), job.policy
    if job.config.adapter is None:
        return root, block
    if job.shards == 1 and not job.config.parallel.cpu_offload and policy.frozen == policy.compute:
        return trainable(all_weights(job)), []
    if packed := [weight for weight in block if weight.packed]:
        return root + [weight for weight in block if not weight.packed] * job.args.n_layers, packed
    if not layout.reshard_after_forward:
        return root + trainable(block) * job.args.n_layers, frozen(block)
    return root, block


class _Step:
    """A step's later micro-batch where it has several, since the gradients of the first are then in place."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._activations, self._layers = job, Activations(job, layout), job.args.n_layers
        self._reshard = layout.reshard_after_forward
        self._accumulates = job.most_tokens > job.tokens_held(layout)
        self._keeps_whole_gradients = self._accumulates and job.reduce_once
        self._resident = job.device_type == "cpu" or not job.config.parallel.cpu_offload
        self._compute, self._reduce = job.policy.compute.itemsize, job.policy.reduce.itemsize

        weights, (root, block) = all_weights(job), _groups(job, layout)
        self._weights = stored_bytes(weights, job.shards) * self._resident
        self._moments = 2 * elements(trainable(weights), job.shards) * job.policy.optimizer.itemsize
        # Elements, padded as FSDP pads them.
        self._root, self._block, self._root_trained, self._block_trained = (
            elements(group, job.shards) * job.shards
            for group in (root, block, trainable(root), trainable(block))
        )
        self._blocks_stay = not self._reshard and not self._block_trained  # gathered for the whole run
        self._table = job.args.vocab_size * job.args.dim
        self._head_gradient = self._table * self._compute * trains(job, "lm_head")

    def gathering_root(self) -> Usage:
        """The all-gather's buffer and the copy out of it, with the first block on its way."""
        buffers = self._buffer(self._root) + self._buffer(self._block)
        return self._usage(self._gradients(0), self._gathered(1) + buffers, self._activations.hidden)

    def in_head(self) -> Usage:
        activations = self._activations.kept(self._layers) + self._activations.in_head()
        # A forward keeps its last all-gather's buffer: the root's, where the blocks need none.
        gathered = self._gathered(0) + self._buffer(self._root if self._blocks_stay else self._block)
        return self._usage(
            self._gradients(0) + self._head_gradient, gathered, activations, self._activations.logits()
        )

    def in_block(self, index: int) -> Usage:
        """The start of a block's backward, while the reduction of the one before is in flight."""
        activations, done = self._activations, self._layers - 1 - index
        gradients = (
            self._gradients(done) + self._root_gradients() + self._block_trained * self._reduce * (done > 0)
        )
        gradients += self._block_trained * self._compute // 4  # about down_proj's
        gathered = self._gathered(1) + self._prefetched(index)
        return self._usage(
            gradients, gathered, activations.kept(index) + activations.block + activations.in_backward()
        )

    def reducing_block(self, index: int) -> Usage:
        gradients = self._gradients(self._layers - 1 - index) + self._root_gradients()
        gathered = self._gathered(0) + self._prefetched(index)
        activations = self._activations.kept(index) + self._activations.hidden
        return self._usage(gradients + self._reduction(self._block_trained), gathered, activations)

    def in_embedding(self) -> Usage:
        """Its gradient is a whole table, which a tied head's is then added to."""
        tables = trains(self._job, "embed_tokens") * (1 + self._job.args.tie_embeddings)
        gradients = (
            self._gradients(self._layers) + self._root_gradients() + tables * self._table * self._compute
        )
        in_flight = self._block_trained * self._reduce
        return self._usage(gradients + in_flight, self._gathered(0), self._activations.hidden)

    def reducing_root(self) -> Usage:
        """A micro-batch that is not the last reduces while what stays gathered is still there."""
        stays = not self._reshard and self._accumulates and not self._job.reduce_once
        frozen_blocks = self._layers * self._block * self._compute * self._blocks_stay
        gradients = self._gradients(self._layers) + self._reduction(self._root_trained)
        return self._usage(gradients, self._gathered(0) if stays else frozen_blocks, 0)

    def _usage(self, gradients: int, gathered: int, activations: int, logits: int = 0) -> Usage:
        return Usage(self._weights, gradients, self._moments * self._resident, gathered, activations, logits)

    def _gathered(self, blocks_in_use: int) -> int:
        return (self._root + self._block * (blocks_in_use if self._reshard else self._layers)) * self._compute

    def _buffer(self, group: int) -> int:
        """An all-gather's output, before it is copied out."""
        return group * self._compute if self._job.shards > 1 else 0

    def _prefetched(self, index: int) -> int:
        """The next block of a backward."""
        return self._buffer(self._block) if self._reshard and index > 0 else 0

    def _gradients(self, blocks_done: int) -> int:
        """Those of earlier micro-batches, or else of the blocks whose backward is done."""
        trained = self._block_trained * blocks_done
        if self._accumulates:
            trained = self._block_trained * self._layers + self._root_trained
        if self._keeps_whole_gradients:
            return trained * self._reduce
        return trained // self._job.shards * self._job.policy.trainable.itemsize * self._resident

    def _root_gradients(self) -> int:
        """The root's, short of the embedding's, which wait for the end of the backward."""
        tied = self._job.args.tie_embeddings
        if self._keeps_whole_gradients and self._compute == self._reduce:
            return self._head_gradient * tied  # autograd has added the others to those kept
        embedding = self._table * (trains(self._job, "embed_tokens") and not tied)
        return (self._root_trained - embedding) * self._compute

    def _reduction(self, group: int) -> int:
        """A group's whole gradients are copied to a buffer and freed. The buffer is reduced to a shard."""
        shards, buffer = self._job.shards, group * self._reduce
        gloos_copy = buffer if self._job.device_type == "cpu" and shards > 1 else 0
        if self._keeps_whole_gradients:
            return buffer + gloos_copy // shards
        stored = self._job.policy.trainable.itemsize
        shard = group // shards * (self._reduce + stored * (stored != self._reduce))
        return buffer + max(group * self._compute, shard + gloos_copy)
