"""Meta's consolidated.00.pth, under Hugging Face's names and RoPE layout."""

import pickle
import re
from pathlib import Path

import torch

from torchft.errors import ModelError
from torchft.formats.hub import Location
from torchft.formats.meta_config import META_WEIGHTS, USE_HF_FORM
from torchft.formats.weights import ALL_ROWS
from torchft.model.args import ModelArgs

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


class MetaWeights:
    def __init__(self, place: Location, args: ModelArgs) -> None:
        place.fetch([META_WEIGHTS])
        tensors = load_tensors(place.folder / META_WEIGHTS)
        self._tensors = {
            _our_name(name): tensor for name, tensor in tensors.items() if not name.endswith("rope.freqs")
        }
        self._head_dim = args.head_dim
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        queries = self.shapes.get("model.layers.0.self_attn.q_proj.weight")
        if queries and queries[0] < args.dim:
            raise ModelError(
                f"{place.folder / META_WEIGHTS} is one of several model-parallel shards. {USE_HF_FORM}"
            )

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        tensor = self._tensors[name].detach()
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return tensor[rows]
        # Meta rotates a head's rows in neighbouring pairs; Hugging Face, its first half with its second.
        order = torch.arange(len(tensor)).view(-1, self._head_dim // 2, 2).transpose(1, 2).flatten()
        return tensor[order[rows]]


def load_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Map the file into memory. `weights_only` keeps a pickle from running code."""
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


def _our_name(name: str) -> str:
    """An unknown name stays as it is, to be reported as unexpected."""
    match = re.fullmatch(r"(layers\.\d+\.)?(.+)\.weight", name)
    if match is None or match[2] not in _MODULES:
        return name
    return f"{'model.' + match[1] if match[1] else ''}{_MODULES[match[2]]}.weight"
