"""The rows of a few tokens, which train with an adapter while the rest of the embedding and head is frozen.

They are small parameters of their own, which take the place of the frozen matrices' rows in a forward pass.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchft.model.offload import from_host


class TokenRows(nn.Module):
    """This holds `rows`, [len(ids), width]. A tied embedding and head share one such module."""

    def __init__(self, matrix: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.ids, self._vocab_size = tuple(ids), len(matrix)
        self.rows = nn.Parameter(matrix.detach()[list(ids)])
        self.enabled = True  # False under `adapter_off`

    @property
    def index(self) -> Tensor:
        """The tokens' ids, on the device of the rows."""
        return _lookup_tables(self.ids, self._vocab_size, self.rows.device)[0]

    def embed(self, tokens: Tensor, frozen: Tensor) -> Tensor:
        """Replace these tokens' embeddings in `frozen`, [tokens, width], which may come from the host."""
        device = self.rows.device
        places = _lookup_tables(self.ids, self._vocab_size, device)[1][from_host(tokens, device)]
        own = F.embedding(places.clamp(min=0), self.rows)
        return torch.where(places[..., None] >= 0, own, from_host(frozen, device))

    def score(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Overwrite these tokens' columns in `logits`, [rows, vocabulary], which the frozen head gave."""
        return logits.index_copy_(logits.ndim - 1, self.index, F.linear(hidden, self.rows))


class EmbeddingWithRows(nn.Embedding):
    """This is a frozen embedding, in which the rows of `tokens` train."""

    def __init__(self, frozen: nn.Embedding, tokens: TokenRows) -> None:
        super().__init__(frozen.num_embeddings, frozen.embedding_dim, frozen.padding_idx, device="meta")
        self.weight, self.tokens = frozen.weight, tokens

    def forward(self, ids: Tensor) -> Tensor:
        frozen = super().forward(ids)
        return self.tokens.embed(ids, frozen) if self.tokens.enabled else frozen


class HeadWithRows(nn.Linear):
    """This is a frozen output layer, in which the rows of `tokens` train."""

    def __init__(self, frozen: nn.Linear, tokens: TokenRows) -> None:
        super().__init__(frozen.in_features, frozen.out_features, bias=False, device="meta")
        self.weight, self.tokens = frozen.weight, tokens

    def forward(self, hidden: Tensor) -> Tensor:
        logits = super().forward(hidden)
        return self.tokens.score(hidden, logits) if self.tokens.enabled else logits


def rows_of(head: nn.Module) -> TokenRows | None:
    """The rows that a kernel must put in the place of those in `head.weight`."""
    return head.tokens if isinstance(head, HeadWithRows) and head.tokens.enabled else None


def add_token_rows(model: nn.Module, ids: Sequence[int]) -> None:
    """Let a Llama's rows for `ids` train, in the embedding and the head, where those are frozen."""
    embedding, head = model.get_submodule("model.embed_tokens"), model.get_submodule("lm_head")
    assert isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)
    matrices = {embedding.weight, head.weight}  # one, if they are tied
    rows = {matrix: TokenRows(matrix, ids) for matrix in matrices if not matrix.requires_grad}
    if embedding.weight in rows:
        model.set_submodule("model.embed_tokens", EmbeddingWithRows(embedding, rows[embedding.weight]))
    if head.weight in rows:
        model.set_submodule("lm_head", HeadWithRows(head, rows[head.weight]))


@cache
@torch.inference_mode(False)
def _lookup_tables(ids: tuple[int, ...], vocab_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and for each token its place among them or -1. They are no buffers, so nothing loads them."""
    index, places = torch.tensor(ids), torch.full((vocab_size,), -1)
    places[index] = torch.arange(len(ids))
    return index.to(device, non_blocking=True), places.to(device, non_blocking=True)
