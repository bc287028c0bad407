"""The activations of one rank's largest micro-batch: what blocks keep for backward, and their temporaries."""

from functools import lru_cache
from math import ceil

import torch

from torchft.checkpoint.snapshot import pinned_size
from torchft.distributed.context_parallel import heads_per_rank
from torchft.kernels.attention import cpu_backward_kv_heads
from torchft.kernels.efficient_attention import workspace_rows
from torchft.kernels.fused_experts import FEW_EXPERTS, batch_shape
from torchft.kernels.fused_loss import chunk_rows
from torchft.memory.frozen import teacher_pass_bytes
from torchft.memory.job import Job, Layout, trainable
from torchft.model.linear import linears
from torchft.model.moe import ExpertLinear, MoE
from torchft.model.offload import PIECE_BYTES
from torchft.model.quantization import WeightFormat
from torchft.model.recompute import recomputed_indices, tile_size
from torchft.model.transformer import Block, Llama

_FP32 = 4
_MULTIPROCESSORS = 132  # an H100's
_FLASH_EXTRA_ROWS = 128  # for each sequence
_ROUTING = 32  # bytes of indices and weights for each choice of an expert


class Activations:
    """Sizes are in bytes."""

    def __init__(self, job: Job, layout: Layout) -> None:
        args, context = job.args, job.mesh.context
        self._job, self._args, self._layout = job, args, layout
        self._tokens, self._size = tokens, size = job.tokens_held(layout), job.policy.compute.itemsize
        self._tile = min(tokens, tile_size(layout.micro_batch_tokens, job.device_type))
        self.hidden = tokens * args.dim * size  # one block's input, or its gradient

        # Attention sees the nodes of the whole context group, in this rank's share of the heads.
        self._heads, self._kv_heads = heads_per_rank(args.n_heads, args.n_kv_heads, context)
        head = tokens * context * args.head_dim * size
        self._queries, self._keys = self._heads * head, self._kv_heads * head
        self._output = self._queries + tokens * context * self._heads * _FP32  # with its log-sum-exps
        self._exchanged = tokens * args.n_heads * args.head_dim * size * (context > 1)
        # The block's input, and attention's operands and results.
        self._to_attention = self.hidden + self._queries + 2 * self._keys + self._output + self._exchanged
        self._others = _saved_for_a_token(job.model, size, job.compiles)
        self.block = self._to_attention + tokens * self._others  # all that a block saves

    def kept(self, blocks: int) -> int:
        """What the first `blocks` blocks save for backward. Of offloaded ones, the last is on the device."""
        recomputed = self._recomputed(blocks)
        resident = min(recomputed, 1) if self.on_host else recomputed
        rope = self._tokens * 2 * self._args.head_dim * _FP32
        return resident * sum(self._kept_if_recomputed) + (blocks - recomputed) * self.block + rope

    @property
    def on_host(self) -> int:
        if not self._layout.offload_activations or self._job.device_type == "cpu":
            return 0
        pieces = (divmod(size, PIECE_BYTES) for size in self._kept_if_recomputed)
        pinned = sum(whole * PIECE_BYTES + (pinned_size(rest) if rest else 0) for whole, rest in pieces)
        return self._recomputed(self._args.n_layers) * pinned

    def in_tiles(self, index: int) -> bool:
        recomputed = index in recomputed_indices(self._layout.recompute, self._args.n_layers)
        return recomputed and (self._tile < self._tokens or self._layout.keep_attention)

    def in_mlp_backward(self, index: int) -> int:
        """A block's own activations, at the start of its backward."""
        if not self.in_tiles(index):
            return self.block + self.hidden + self._mlp_temporaries(self._tokens)
        masks = self._tokens * _mask_bytes(self._job.model)
        # The tile's output is there too, and the gradients of all tiles' inputs.
        tile = self._tile * (self._others + self._args.dim * self._size) + self._mlp_temporaries(self._tile)
        return self._to_attention + 2 * self.hidden + self._queries + masks + tile

    def in_attention_backward(self, index: int) -> int:
        gradients = (1 + self.in_tiles(index)) * self.hidden + self._queries
        exchanged = self._exchanged if self.in_tiles(index) else -self._exchanged  # held twice, or freed
        return self._to_attention + gradients + exchanged + self._attention_temporaries()

    def in_head(self) -> int:
        """The last norm's input, its fp32 form and its output, and the output's gradient."""
        return (
            3 * self.hidden + (self._tile if self._recomputed(1) else self._tokens) * self._args.dim * _FP32
        )

    def in_prefill(self) -> int:
        return (self.block + self.hidden) * self._job.prefill_tokens(self._layout) // self._tokens

    def logits(self) -> int:
        """One chunk. Unless the loss is compiled, 16-bit logits have an fp32 copy."""
        job, vocab_size = self._job, self._args.vocab_size
        if job.teacher:
            return teacher_pass_bytes(job, job.teacher.args, self._tokens, self._tile)
        rows = min(self._tokens, chunk_rows(job.device_type, job.device_bytes, vocab_size))
        return rows * vocab_size * (self._size + (0 if job.compiles or self._size == _FP32 else _FP32))

    def _recomputed(self, blocks: int) -> int:
        return len(recomputed_indices(self._layout.recompute, blocks))

    @property
    def _kept_if_recomputed(self) -> list[int]:
        return [self.hidden, self._output] if self._layout.keep_attention else [self.hidden]

    def _attention_temporaries(self) -> int:
        job, queries, keys, widened = self._job, self._queries, self._keys, _FP32 // self._size
        nodes = self._tokens * job.mesh.context
        if job.device_type == "cpu":
            part = queries * cpu_backward_kv_heads(nodes, self._heads, self._kv_heads) // self._kv_heads
            # Repeated keys and values, three results in fp32, and fp32 copies of five 16-bit operands.
            return (queries + 2 * keys) * widened + part * (2 + widened * (3 + 5 * (widened > 1)))
        # With shared prefixes each path gets its own copy of their keys and values.
        paths = keys * job.path_tokens(self._layout) // nodes
        gathered = 2 * paths * (paths > keys)
        # The kernels have the keys' and values' gradients for each query head.
        repeated = 2 * paths * self._heads // self._kv_heads if self._heads > self._kv_heads else 0
        row = self._heads * self._args.head_dim * _FP32  # of the sums of the queries' gradient
        if job.since_ampere and self._size < _FP32:
            # To be deterministic, flash keeps those sums apart for each multiprocessor.
            sequences = max(nodes // job.longest, 1)
            copies = (
                ceil(_MULTIPROCESSORS / (self._heads * sequences)) if job.config.train.deterministic else 1
            )
            scratch = copies * (nodes + _FLASH_EXTRA_ROWS * sequences) * row + repeated
        else:  # the memory-efficient operator is given repeated keys and values too
            scratch = workspace_rows(nodes) * row + 2 * repeated
        summing = (paths + 2 * keys) * widened + keys if gathered else 0
        return queries + 2 * paths + max(gathered + scratch, summing)

    def _mlp_temporaries(self, tokens: int) -> int:
        job, args, size = self._job, self._args, self._size
        norm = tokens * args.dim * (3 * _FP32 + 2 * size)
        experts = self._experts_temporaries(tokens) if args.n_experts else 0
        if args.n_experts and not args.dense_layers:
            return max(experts, norm)
        wide, matrix = tokens * args.ffn_dim * size, args.dim * args.ffn_dim * (1 + args.fused_projections)
        # A weight that is unpacked, concatenated with its adapter or rounded to float8 is a copy.
        copied = job.policy.float8 or (job.config.adapter and (job.compiles or job.config.adapter.dora))
        copied = copied and not job.joins_weights
        weight = self._unpacked(matrix, of_experts=False) or matrix * size * bool(copied)
        return max(4 * wide, 3 * wide + weight, norm, experts)

    def _experts_temporaries(self, tokens: int) -> int:
        """Each token has a row for each of its experts, and all the experts are unpacked at once."""
        job, args = self._job, self._args
        rows, narrow = tokens * args.experts_per_token * self._size, args.expert_ffn_dim
        weight = self._unpacked(args.n_experts * 2 * narrow * args.dim, of_experts=True)
        gate_up = rows * (2 * narrow + args.dim) + self._expert_batch(tokens)
        return max(
            rows * 6 * narrow, gate_up + weight, (gate_up + 2 * rows * args.dim) * _experts_train(job.model)
        )

    def _expert_batch(self, tokens: int) -> int:
        """A GPU with no grouped matmul takes the experts in batches: their rows, results and matrices."""
        job, args = self._job, self._args
        has_grouped = job.capability[0] in (9, 10) and job.policy.compute == torch.bfloat16
        if job.device_type != "cuda" or has_grouped or args.n_experts <= FEW_EXPERTS:
            return 0
        tiles, height = batch_shape(tokens * args.experts_per_token, args.n_experts)
        inputs, outputs = args.dim, 2 * args.expert_ffn_dim
        return tiles * (height * (inputs + outputs) + inputs * outputs) * self._size

    def _unpacked(self, weights: int, of_experts: bool) -> int:
        """Count the bytes that unpacking a matrix of `weights` takes: 0 if no such layer is packed."""
        job = self._job
        formats = _formats(job.model, of_experts)
        if not formats:
            return 0
        scratch = 0 if job.compiles else max(each.scratch_bytes(weights, job.device_type) for each in formats)
        return weights * self._size + scratch


@lru_cache(maxsize=8)
def _formats(model: Llama, of_experts: bool) -> set[WeightFormat]:
    """Find the formats that the experts' layers are packed in, or those of the other layers."""
    layers = [each for each in linears(model) if isinstance(each, ExpertLinear) == of_experts]
    return {each.format for each in layers if each.format is not None}


@lru_cache(maxsize=4)
def _saved_for_a_token(model: Llama, size: int, compiled: bool) -> int:
    """Apart from a block's input and what attention saves."""
    return max(_saved_in_block(block, size, compiled) for block in model.blocks)


def _saved_in_block(block: Block, size: int, compiled: bool) -> int:
    args = block.args
    queries_and_keys = (args.n_heads + args.n_kv_heads) * args.head_dim
    saved = args.dim * size  # the second norm's input
    # A norm that is not fused into a linear layer keeps its input in fp32, and if it trains its output too.
    # Compiled, it keeps its input as it is.
    norm = size if compiled else _FP32 * (1 + bool(trainable(block.post_attention_layernorm.parameters())))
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


@lru_cache(maxsize=4)
def _mask_bytes(model: Llama) -> int:
    """For a token, of the adapters' dropout after attention. Tiles take their parts of whole masks."""
    after = (set(linears(block)).difference(block.mixer.input_layers()) for block in model.blocks)
    return max(sum(each.in_features for each in layers if each.lora_dropout) for layers in after)
