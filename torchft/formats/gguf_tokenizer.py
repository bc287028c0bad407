"""This module writes a tokenizer as the keys of a GGUF file.

llama.cpp does not run a tokenizer.json. It has a few tokenizers built in, and a file only picks one and gives
its vocabulary. So ours must be recognized as one of them, or is refused.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType
from tokenizers import normalizers

from torchft.errors import DataError
from torchft.tokenizer.tokenizer import Tokenizer, with_variables
from torchft.tokenizer.vocabularies import LLAMA3_WORDS, all_merges

logger = logging.getLogger(__name__)

Step = dict[str, Any]  # of a normalizer or a pre-tokenizer, as in tokenizer.json

_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _split_by(pattern: str) -> list[Step]:
    """Return the pre-tokenizer steps of a byte-level BPE that cuts text into the matches of `pattern`."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


# llama.cpp's names for byte-level BPE: the pre-tokenizer's steps, and the model's ignore_merges.
_PRE_TOKENIZERS: dict[str, tuple[list[Step], bool]] = {
    "gpt-2": ([_BYTE_LEVEL], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL], False),
    "llama-bpe": (_split_by(LLAMA3_WORDS), True),
    "dbrx": (_split_by(LLAMA3_WORDS), False),
    "qwen2": (_split_by(LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")), False),
    "tekken": (_split_by(_TEKKEN_WORDS), True),
}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
# The ways to mark SentencePiece's spaces, and whether a text gets one in front.
_SPACE_MARKERS: list[tuple[list[Step], bool]] = [
    ([_PREPEND, _REPLACE], True),
    ([_REPLACE], False),
    ([_METASPACE | {"prepend_scheme": "always"}], True),
    ([_METASPACE | {"prepend_scheme": "first"}], True),
    ([_METASPACE | {"prepend_scheme": "never"}], False),
]
_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}


def add_tokenizer(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    rows: int,
    stop_ids: Sequence[int],
    chat_prompt: str | None,
    system: str,
) -> None:
    """Give `writer` the tokenizer's vocabulary, its special tokens and its chat templates.

    `rows` is the embedding's size, to which the vocabulary is padded. `chat_prompt` is any prompt that the
    chat template renders, if there is a template. `system` is the default system prompt, or empty.

    llama.cpp adds BOS and spaces by one setting each, for plain text and chats alike. Both are set so that
    `chat_prompt` gets the ids that it would in training.
    """
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    _refuse_options(tokenizer, spec)
    tokens = [tokenizer.backend.id_to_token(id_) or f"[PAD{id_}]" for id_ in range(rows)]
    types = _token_types(tokenizer, model, rows, stop_ids)
    if model["byte_fallback"]:
        prefixed = _add_sentencepiece(writer, tokenizer, model, steps, tokens, types)
        writer.add_add_space_prefix(_adds_spaces(tokenizer, chat_prompt) if chat_prompt else prefixed)
    else:
        _add_byte_level(writer, tokenizer, model, steps)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_ids(writer, tokenizer, stop_ids)
    chat_has_bos = not chat_prompt or tokenizer.encode(chat_prompt)[:1] == tokenizer.start_ids
    writer.add_add_bos_token(bool(tokenizer.start_ids) and chat_has_bos)
    writer.add_add_eos_token(False)
    _add_chat_templates(writer, tokenizer, tokens, stop_ids[0], chat_prompt, system)


def _add_chat_templates(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    tokens: list[str],
    eos_id: int,
    chat_prompt: str | None,
    system: str,
) -> None:
    """Add the chat templates, each with a preamble that makes llama.cpp render it as training did.

    `tokens` are the vocabulary's texts by id, and `eos_id` is the file's. The rest is as in `add_tokenizer`.
    """
    # llama.cpp gives a template these variables itself, with values that may not be those of training.
    given = dict.fromkeys(("bos_token", "eos_token"), "") | tokenizer.template_tokens
    for name, id_ in ("bos_token", tokenizer.bos_id), ("eos_token", eos_id):
        if id_ is not None and given[name] == tokens[id_]:
            del given[name]
    fixed = given | tokenizer.template_args
    opening = "{{ ' ' }}" if opening_space(tokenizer, chat_prompt) else ""
    if system:
        opening += _default_system(system)
    writer.add_chat_template(
        [
            {"name": name, "template": opening + with_variables(text, fixed=fixed, defaults={})}
            for name, text in tokenizer.templates.items()
        ]
    )


