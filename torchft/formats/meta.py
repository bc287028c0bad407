"""This module reads the files of a Llama 2 or 3 in Meta's own format: params.json, and the .pth file."""

import math
import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, PositiveFloat, PositiveInt

from torchft.errors import ModelError
from torchft.formats.hub import read_json, validate
from torchft.model.args import ModelArgs, RopeScaling

if TYPE_CHECKING:
    from torch import Tensor

META_WEIGHTS = "consolidated.00.pth"
USE_HF_FORM = "Give the model's Hugging Face form (config.json and safetensors) instead"

# (dim, n_layers) of Llama 3.2 1B and 3B. params.json says neither that they are tied, nor that
# their RoPE scaling factor is 32 where the other models' is 8.
_SMALL_LLAMA_3_2 = {(2048, 16), (3072, 28)}
_LLAMA_2_VOCAB_SIZE = 32_000


class _Params(BaseModel):
    """The keys of params.json that torchft knows."""

    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    vocab_size: int = -1
    multiple_of: PositiveInt = 256
    ffn_dim_multiplier: PositiveFloat | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000.0
    use_scaled_rope: bool = False
    max_seq_len: PositiveInt | None = None
    max_batch_size: int | None = None
    # Not in Meta's own files: a user's way to overrule what is inferred from the shape.
    rope_scaling_factor: PositiveFloat | None = None
    tie_word_embeddings: bool | None = None


def args_from_params(file: Path) -> ModelArgs:
    """Turn a params.json into the model's arguments, inferring what the file leaves out.

    A file with an unknown key that is set, and a model in several model-parallel shards, are refused.
    """
    values = read_json(file)
    if unknown := sorted(key for key in values.keys() - _Params.model_fields.keys() if values[key]):
        raise ModelError(
            f"{file} sets {', '.join(unknown)}, which no Llama 2 or 3 text model does. {USE_HF_FORM}"
        )
    shards = len(list(file.parent.glob("consolidated.*.pth")))
    if shards > 1:
        raise ModelError(f"{file.parent} is split into {shards} model-parallel shards. {USE_HF_FORM}")
    params = validate(_Params, values, file)
    small = params.use_scaled_rope and (params.dim, params.n_layers) in _SMALL_LLAMA_3_2
    scaling = RopeScaling(
        factor=params.rope_scaling_factor or (32.0 if small else 8.0),
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_positions=8192,
    )
    return ModelArgs(
        vocab_size=params.vocab_size if params.vocab_size > 0 else _embedding_rows(file.parent),
        dim=params.dim,
        ffn_dim=_ffn_dim(params),
        n_layers=params.n_layers,
        n_heads=params.n_heads,
        n_kv_heads=params.n_kv_heads or params.n_heads,
        head_dim=params.dim // params.n_heads,
        norm_eps=params.norm_eps,
        rope_theta=params.rope_theta,
        rope_scaling=scaling if params.use_scaled_rope else None,
        tie_embeddings=small if params.tie_word_embeddings is None else params.tie_word_embeddings,
        max_positions=params.max_seq_len or _context_length(params),
    )


def load_tensors(file: Path) -> dict[str, "Tensor"]:
    """Return the tensors in a .pth file by name, mapped into memory and not yet read.

    The file is a pickle, and `weights_only` keeps it from running code.
    """
    import torch  # imported here, since reading a model's settings seldom needs it

    try:
        tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{file} holds more than tensors, and reading it could run code. {USE_HF_FORM}"
        ) from None
    except (OSError, RuntimeError) as error:
        cause = str(error).partition(". ")[0]
        raise ModelError(
            f"cannot read {file} ({cause}). If it is missing or cut short, download it again"
        ) from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ModelError(f"{file} is not a flat dictionary of tensors, as Meta's files are. {USE_HF_FORM}")
    return tensors


def _ffn_dim(params: _Params) -> int:
    """Return the MLP's width by Meta's rule: 8/3 of `dim`, times the multiplier, rounded up."""
    width = int((params.ffn_dim_multiplier or 1) * (8 * params.dim // 3))
    return math.ceil(width / params.multiple_of) * params.multiple_of


def _context_length(params: _Params) -> int:
    """Infer the model's context length, which params.json leaves out, from its RoPE settings.

    Scaled RoPE means Llama 3.1 or later. Otherwise RoPE's base tells Llama 3, Code Llama and Llama 2 apart.
    """
    if params.use_scaled_rope:
        return 131_072
    return {500_000.0: 8192, 1_000_000.0: 16_384}.get(params.rope_theta, 4096)


def _embedding_rows(folder: Path) -> int:
    """Return the vocabulary's size for a params.json that gives it as -1, as Llama 2's does.

    It is the embedding's number of rows if the weights are in `folder`, and otherwise Llama 2's size.
    """
    if not (folder / META_WEIGHTS).exists():
        return _LLAMA_2_VOCAB_SIZE
    embedding = load_tensors(folder / META_WEIGHTS).get("tok_embeddings.weight")
    return _LLAMA_2_VOCAB_SIZE if embedding is None else len(embedding)
