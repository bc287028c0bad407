"""Records to tokenized examples that fit, with a count of whatever did not go in as it was."""

import json
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from torchft.config.objectives import Form
from torchft.config.sections import DataConfig
from torchft.data.file_formats import record_of
from torchft.data.files import Chunk
from torchft.data.prompts import PromptReader
from torchft.data.records import Content, Document, PlainText, RecordReader, Tokenized, read_label
from torchft.errors import BadRecordError, DataError
from torchft.tokenizer.chat_masks import UNREAD, Chat, Encoded
from torchft.tokenizer.chat_template import reads_clock
from torchft.tokenizer.messages import Conversation, fields_of
from torchft.tokenizer.tokenizer import Tokenizer

# Each count's name, and how a report words it.
COUNTS = {
    "truncated": "truncated to data.max_seq_len",
    "overlong": "dropped as longer than data.max_seq_len",
    "cut_off": "dropped because truncation left no supervised token",
    "unsupervised": "dropped for having no supervised token",
    "labelled_bad": "dropped because the reply is labelled false",
    "skipped": "skipped as bad records",
    "empty_reply": "with an empty reply",
    "abridged": "with reasoning in an earlier reply that the template leaves out",
    "rebuilt": "with the last reply put after the generation prompt, where the template writes it otherwise",
    "spells_special": "with a special token's spelling, kept as text",
}
FAULTS_KEPT = 5
_MOST_NOTES = 200  # kinds of note in a chunk, since every record could have keys of its own
_TRAIN_ON = {"pairs": "assistant", "labelled": "last_turn"}  # in place of data.train_on
_OPTIONS = {
    *("prompt", "completion", "rejected", "system", "special_tokens"),
    *("max_seq_len", "train_on", "overlong", "bad_records"),
}


@dataclass(frozen=True)
class TokenSequence:
    tokens: np.ndarray
    # supervised[i]: the loss covers predicting tokens[i] from those before it. Never true at 0.
    supervised: np.ndarray
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # a row for each token


@dataclass(frozen=True)
class Example:
    """Sequences that are never separated: one for SFT; the chosen, then the rejected, for DPO."""

    id: int
    sequences: tuple[TokenSequence, ...]
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # a row for each sequence


@dataclass(frozen=True)
class SequenceIndex:
    """All that planning needs of some examples: an entry for each sequence, in lexicographic order."""

    example: np.ndarray  # the position of the sequence's example among those asked for
    length: np.ndarray
    supervised: np.ndarray  # how many of its tokens are supervised
    shared: np.ndarray  # the length of its common prefix with the entry before; 0 for the first


@dataclass
class TokenizedChunk:
    """The sequences of a chunk, end to end."""

    tokens: array = field(default_factory=lambda: array("I"))
    mask: bytearray = field(default_factory=bytearray)
    lengths: array = field(default_factory=lambda: array("I"))
    supervised: array = field(default_factory=lambda: array("I"))
    rows: array = field(default_factory=lambda: array("I"))  # the index in the chunk of each one's row
    # For a labelled reply, 1 if it is good. For a prompt, its record's checksum, since scorers read that.
    labels: array = field(default_factory=lambda: array("I"))
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)  # why the first few records were skipped

    def add(self, ids: array, mask: bytearray) -> None:
        self.tokens += ids
        self.mask += mask
        self.lengths.append(len(ids))
        self.supervised.append(mask.count(1))


