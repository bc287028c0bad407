"""Reads each kind of tokenizer file into a `tokenizers.Tokenizer`, the backend that does all the work."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

Settings = dict[str, Any]  # the contents of tokenizer_config.json

# Tells tokenizers apart. It is in each run's tokenizer fingerprint, and so must not change.
SAMPLE_TEXT = "Fine-tuning the unbelievably  naïve ﬁrst model's\n\n2024  7 times: 你好 🦙"

_LLAMA3_RANKS = 128_000
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")
# The ranks file does not hold them. These are the names in Llama 3.1's tokenizer.json.
_LLAMA3_SPECIALS = [
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "reserved_special_token_2",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
]


def read_vocabulary(file: Path, settings: Settings) -> tuple[tokenizers.Tokenizer, Settings]:
    """Return the backend for a tokenizer's file, and the settings that the file implies, such as its BOS."""
    if file.suffix == ".json":
        return _from_json(file), {}
    content = file.read_bytes()
    return _from_sentencepiece(content, settings) if is_sentencepiece(content) else _from_ranks(content)


def is_sentencepiece(content: bytes) -> bool:
    """Tell SentencePiece's tokenizer.model, which starts with a protobuf tag, from tiktoken's base64."""
    return content.startswith(b"\n")


def _from_json(file: Path) -> tokenizers.Tokenizer:
    """Read a tokenizer.json, without any truncation or padding that it asks for."""
    backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    return backend


def _from_sentencepiece(content: bytes, settings: Settings) -> tuple[tokenizers.Tokenizer, Settings]:
    """Convert a SentencePiece model to a BPE backend, and check on a sample that both give the same ids.

    Returns the backend and the settings that the file implies.
    """
    from sentencepiece import SentencePieceProcessor

    source = SentencePieceProcessor(model_proto=content)
    pieces = [source.id_to_piece(index) for index in range(len(source))]
    specials = [index for index in range(len(source)) if source.is_control(index) or source.is_unknown(index)]
    # The best score merges first. Runs of spaces all have one score, and the longest comes first.
    ordinary = sorted(set(range(len(source))) - set(specials))
    ordinary.sort(key=lambda index: (-source.get_score(index), -len(pieces[index])))
    backend = tokenizers.Tokenizer(
        models.BPE(
            {piece: index for index, piece in enumerate(pieces)},
            all_merges(pieces[index] for index in ordinary),
            unk_token=pieces[source.unk_id()],
            fuse_unk=True,
            byte_fallback=True,
        )
    )
    mark_spaces(backend, {})
    if backend.encode(SAMPLE_TEXT).ids != source.encode(SAMPLE_TEXT):
        raise ValueError("it is not a byte-fallback BPE model like Llama 2's; use the model's tokenizer.json")
    mark_spaces(backend, settings)
    backend.add_special_tokens([AddedToken(pieces[index], normalized=False) for index in specials])
    names = {"bos_token": source.bos_id(), "eos_token": source.eos_id(), "unk_token": source.unk_id()}
    implied = {name: pieces[index] for name, index in names.items() if index >= 0}
    if "bos_token" in implied and settings.get("add_bos_token", True):
        _start_with(backend, implied["bos_token"])
    return backend, implied | {"padding_side": "left"}  # as transformers' class for these files


def _from_ranks(content: bytes) -> tuple[tokenizers.Tokenizer, Settings]:
    """Convert Llama 3's tiktoken file, a token in base64 and its rank on each line, to a BPE backend.

    Returns the backend and the settings that the file implies.
    """
    words = content.split()
    if len(words) != 2 * _LLAMA3_RANKS:
        raise ValueError("it is neither a SentencePiece model nor Llama 3's 128,000 tiktoken ranks")
    letters = _byte_letters()
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in zip(words[::2], words[1::2], strict=True)
    }
    merges = all_merges(sorted(ranks, key=ranks.__getitem__))
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(f"<|{name}|>", normalized=False) for name in _LLAMA3_SPECIALS])
    _start_with(backend, "<|begin_of_text|>")
    return backend, {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}


def all_merges(tokens: Iterable[str]) -> list[tuple[str, str]]:
    """Return BPE merges for a vocabulary: each way to make a token of two others, in the tokens' order."""
    known = dict.fromkeys(tokens)
    return [
        (token[:cut], token[cut:])
        for token in known
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _byte_letters() -> Mapping[int, int]:
    """Return the `str.translate` table by which byte-level BPE writes invisible bytes as letters."""
    invisible = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return {byte: 0x100 + index for index, byte in enumerate(invisible)}


def mark_spaces(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Make `backend` treat spaces as SentencePiece does: each is a ▁, and the text gets one in front."""
    prefixed = settings.get("add_prefix_space") is not False
    if not prefixed:
        scheme = "never"
    elif settings.get("legacy"):
        scheme = "always"  # also after each special token
    else:
        scheme = "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])


def _start_with(backend: tokenizers.Tokenizer, token: str) -> None:
    """Make `backend` put `token`, its BOS, before a text when it is asked to add special tokens."""
    backend.post_processor = processors.TemplateProcessing(
        single=[token, "$A"],
        pair=[token, "$A", f"{token}:1", "$B:1"],
        special_tokens=[(token, backend.token_to_id(token))],
    )