def _default_system(text: str) -> str:
    """Return Jinja that gives a chat the system turn `text`, unless the chat has one.

    It goes in front of the chat template, which llama.cpp and newer Ollamas run.
    """
    # Only the escapes that llama.cpp's Jinja has. Any other character stands for itself.
    escaped = text.translate(str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"}))
    return (
        "{% if not messages or messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': '{escaped}'}}] + messages %}}"
        "{% endif %}"
    )


def opening_space(tokenizer: Tokenizer, chat_prompt: str | None) -> str:
    """Return the space that a served chat template must write first, or "" if it needs none.

    Zephyr's chats, for one, get a space at their start and none after a special token. llama.cpp adds both or
    neither, so it is told to add neither. `chat_prompt` is any prompt that the template renders.
    """
    if not chat_prompt or not getattr(tokenizer.backend.model, "byte_fallback", False):
        return ""
    ids = tokenizer.encode(chat_prompt)
    if any(_sentencepiece_ids(tokenizer, chat_prompt, prefixed=each) == ids for each in (True, False)):
        return ""
    return " "


def _steps(stage: Step | None) -> list[Step]:
    """Flatten a tokenizer.json's normalizer or pre-tokenizer into a list of steps that can be compared.

    Spellings that give the same ids are made the same.
    """
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        parts = stage.get("normalizers", []) + stage.get("pretokenizers", [])
        return [step for part in parts for step in _steps(part)]
    if (stage.get("behavior"), stage.get("invert")) == ("Removed", True):
        # Keeping only the matches is the same, since each known pattern matches every character.
        stage = stage | {"behavior": "Isolated", "invert": False}
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]


def _refusal(tokenizer: Tokenizer, what: str) -> DataError:
    """Return the error for a tokenizer that needs `what`, which llama.cpp lacks."""
    return DataError(
        f"the tokenizer {tokenizer.file} cannot be written as GGUF: llama.cpp would give other ids, "
        f"since it lacks {what}. Export with --merge for other tools"
    )


def _refuse_options(tokenizer: Tokenizer, spec: dict[str, Any]) -> None:
    """Refuse a tokenizer whose tokenizer.json, `spec`, has a model or an option that llama.cpp lacks."""
    model = spec["model"]
    if model["type"] != "BPE":
        raise _refusal(tokenizer, f"this {model['type']} model")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise _refusal(tokenizer, f"BPE's {option}")
    flags = ["lstrip", "rstrip", "single_word"]
    # A normalized token would match only after the space that Prepend adds.
    if _PREPEND in _steps(spec["normalizer"]):
        flags.append("normalized")
    for token in spec["added_tokens"]:
        for flag in flags:
            if token.get(flag):
                raise _refusal(tokenizer, f"the option {flag} of the token {token['content']!r}")


def _token_types(
    tokenizer: Tokenizer, model: dict[str, Any], rows: int, stop_ids: Sequence[int]
) -> list[TokenType]:
    """Return GGUF's type for each of the embedding's `rows`. A row that has no token is UNUSED.

    `model` is that part of tokenizer.json.
    """
    types = [TokenType.UNUSED] * rows
    for text, id_ in model["vocab"].items():
        types[id_] = TokenType.BYTE if model["byte_fallback"] and text in _BYTE_TOKENS else TokenType.NORMAL
    for id_, token in tokenizer.backend.get_added_tokens_decoder().items():
        # Only a control token is left out of a reply's text.
        types[id_] = TokenType.CONTROL if token.special or id_ in stop_ids else TokenType.USER_DEFINED
    if model["byte_fallback"] and model["unk_token"] in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = TokenType.UNKNOWN
    return types