class RecordEncoder:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, form: Form) -> None:
        self._config, self._tokenizer, self.form = config, tokenizer, form
        self._chat = Chat(tokenizer, config.template_date, parse=config.special_tokens == "parse")
        words = self._chat.template_words if tokenizer.templates else None
        self._reader = RecordReader(config, template_words=words, form=form)
        self._prompts = PromptReader(config, tokenizer, self._chat, form=form)

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._config, self._tokenizer, self.form)

    def facts(self) -> dict[str, Any]:
        """Everything besides the rows that decides the result."""
        date = (
            self._config.template_date if any(map(reads_clock, self._tokenizer.templates.values())) else None
        )
        options = self._config.model_dump(include=_OPTIONS)
        # Released caches know the first two forms by this flag.
        form = {"pairs": self.form == "pairs"} if self.form in ("single", "pairs") else {"form": self.form}
        return options | form | {"tokenizer": self._tokenizer.digest, "date": date}

    def encode(self, chunk: Chunk) -> TokenizedChunk:
        block, add = TokenizedChunk(), self._add_prompt if self.form == "prompts" else self._add
        for index, row in enumerate(chunk.rows):
            try:
                add(record_of(row), block)
                block.rows.extend([index] * (len(block.lengths) - len(block.rows)))
            except (BadRecordError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
                fault = f"{chunk.place} {row.number}: {cause}"
                if self._config.bad_records == "error":
                    raise BadRecordError(
                        f'{fault}\nTo leave such records out, set data.bad_records = "skip".'
                    ) from None
                block.counts["skipped"] += 1
                block.faults = [*block.faults, fault][:FAULTS_KEPT]
            except DataError as error:
                raise DataError(f"{chunk.place} {row.number}: {error}") from None
        block.counts["records"] = len(chunk.rows)
        return block

    def _add_prompt(self, record: Any, block: TokenizedChunk) -> None:
        """One that is too long is never truncated, which would take away its end."""
        _, ids, _ = self._prompts.split(record)
        if len(ids) <= self._config.max_seq_len:
            block.add(array("I", ids), bytearray(len(ids)))
            block.counts.update(self._prompts.notes)
            block.labels.append(zlib.crc32(json.dumps(record, default=str).encode()))
        elif self._config.overlong == "error":
            raise self._too_long(len(ids))
        else:
            block.counts["overlong"] += 1

    def _add(self, record: Any, block: TokenizedChunk) -> None:
        labels = [read_label(fields_of(record, "a record"))] if self.form == "labelled" else []
        contents, notes = self._reader.read(record)
        if not contents:
            block.counts["labelled_bad"] += 1
            return
        sequences = [self._encode(content) for content in contents]
        notes.update(sequences[0].notes, sequences[-1].notes)
        if isinstance(contents[0], Document):
            if not contents[0].text.strip():
                block.counts["unsupervised"] += 1
                return
            sequences = list(self._cut(sequences[0]))
        elif not self._fit(sequences, block.counts):
            return
        for note in notes:
            if len(block.counts) < _MOST_NOTES or note in block.counts or not note.startswith(UNREAD):
                block.counts[note] += 1
        for ids, mask, _ in sequences:
            mask[0] = 0  # nothing predicts the first token
            block.add(ids, mask)
        block.labels.extend(labels)

    def _encode(self, content: Content) -> Encoded:
        train_on = _TRAIN_ON.get(self.form, self._config.train_on)
        limit = None if self._config.overlong == "error" else self._config.max_seq_len
        match content:
            case Conversation():
                return self._chat.encode_conversation(content, train_on, limit)
            case PlainText(parts):
                return self._chat.encode_plain(parts, limit)
            case Document(text):
                return self._chat.encode_plain([(text, True)])
            case Tokenized(ids, supervised):
                size = self._tokenizer.vocab_size
                if stray := [id_ for id_ in ids if not 0 <= id_ < size]:
                    raise BadRecordError(
                        f"input_ids has {stray[0]}, and the tokenizer's ids run from 0 to {size - 1}: "
                        "tokenize the data with this model's tokenizer"
                    )
                return Encoded(array("I", ids), bytearray(supervised), set())

    def _cut(self, document: Encoded) -> Iterator[Encoded]:
        """A piece starts with the last token of the one before, so that each token is predicted once."""
        size = self._config.max_seq_len
        for start in range(0, len(document.ids) - 1, size - 1):
            piece = slice(start, start + size)
            yield Encoded(document.ids[piece], document.mask[piece], document.notes)

    def _fit(self, sequences: list[Encoded], counts: Counter[str]) -> bool:
        """Apply data.overlong to an example's sequences, in place. False if the example is dropped."""
        limit, longest = self._config.max_seq_len, max(len(sequence.ids) for sequence in sequences)
        if any(sequence.mask.find(1, 1) < 0 for sequence in sequences):
            outcome = "unsupervised"
        elif longest <= limit:
            return True
        elif self._config.overlong == "error":
            raise self._too_long(longest)
        elif self._config.overlong == "drop":
            outcome = "overlong"
        else:
            for ids, mask, _ in sequences:
                del ids[limit:], mask[limit:]
            outcome = (
                "cut_off" if any(sequence.mask.find(1, 1) < 0 for sequence in sequences) else "truncated"
            )
        counts[outcome] += 1
        return outcome == "truncated"

    def _too_long(self, tokens: int) -> DataError:
        return DataError(
            f"it has {tokens} tokens, and data.max_seq_len is {self._config.max_seq_len}: raise that, "
            'or set data.overlong to "truncate" or "drop"'
        )
