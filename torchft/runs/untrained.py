"""Warnings for adapter runs that need a token which the base never learned, and freeze that token's rows."""

import logging

from torchft.formats.names import EMBEDDING, HEAD
from torchft.formats.weights import Weights, pieces
from torchft.runs.inputs import Inputs

logger = logging.getLogger(__name__)

# <|im_end|> and its nearest row: 0.9999 in SmolLM2-135M, 0.991 in SmolLM2-135M-Instruct.
_TWIN_COSINE = 0.999
_MEND = 'Set adapter.also_train = ["embed_tokens", "lm_head"]'


def warn_of_untrained_stop_token(base: Weights, inputs: Inputs) -> None:
    config, tied = inputs.config, inputs.args.tie_embeddings
    if config.adapter is None:
        return
    frozen = {"embed_tokens", "lm_head"} - set(config.adapter.also_train)
    if len(frozen) < (2 if tied else 1):
        return
    if config.model.add_tokens:
        logger.warning(f"the embeddings of model.add_tokens are frozen, so they cannot be learned. {_MEND}")
    elif "lm_head" in frozen and config.model.init == "pretrained":
        for token in inputs.chat.stop_ids:
            if _has_twin(base, EMBEDDING if tied else HEAD, token):
                logger.warning(
                    f"{inputs.source.name} was never trained on {inputs.tokenizer.decode([token])}, and LoRA "
                    f"alone cannot teach it, so replies may not stop. {_MEND}, or use an instruct model"
                )


def _has_twin(weights: Weights, head: str, token: int) -> bool:
    """Tokens that were never a label all got the same gradient, so their rows point the same way."""
    if token >= weights.shapes[head][0]:
        return False
    row, alike = weights.read(head, slice(token, token + 1))[0].float(), 0
    for rows in pieces(weights.shapes[head]):
        others = weights.read(head, rows).float()
        alike += int((others @ row > _TWIN_COSINE * row.norm() * others.norm(dim=1)).sum())
    return alike > 1  # one of them is the row itself