def _add_byte_level(
    writer: GGUFWriter, tokenizer: Tokenizer, model: dict[str, Any], steps: list[Step]
) -> None:
    """Add a byte-level BPE's merges, and the name of llama.cpp's pre-tokenizer that has the same `steps`."""
    # llama.cpp leaves out Qwen's NFC, which changes no text that is composed already.
    splitting = [step for step in steps if step != {"type": "NFC"}]
    ignore_merges = model["ignore_merges"]
    name = next(
        (name for name, known in _PRE_TOKENIZERS.items() if known == (splitting, ignore_merges)), None
    )
    if name is None:
        raise _refusal(tokenizer, f"the steps {json.dumps(steps)} with ignore_merges = {ignore_merges}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp needs a list, and the writer drops an empty one. No text reaches this merge.
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["[NO] [MERGES]"])


def _add_sentencepiece(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    model: dict[str, Any],
    steps: list[Step],
    tokens: list[str],
    types: list[TokenType],
) -> bool:
    """Add the scores of a SentencePiece BPE's `tokens`, and return whether a text gets a space in front.

    `model` and `steps` are from tokenizer.json. A tokenizer that llama.cpp would run otherwise is refused.
    """
    prefixed = next((prefixed for known, prefixed in _SPACE_MARKERS if known == steps), None)
    if prefixed is None or model["ignore_merges"]:
        raise _refusal(
            tokenizer, f"the steps {json.dumps(steps)} with ignore_merges = {model['ignore_merges']}"
        )
    if missing := _BYTE_TOKENS - model["vocab"].keys():
        raise _refusal(tokenizer, f"byte fallback without the token {min(missing)}")
    # llama.cpp joins any two neighbours that make a token, and the best score first.
    ordinary = [token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    if unlisted := set(all_merges(ordinary)) - set(map(tuple, model["merges"])):
        raise _refusal(tokenizer, f"a way to leave out the merge {min(unlisted)}")
    # A tokenizer.json has no scores, so they come from the order of the merges, which training used.
    merged = dict.fromkeys("".join(pair) for pair in model["merges"])
    ranks = {token: rank for rank, token in enumerate(merged)}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(ranks))) for token in tokens])
    return prefixed


def _add_special_ids(writer: GGUFWriter, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
    """Add the ids of up to three stop tokens, and those of BOS, the unknown token and padding."""
    if not stop_ids:
        raise DataError(
            f"the tokenizer {tokenizer.file} cannot be written as GGUF: it has no EOS token, so llama.cpp "
            "would stop at an ordinary one. Set eos_token in its config file"
        )
    stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, id_ in zip(stops, stop_ids, strict=False):
        add(id_)
    if others := stop_ids[len(stops) :]:
        logger.warning(
            f"GGUF holds three stop tokens, so llama.cpp may not stop at {tokenizer.decode(others)}"
        )
    named = {
        "bos_token": writer.add_bos_token_id,
        "unk_token": writer.add_unk_token_id,
        "pad_token": writer.add_pad_token_id,
    }
    for name, add in named.items():
        if (named_id := tokenizer.named_id(name)) is not None:
            add(named_id)


def _adds_spaces(tokenizer: Tokenizer, chat_prompt: str) -> bool:
    """Return whether llama.cpp must put a space before each text between special tokens.

    The answer is the setting that gives `chat_prompt` its ids in training. If neither does, it is an error.
    """
    served = opening_space(tokenizer, chat_prompt) + chat_prompt
    for prefixed in True, False:
        if _sentencepiece_ids(tokenizer, served, prefixed=prefixed) == tokenizer.encode(chat_prompt):
            return prefixed
    raise _refusal(tokenizer, "a way to add a space after only some of the chat template's special tokens")


def _sentencepiece_ids(tokenizer: Tokenizer, text: str, *, prefixed: bool) -> list[int]:
    """Return the ids that llama.cpp's SentencePiece tokenizer would give `text`.

    With `prefixed` it puts a space before every text between added tokens, and without, before none.
    """
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.pre_tokenizer = None
    prefix = "▁" if prefixed else ""
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(prefix), normalizers.Replace(" ", "▁")])
    return backend.encode(text, add_special_tokens=False).ids
