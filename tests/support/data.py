"""Short ways to tokenize a few records and to read the result as text."""

import importlib.util
import itertools
import json
from pathlib import Path

from torchft.config.config import shipped_configs
from torchft.config.sections import DataConfig, ModelConfig
from torchft.data.dataset import open_datasets
from torchft.tokenizer.tokenizer import load_tokenizer

BYTE_TOKENIZER = shipped_configs() / "debug_model"  # a token a byte, and ChatML's three


def stock_template(name):
    """The path of a model's own template, as TRL ships it."""
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"


def open_tokenizer(path=BYTE_TOKENIZER, template=None, add_tokens=(), **settings):
    template = template and str(template)
    model = ModelConfig(source=str(path), chat_template=template, add_tokens=list(add_tokens), **settings)
    return load_tokenizer(Path(path), model)


def chat(*texts, **fields):
    """A record in which the user and the assistant take turns."""
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **fields}


def write_jsonl(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def tokenize(data, tokenizer=None, *, pairs=False, form="single", seed=0, **options):
    """The training set of a file, or of a list of records."""
    records = data if isinstance(data, list) else None
    config = DataConfig(train=None if records is not None else str(data), **options)
    return open_datasets(
        config,
        tokenizer or open_tokenizer(),
        seed=seed,
        form="pairs" if pairs else form,
        train_records=records,
    ).train


def sequences(dataset):
    return [sequence for id_ in dataset.ids for sequence in dataset.example(id_).sequences]


def supervised_texts(sequence, tokenizer):
    """Each run of supervised tokens, decoded."""
    runs = itertools.groupby(zip(sequence.tokens, sequence.supervised, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode(token for token, _ in run) for supervised, run in runs if supervised]


def learned(data, tokenizer=None, **options):
    """For each sequence, its runs of supervised text."""
    tokenizer = tokenizer or open_tokenizer()
    return [supervised_texts(one, tokenizer) for one in sequences(tokenize(data, tokenizer, **options))]


def texts(data, tokenizer=None, **options):
    tokenizer = tokenizer or open_tokenizer()
    return [tokenizer.decode(one.tokens) for one in sequences(tokenize(data, tokenizer, **options))]
