"""One rank's memory use at each point of a step where it can peak.

benchmarks/planner.py compares this arithmetic with real runs.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

from torchft.distributed.fsdp import fsdp_groups
from torchft.distributed.mesh import Mesh
from torchft.kernels.fused_loss import chunk_rows
from torchft.memory.frozen import frozen_bytes, teacher_pass_bytes
from torchft.memory.job import Job, Layout, elements, stored_bytes, trainable
from torchft.model import nf4
from torchft.model.kv_cache import bytes_per_token
from torchft.model.lora import linears, packed_weights
from torchft.model.moe import ExpertLinear, MoE
from torchft.model.transformer import Block, Llama
from torchft.precision import DtypePolicy

_FP32 = 4
_ROUTING = 32  # bytes of indices and weights for each choice of an expert


class Activations:
    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._args, self._recompute = job, job.args, layout.recompute
        self._tokens, self._size = job.tokens_held(layout), job.policy.compute.itemsize
        self.hidden = self._tokens * job.args.dim * self._size  # one block's input, or its gradient
        self.block = self._tokens * _saved_for_a_token(job.model, self._size)

    def kept(self, blocks: int) -> int:
        """The activations that the first `blocks` blocks save for backward."""
        recomputed = {"none": 0, "selective": ceil(blocks / 2), "full": blocks}[self._recompute]
        rope = self._tokens * 2 * self._args.head_dim * _FP32
        return recomputed * self.hidden + (blocks - recomputed) * self.block + rope

    def in_backward(self) -> int:
        """The temporaries of the MLP's backward, which are the largest in a block."""
        job, args, size = self._job, self._args, self._size
        norm = self._tokens * args.dim * (3 * _FP32 + 2 * size)
        experts = self._in_experts_backward() if args.n_experts else 0
        if args.n_experts and not args.dense_layers:
            return self.hidden + max(experts, norm)
        wide, matrix = (
            self._tokens * args.ffn_dim * size,
            args.dim * args.ffn_dim * (1 + args.fused_projections),
        )
        # A weight that is unpacked, concatenated with its adapter or rounded to float8 is a copy.
        copied = job.policy.float8 or (job.config.adapter and (job.compiles or job.config.adapter.dora))
        weight = self._unpacked(matrix) if job.config.model.quantize else matrix * size * bool(copied)
        return self.hidden + max(4 * wide, 3 * wide + weight, norm, experts)

    def in_head(self) -> int:
        """The last norm's input, its fp32 form and its output, and the output's gradient."""
        return 3 * self.hidden + self._tokens * self._args.dim * _FP32

    def logits(self) -> int:
        """One chunk. Unless the loss is compiled, 16-bit logits have an fp32 copy."""
        job, vocab_size = self._job, self._args.vocab_size
        if job.teacher:
            return teacher_pass_bytes(job, job.teacher.args, self._tokens)
        rows = min(self._tokens, chunk_rows(job.device_type, job.device_bytes, vocab_size))
        return rows * vocab_size * (self._size + (0 if job.compiles or self._size == _FP32 else _FP32))

    def _in_experts_backward(self) -> int:
        """Each token has a row for each of its experts, and NF4 is unpacked for all the experts at once."""
        job, args = self._job, self._args
        rows, narrow = self._tokens * args.experts_per_token * self._size, args.expert_ffn_dim
        weight = self._unpacked(args.n_experts * 2 * narrow * args.dim) if job.config.model.quantize else 0
        gate_up = rows * (2 * narrow + args.dim)
        return max(
            rows * 6 * narrow, gate_up + weight, (gate_up + 2 * rows * args.dim) * _experts_train(job.model)
        )

    def _unpacked(self, weights: int) -> int:
        """Unless it is compiled, unpacking NF4 also makes a piece's int32 indices and fp32 values."""
        piece = 0 if self._job.compiles else min(weights, nf4.PIECE[self._job.device_type])
        return weights * self._size + piece * (2 + _FP32)


@lru_cache(maxsize=4)
def _saved_for_a_token(model: Llama, size: int) -> int:
    return max(_saved_in_block(block, size) for block in model.blocks)


def _saved_in_block(block: Block, size: int) -> int:
    args = block.args
    queries_and_keys = (args.n_heads + args.n_kv_heads) * args.head_dim
    # Both norms' inputs; queries and attention's output, keys and values; the log-sum-exp.
    saved = 2 * (args.dim + queries_and_keys) * size + args.n_heads * _FP32
    # A norm that is not fused into a linear layer keeps its input in fp32, and if it trains its output too.
    norm = _FP32 * (1 + bool(trainable(block.post_attention_layernorm.parameters())))
    saved += (queries_and_keys * args.qk_norm + 2 * args.dim * args.post_norm) * norm
    if isinstance(block.mlp, MoE):
        saved += args.dim * norm + args.n_experts * _FP32
        saved += args.experts_per_token * (2 * args.expert_ffn_dim * size + _ROUTING)
    else:
        saved += 2 * args.ffn_dim * size  # gate and up
    for each in linears(block):
        if each.lora_B is not None and each.experts == 1:
            saved += each.lora_B.shape[1] * size + each.in_features * bool(each.lora_dropout)
            saved += each.out_features * size * (each.lora_magnitude is not None)
    return saved


