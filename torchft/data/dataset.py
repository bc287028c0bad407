"""The training and evaluation data of a run, as tokenized examples."""

import datetime
import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from torchft.config.sections import DataConfig
from torchft.data.cache import open_store
from torchft.data.encoder import COUNTS, Encoder
from torchft.data.examples import Example, Outline, TokenSequence
from torchft.data.order import Order, permutation
from torchft.data.paths import find_files
from torchft.data.prefixes import shared_with_previous
from torchft.data.sources import FileSource, MemorySource, Source
from torchft.data.store import Store
from torchft.data.tokenizer import Tokenizer
from torchft.errors import ConfigError, DataError

log = logging.getLogger(__name__)


class Dataset:
    """Some of a store's examples, and the order in which epochs take them."""

    def __init__(self, store: Store, pairs: bool, order: Order, *, split_off: bool = False) -> None:
        self._store, self._order = store, order
        self._width = 2 if pairs else 1
        self.id_limit = len(store.lengths) // self._width
        self.ids = np.concatenate(order.parts)
        # What happened to the records is told once, with the training data.
        self.counts = {key: store.counts[key] for key in COUNTS if store.counts[key] and not split_off}

    def __len__(self) -> int:
        return sum(self._order.quotas)

    def order(self, epoch: int) -> np.ndarray:
        """The example ids of an epoch, which counts from 1."""
        return self._order.of_epoch(epoch)

    def example(self, id_: int) -> Example:
        store, sequences = self._store, []
        for index in range(int(id_) * self._width, (int(id_) + 1) * self._width):
            part = slice(store.starts[index], store.starts[index + 1])
            sequences.append(TokenSequence(store.tokens[part].astype(np.int64), store.mask[part].copy()))
        return Example(int(id_), tuple(sequences))

    def outline(self, ids: Sequence[int] | np.ndarray) -> Outline:
        sequences = self._sequences(ids)
        ranks = self._store.rank[sequences].astype(np.int64)
        order = np.argsort(ranks, kind="stable")
        lengths = self._store.lengths[sequences[order]].astype(np.int64)
        return Outline(
            example=order // self._width,
            length=lengths,
            supervised=self._store.supervised[sequences[order]].astype(np.int64),
            shared=shared_with_previous(ranks[order], lengths, self._store.shared),
        )

    @cached_property
    def fingerprint(self) -> str:
        facts = f"{self._store.digest} {self._width} {self._order.mix}"
        return hashlib.sha256(facts.encode() + self.ids.astype("<i8").tobytes()).hexdigest()

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of every sequence."""
        return self._store.lengths[self._sequences(self.ids)]

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def mean_tokens(self) -> float:
        """Of an example."""
        return int(self.lengths.sum()) / len(self.ids)

    @property
    def mix(self) -> list[tuple[int, int]]:
        """With data.weights: how many examples each entry has, and how many it gives to an epoch."""
        return self._order.mix

    def summary(self) -> str:
        supervised = int(self._store.supervised[self._sequences(self.ids)].sum())
        size = f"{len(self.ids):,} {'pair' if self._width == 2 else 'example'}{'s' * (len(self.ids) != 1)}"
        notes = [f"{count:,} {COUNTS[key]}" for key, count in self.counts.items()]
        return "; ".join([f"{size}, {int(self.lengths.sum()):,} tokens, {supervised:,} supervised", *notes])

    def _sequences(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        return (np.asarray(ids, np.int64)[:, None] * self._width + np.arange(self._width)).ravel()


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    eval: Dataset | None


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seed: int,
    pairs: bool = False,
    train_records: Iterable[Any] | None = None,
    eval_records: Iterable[Any] | None = None,
) -> Datasets:
    """Records that are given stand in for data.train and data.eval."""
    if train_records is None and not config.train:
        raise ConfigError('data.train is missing: name the training data, as in train = "chats.jsonl"')
    if train_records is not None and len(config.weights or ()) > 1:
        raise ConfigError(
            "data.weights mixes the entries of data.train, which train_data replaces: remove it"
        )
    if eval_records is not None and config.eval_fraction:
        raise ConfigError("give eval_data or set data.eval_fraction, not both")
    encoder = _encoder(config, tokenizer, pairs)
    train_sources = _sources(config.train, "train_data", train_records)
    eval_sources = _sources(config.eval, "eval_data", eval_records)
    store, parts = _open(train_sources, encoder, config)
    held_out = None
    if eval_sources:
        held_out = _in_file_order(eval_sources, encoder, config)
    elif config.eval_fraction:
        parts, held = _split(parts, config, seed)
        held_out = Dataset(store, pairs, Order([held]), split_off=True)
    return Datasets(Dataset(store, pairs, Order(parts, config.weights, seed, config.shuffle)), held_out)


def open_dataset(
    paths: str | Path | Sequence[str | Path], config: DataConfig, tokenizer: Tokenizer, *, pairs: bool = False
) -> Dataset:
    """All the examples of `paths`, in file order."""
    return _in_file_order(_sources(paths), _encoder(config, tokenizer, pairs), config)


def _encoder(config: DataConfig, tokenizer: Tokenizer, pairs: bool) -> Encoder:
    date = config.template_date or datetime.date.today().isoformat()  # once, whenever a worker starts
    return Encoder(config.model_copy(update={"template_date": date}), tokenizer, pairs)


def _sources(
    paths: str | Path | Sequence[str | Path] | None, name: str = "", records: Iterable[Any] | None = None
) -> list[list[Source]]:
    if records is not None:
        return [[MemorySource(name, records)]]
    entries = [paths] if isinstance(paths, str | Path) else paths or []
    return [[FileSource(file) for file in find_files(os.fspath(entry))] for entry in entries]


def _open(
    entries: list[list[Source]], encoder: Encoder, config: DataConfig
) -> tuple[Store, list[np.ndarray]]:
    """The store, and the example ids of each entry."""
    store = open_store(entries, encoder, config.cache_dir)
    for fault in store.faults:
        log.warning("skipped %s", fault)
    ends = np.cumsum(store.entry_sizes) // (2 if encoder.pairs else 1)
    return store, np.split(np.arange(ends[-1]), ends[:-1])


def _in_file_order(entries: list[list[Source]], encoder: Encoder, config: DataConfig) -> Dataset:
    store, parts = _open(entries, encoder, config)
    return Dataset(store, encoder.pairs, Order(parts))


def _split(parts: list[np.ndarray], config: DataConfig, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """What is left of each part, and the ids that are held out."""
    total = sum(map(len, parts))
    held = np.sort(permutation(total, seed, "eval split")[: max(1, round(total * config.eval_fraction))])
    left = [part[~np.isin(part, held)] for part in parts]
    if not (all if config.weights else any)(map(len, left)):
        raise DataError(
            f"data.eval_fraction = {config.eval_fraction} holds out every example of an entry of data.train: "
            "lower it, or give data.eval"
        )
    return left, held
