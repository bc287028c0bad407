"""This module reads the weights of a Llama in Meta's own format, under our names."""

import re

import torch

from torchft.errors import ModelError
from torchft.formats.hub import Location
from torchft.formats.meta import META_WEIGHTS, USE_HF_FORM, load_tensors
from torchft.formats.weights import ALL_ROWS
from torchft.model.args import ModelArgs

# Our name for each of Meta's modules.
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
    """The `Weights` in a Meta folder's one .pth file, which is mapped into memory."""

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
        """Return `rows` of a tensor. Those of the queries and keys are reordered for our RoPE."""
        tensor = self._tensors[name].detach()
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return tensor[rows]
        # Meta's RoPE pairs adjacent rows of a head. Hugging Face's pairs the first half with the second.
        order = torch.arange(len(tensor)).view(-1, self._head_dim // 2, 2).transpose(1, 2).flatten()
        return tensor[order[rows]]


def _our_name(name: str) -> str:
    """Return our name for one of Meta's tensors. An unknown name stays, to be reported as unexpected."""
    match = re.fullmatch(r"(layers\.\d+\.)?(.+)\.weight", name)
    if match is None or match[2] not in _MODULES:
        return name
    layer = f"model.{match[1]}" if match[1] else ""
    return f"{layer}{_MODULES[match[2]]}.weight"