@lru_cache(maxsize=4)
def _experts_train(model: Llama) -> bool:
    return any(trainable(each.parameters()) for each in linears(model) if isinstance(each, ExpertLinear))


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

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def peak_usage(job: Job, layout: Layout) -> Usage:
    return max(peak_candidates(job, layout), key=lambda usage: usage.total)


def peak_candidates(job: Job, layout: Layout) -> list[Usage]:
    """Usage at each possible peak. It changes linearly through backward, so the middle blocks are skipped."""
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


def generation_usage(job: Job, layout: Layout, gathered: bool, cache_tokens: int) -> Usage:
    """Between two steps. With `gathered`, all blocks stay gathered."""
    usage = _Step(job, replace(layout, reshard_after_forward=not gathered)).generating()
    return replace(usage, kv_cache=cache_tokens * bytes_per_token(job.args, job.policy.compute))


@lru_cache(maxsize=16)
def _group_sizes(
    model: Llama, policy: DtypePolicy, mesh: Mesh, offload: bool, reshard: bool
) -> list[tuple[int, int]]:
    """The gathered bytes and the trained elements, with padding, of the root's group and of a block's."""
    groups, packed, sizes = fsdp_groups(model, policy, mesh, offload, reshard), packed_weights(model), []
    for group in groups.root, max(groups.blocks, key=elements, default=set()):
        cast = elements(group - packed, mesh.shard) * policy.compute.itemsize
        gathered = cast + sum(stored_bytes(group & packed, mesh.shard))
        sizes.append((gathered * mesh.shard, elements(trainable(group), mesh.shard) * mesh.shard))
    return sizes


class _Step:
    """Memory during a step. With accumulation it models a later micro-batch, when gradients already exist."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._activations, self._layers = job, Activations(job, layout), job.args.n_layers
        self._reshard = layout.reshard_after_forward
        self._accumulates = job.most_tokens > job.tokens_held(layout)
        self._keeps_whole_gradients = self._accumulates and job.reduce_once
        self._resident = job.device_type == "cpu" or not job.config.parallel.cpu_offload
        self._compute, self._reduce = job.policy.compute.itemsize, job.policy.reduce.itemsize

        model, self._shards = job.model, job.mesh.shard
        self._weights = sum(stored_bytes(job.weights, self._shards)) * self._resident
        self._optimizer_state = job.optimizer_bytes(self._shards) * self._resident

        self._frozen = frozen_bytes(job)

        sizes = _group_sizes(model, job.policy, job.mesh, job.config.parallel.cpu_offload, self._reshard)
        (self._root, self._root_trained), (self._block, self._block_trained) = sizes
        self._blocks_stay = not self._reshard and not self._block_trained  # gathered for the whole run
        self._trained_embedding = elements(trainable(model.model.embed_tokens.parameters()))
        self._head_gradient = elements(trainable(model.lm_head.parameters())) * self._compute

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
        """A block's pass over prompts, and each sequence's logits, which CUDA graphs hold again."""
        job, activations = self._job, self._activations
        copies = 3 if job.device_type == "cuda" else 1
        logits = copies * job.generated_rows * job.args.vocab_size * (self._compute + _FP32)
        if job.config.samples:  # the log-probabilities and probabilities, for the entropy
            logits += 2 * job.generated_rows * job.args.vocab_size * _FP32
        gathered = self._gathered(2) + self._buffer(max(self._root, self._block))
        return self._usage(0, gathered, activations.block + activations.hidden, logits)

    def _usage(self, gradients: int, gathered: int, activations: int, logits: int = 0) -> Usage:
        usage = Usage(self._weights, gradients, self._optimizer_state, gathered, activations, logits)
        return replace(usage, frozen_model=self._frozen)

    def _gathered(self, blocks_in_use: int) -> int:
        return self._root + self._block * (blocks_in_use if self._reshard else self._layers)

    def _buffer(self, group: int) -> int:
        """An all-gather's output, before it is copied out."""
        return group if self._shards > 1 else 0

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
        shard = group // shards * (self._reduce + stored * (stored != self._reduce))
        return buffer + max(group * self._compute, shard + gloo_copy)
