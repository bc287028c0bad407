"""What generation knows of a model, apart from its weights. This module does not import torch."""

from dataclasses import dataclass

from torchft.config.objectives import Form
from torchft.config.sections import DataConfig
from torchft.tokenizer.chat_masks import Chat
from torchft.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextSpec:
    """A `TextSpec` says how records become a model's prompts, and how its tokens become replies."""

    tokenizer: Tokenizer
    chat: Chat
    stop_ids: list[int]  # the tokens that end a reply
    context_length: int  # the most tokens that a prompt and its reply may have together
    data: DataConfig  # names a record's columns and the system turn, as in training
    form: Form  # of the records that the model is trained on
    enable_thinking: bool = True  # False where the chat template is told to leave reasoning out
    trained_reply_tokens: int = 0  # the limit on the replies that training samples, if it samples any
