"""Turning the prompts that a user gives into tokens, in the way that training reads its records."""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchft.config import DataConfig
from torchft.data.files import MemorySource, numbered_rows, table_rows
from torchft.data.prompts import Prompt, PromptReader
from torchft.errors import UserError
from torchft.generation.limits import longest_reply, with_limit
from torchft.generation.sampling import Sampling
from torchft.generation.text_spec import TextSpec

# A prompt is a user's text, a list of turns, or a record as in the training data.
GivenPrompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
Prompts = Iterable[GivenPrompt]


def prompt_reader(text_spec: TextSpec, system: str | None = None) -> PromptReader:
    """Return a reader of records as the model's prompts. `system` replaces data.system."""
    data = text_spec.data
    if system is not None:
        # data.system is a pattern, in which braces name columns.
        pattern = system.replace("{", "{{").replace("}", "}}")
        data = data.model_copy(update={"system": pattern or None})
    return PromptReader(
        data, text_spec.tokenizer, text_spec.chat, form=text_spec.form, context=text_spec.context_length
    )


def read_prompts(text_spec: TextSpec, prompts: Prompts, system: str | None = None) -> list[Prompt]:
    """Tokenize a program's prompts, which may be a list or a table. `system` replaces data.system."""
    prompts = table_rows(prompts)
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list of prompts, and this is a {type(prompts).__name__}")
    given = list(prompts)
    record_reader = prompt_reader(text_spec, system)
    # Text and turns have no columns, so neither data.prompt nor a system turn made of columns applies.
    fixed_system = "".join(turn["content"] for turn in system_turns(text_spec.data, system))
    turns_reader = prompt_reader(text_spec, fixed_system)

    rows = numbered_rows([MemorySource("prompts", [_as_record(prompt) for prompt in given])])
    read = []
    for prompt, (place, row) in zip(given, rows, strict=True):
        reader = record_reader if isinstance(prompt, Mapping) else turns_reader
        read.append(reader.read(place, row, check_columns=True))
    return read


def prepare_prompts(
    text_spec: TextSpec, prompts: Prompts, system: str | None, sampling: Sampling
) -> tuple[list[Prompt], Sampling]:
    """Return a program's prompts, tokenized, and `sampling` with a limit on tokens that suits them."""
    read = read_prompts(text_spec, prompts, system)
    longest = longest_reply(text_spec, (prompt.reference for prompt in read))
    return read, with_limit(sampling, text_spec, longest)


def system_turns(data: DataConfig, system: str | None) -> list[dict[str, str]]:
    """Return a list with a chat's system turn, or an empty list.

    The turn's text is `system`, or else the one that training used, unless that came from a record's columns.
    """
    if system is None and data.system:
        parts = list(string.Formatter().parse(data.system))
        if all(column is None for _, column, _, _ in parts):
            system = "".join(text for text, _, _, _ in parts)
    return [{"role": "system", "content": system}] if system else []


def _as_record(prompt: GivenPrompt) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    return prompt if isinstance(prompt, Mapping) else {"messages": prompt}
