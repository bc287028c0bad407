"""What the algorithms that train on the model's own completions have in common: prompts, and sampling."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torchft.data.columns import ColumnPattern
from torchft.data.dataset import Dataset
from torchft.data.prompts import Prompt
from torchft.engine.engine import Engine
from torchft.engine.inference import CheckStop
from torchft.errors import ConfigError
from torchft.generation.prompts import prompt_reader
from torchft.generation.sampling import Sampling
from torchft.generation.scheduler import Request
from torchft.generation.text_spec import TextSpec
from torchft.metrics.replies import Reply
from torchft.seeds import derive_seed
from torchft.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Rollout:
    """A prompt, and one completion that was sampled for it."""

    prompt: Prompt
    completion: Request  # its tokens, and whether it ended by itself
    text: Reply

    def line(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the fields that every line of rollouts.jsonl starts with."""
        return {"record": self.prompt.place, "prompt": tokenizer.decode(self.prompt.ids), "reply": self.text}


class PromptSet:
    """A dataset's records as prompts, by their ids. They are in memory, and tokenized when asked for."""

    def __init__(self, data: Dataset, text_spec: TextSpec) -> None:
        self._reader = prompt_reader(text_spec)
        self._user_turn: ColumnPattern | None = None
        self._rows = dict(zip(data.ids.tolist(), data.rows(), strict=True))

    def read_as(self, text_spec: TextSpec, user_turn: ColumnPattern | None) -> Self:
        """Return the same records as another model's prompts, with any `user_turn` as the last user turn."""
        other = copy.copy(self)
        other._reader = prompt_reader(text_spec)
        other._user_turn = user_turn
        return other

    def read(self, ids: Iterable[int]) -> list[Prompt]:
        return [self._reader.read(*self._rows[int(id_)], user_turn=self._user_turn) for id_ in ids]


def check_room_for_completions(data: Dataset, context_length: int) -> None:
    """Refuse prompts of which the longest fills the model's whole context."""
    if data.longest >= context_length:
        raise ConfigError(
            f"a prompt has {data.longest} tokens, which leaves no room for a reply in the "
            f"{context_length} that the model attends to. Lower data.max_seq_len, to drop it"
        )


def sample_rollouts(
    engine: Engine, prompts: Sequence[Prompt], sampling: Sampling, seed: int, step: int, check_stop: CheckStop
) -> list[Rollout]:
    """Sample one completion for each of a step's prompts, on all ranks together.

    A completion's seed follows from the run's `seed`, the step and its place in the step, so a resume and
    any other layout sample it again. Its record would not do, since a mix of data may draw one twice.
    """
    seeds = [derive_seed(seed, "reply", step, index) for index in range(len(prompts))]
    sampled = engine.sample([prompt.ids for prompt in prompts], sampling, seeds, check_stop)
    return [Rollout(prompt, *each) for prompt, each in zip(prompts, sampled, strict=True)]
