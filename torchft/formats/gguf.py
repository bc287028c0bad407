"""This module writes a model as one GGUF file for llama.cpp, a few rows at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, LlamaFileType

from torchft.errors import ModelError
from torchft.formats.expert_layouts import experts_for_gguf
from torchft.formats.families import FAMILIES
from torchft.formats.families.family import Gguf
from torchft.formats.weights import Weights, raw_bytes, row_slices
from torchft.model.args import ModelArgs
from torchft.model.rope import rotation

logger = logging.getLogger(__name__)

_F32 = GGMLQuantizationType.F32
_F16 = GGMLQuantizationType.F16
_BF16 = GGMLQuantizationType.BF16
_Q8_0 = GGMLQuantizationType.Q8_0
# For each dtype of an export: the type of its matrices, and the label of the whole file.
_DTYPES = {
    "fp32": (_F32, LlamaFileType.ALL_F32),
    "fp16": (_F16, LlamaFileType.MOSTLY_F16),
    "bf16": (_BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (_Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_TORCH_DTYPES = {_F32: torch.float32, _F16: torch.float16, _BF16: torch.bfloat16}
_Q8_BLOCK = gguf.GGML_QUANT_SIZES[_Q8_0][0]  # how many values share a scale
# The largest magnitude that a type holds. A q8_0 block is signed bytes times an fp16 scale.
_LARGEST = {_F16: torch.finfo(torch.float16).max, _Q8_0: 127 * torch.finfo(torch.float16).max}


class GgufModel:
    """A GGUF file in the making, for a model of the family `model_type`.

    Making one refuses a model that llama.cpp would compute differently, before any weight is read. The caller
    then adds the tokenizer to `writer`, and calls `write`.
    """

    def __init__(self, model_type: str, args: ModelArgs) -> None:
        family = FAMILIES[model_type].gguf
        if family is None:
            writable = [name for name, row in FAMILIES.items() if row.gguf]
            raise ModelError(
                f"model_type {model_type!r} cannot be written as GGUF; these can: {', '.join(writable)}. "
                "Export with --merge, and use llama.cpp's converter"
            )
        self._family = family
        self._args = args
        self._architecture = MODEL_ARCH[family.architecture]
        if option := _missing_option(self._family, args):
            raise ModelError(
                f"a {model_type} model with {option} cannot be written as GGUF: llama.cpp would ignore that"
            )
        self.writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[self._architecture])
        self._add_hyperparameters()

    def _add_hyperparameters(self) -> None:
        """Give the writer the model's sizes and settings, as the keys that llama.cpp reads."""
        args = self._args
        writer = self.writer
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(args.vocab_size)
        # No window is written, so the context ends where one would start to slide.
        writer.add_context_length(min(args.max_positions, args.sliding_window or args.max_positions))
        writer.add_embedding_length(args.dim)
        writer.add_feed_forward_length(args.ffn_dim)
        writer.add_block_count(args.n_layers)
        writer.add_head_count(args.n_heads)
        writer.add_head_count_kv(args.n_kv_heads)
        writer.add_key_length(args.head_dim)
        writer.add_value_length(args.head_dim)
        writer.add_layer_norm_rms_eps(args.norm_eps)
        writer.add_rope_dimension_count(args.head_dim)
        writer.add_rope_freq_base(args.rope_theta)
        scaling = args.rope_scaling
        if scaling and scaling.kind != "llama3":  # Llama 3's is written as a tensor
            writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.kind))
            writer.add_rope_scaling_factor(scaling.factor)
            writer.add_rope_scaling_orig_ctx_len(scaling.original_max_positions)
        if args.n_experts:
            writer.add_expert_count(args.n_experts)
            writer.add_expert_used_count(args.experts_per_token)
            writer.add_expert_feed_forward_length(args.expert_ffn_dim)
        if args.attention_scale:
            writer.add_attention_scale(args.attention_scale)
            writer.add_embedding_scale(args.embedding_scale)
            writer.add_residual_scale(args.residual_scale)
            writer.add_logit_scale(1 / args.logit_scale)

    def write(self, file: Path, weights: Weights, dtype: str) -> None:
        """Write `file`, with the keys added so far and the matrices of `weights` in `dtype`.

        A tied head is absent from `weights`, and llama.cpp then uses the embedding.
        """
        args = self._args
        writer = self.writer
        matrix_type, file_type = _DTYPES[dtype]
        writer.add_file_type(file_type)
        weights = experts_for_gguf(weights, args.n_experts)
        names = gguf.get_tensor_name_map(self._architecture, args.n_layers)
        types = {name: _type_of(shape, matrix_type) for name, shape in weights.shapes.items()}
        types |= {name: _F32 for name in types if name.endswith(".gate.weight")}  # routers
        in_fp16 = list(types.values()).count(_F16)
        if matrix_type == _Q8_0 and in_fp16:
            logger.info(f"{in_fp16} tensors are fp16: q8_0 needs rows whose length divides by {_Q8_BLOCK}")

        tensors: list[Iterator[memoryview]] = []
        for name, shape in weights.shapes.items():
            self._declare(names.get_name(name, try_suffixes=(".weight", ".bias")), shape, types[name])
            tensors.append(self._pieces(weights, name, types[name]))
        if args.rope_scaling and args.rope_scaling.kind == "llama3":
            factors = _rope_factors(args)
            self._declare("rope_freqs.weight", factors.shape, _F32)
            tensors.append(iter([raw_bytes(factors)]))

        try:
            writer.write_header_to_file(file)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # Appended here, because the writer takes only whole tensors.
        with file.open("ab") as stream:
            for pieces in tensors:
                writer.write_padding(stream, stream.tell())
                stream.writelines(pieces)
            writer.write_padding(stream, stream.tell())

    def _declare(self, name: str | None, shape: Sequence[int], kind: GGMLQuantizationType) -> None:
        """List a tensor in the file's header, under llama.cpp's `name` for it. Its data comes later."""
        assert name is not None
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        self.writer.add_tensor_info(name, size, np.dtype(np.uint8), math.prod(size), kind)

    def _pieces(self, weights: Weights, name: str, kind: GGMLQuantizationType) -> Iterator[memoryview]:
        """Yield the bytes of the tensor `name` in the type `kind`, a few rows at a time.

        Where llama.cpp's RoPE pairs adjacent rows, each head of the queries and keys is reordered to suit.
        """
        shape = weights.shapes[name]
        permuted = self._family.interleaved_rope and name.split(".")[-2] in ("q_proj", "k_proj")
        step = self._args.head_dim if permuted else 1  # a piece holds whole heads
        for part in row_slices((shape[0] // step, step, *shape[1:])):
            values = weights.read(name, slice(part.start * step, part.stop * step))
            if permuted:
                # [heads, 2, head_dim / 2, ...] becomes [heads, head_dim / 2, 2, ...]
                values = values.unflatten(0, (-1, 2, step // 2)).transpose(1, 2).flatten(0, 2)
            yield _encode(name, values, kind)


def _type_of(shape: Sequence[int], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """Return the type in which a tensor of `shape` is stored, in a file whose matrices are `matrix_type`.

    Vectors are always fp32. A matrix whose rows are not whole q8_0 blocks falls back to fp16.
    """
    if len(shape) == 1:
        return _F32  # llama.cpp computes norms and biases in no other
    return _F16 if matrix_type == _Q8_0 and shape[-1] % _Q8_BLOCK else matrix_type


def _missing_option(family: Gguf, args: ModelArgs) -> str | None:
    """Name an option in `args` that llama.cpp would ignore for this family, or return None.

    The export is then refused. The YaRN values below are that method's defaults.
    """
    if (args.output_bias or args.mlp_bias) and not family.biases:
        return "attention_bias or mlp_bias"
    interval = family.nope_interval
    if interval and args.nope_layers != tuple(range(interval - 1, args.n_layers, interval)):
        return f"no_rope_layers other than one in every {interval}"
    if args.dense_layers or not args.normalize_router:
        return "dense layers among its experts, or norm_topk_prob = false"
    scaling = args.rope_scaling
    if scaling is None or scaling.kind == "linear" or (scaling.kind == "llama3" and family.llama3_rope):
        return None
    if scaling.kind != "yarn":
        return f"{scaling.kind} RoPE scaling"
    has_defaults = (
        scaling.low_freq_factor == 1
        and scaling.high_freq_factor == 32
        and scaling.truncate
        and math.isclose(scaling.attention_factor, 1 + 0.1 * math.log(scaling.factor))
    )
    return None if has_defaults else "YaRN's optional settings"


def _encode(name: str, values: torch.Tensor, kind: GGMLQuantizationType) -> memoryview:
    """Return the bytes of `values`, rows of the tensor `name`, in the type `kind`.

    A value that is not finite, or too large for that type, is an error.
    """
    largest = values.abs().max().item()
    if not math.isfinite(largest):
        raise ModelError(f"{name} holds {largest}, so this model cannot be served: export another checkpoint")
    if largest > _LARGEST.get(kind, math.inf):
        raise ModelError(f"{name} holds {largest:.3g}, which overflows {kind.name}. Export with --dtype bf16")
    if kind in _TORCH_DTYPES:
        return raw_bytes(values.to(_TORCH_DTYPES[kind]))
    with np.errstate(over="ignore", invalid="ignore"):  # from blocks so small that their scale is zero anyway
        return gguf.quantize(values.float().numpy(), kind).data


def _rope_factors(args: ModelArgs) -> torch.Tensor:
    """Return what llama.cpp must divide each plain RoPE frequency by to get the model's: [head_dim / 2]."""
    return _frequencies(replace(args, rope_scaling=None)) / _frequencies(args)


def _frequencies(args: ModelArgs) -> torch.Tensor:
    """Return the model's RoPE frequencies, [head_dim / 2]: the angles by which it turns position 1."""
    cos, sin = rotation(args, positions=torch.tensor([1]))  # each [1, 1, head_dim]
    # Each table has every angle twice, and the first half of sin is negated.
    return torch.atan2(sin, cos)[0, 0, args.head_dim // 2 :]
