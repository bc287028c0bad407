"""Public datasets under models' own templates, against transformers and TRL's generation markers.

A few records of each file are compared; with TORCHFT_TEST_ALL_RECORDS=1, all of them.
"""

import copy
import json
import os

import numpy as np
import pytest
from jinja2 import TemplateError
from sentencepiece import SentencePieceProcessor

from tests.support.data import open_tokenizer, stock_template, supervised_texts
from torchft.config.sections import DataConfig, ModelConfig
from torchft.data.dataset import open_dataset
from torchft.errors import DataError
from torchft.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

# Template: its tokenizer, its end-of-turn token, and whether it writes tools.
TEMPLATES = {
    "llama3": ("llama3", "<|eot_id|>", False),
    "llama3_1": ("llama3", "<|eot_id|>", True),
    "llama3_2": ("llama3", "<|eot_id|>", True),
    "mistral": ("mistral", "</s>", False),
    "mistral_v2": ("mistral", "</s>", False),
    "qwen2_5": ("smollm2", "<|im_end|>", True),
    "qwen3": ("smollm2", "<|im_end|>", True),
    "smollm2": ("smollm2", "<|im_end|>", False),
}
FILES = [
    "alpaca_identity.json",
    "gsm8k_test.jsonl",
    "gsm8k_train.jsonl",
    "openai_chat_train.jsonl",
    "openai_chat_validation.jsonl",
    "openai_dpo_chat.jsonl",
    "openai_toolcalls_parallel_calls.json",
    "preference_dpo_en_demo.json",
    "sharegpt_dummy_conversation.json",
    "sharegpt_glaive_toolcall_en.json",
]
SAMPLE = None if os.environ.get("TORCHFT_TEST_ALL_RECORDS") else 12
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}


@pytest.fixture(scope="module")
def tokenizer_pairs(public_data, smollm2):
    """Ours and transformers', each made from the model's own file."""
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.tokenization_utils_base import generate_merges

    ranks = public_data / "tokenizers/llama3/tokenizer.model"
    llama3 = open_tokenizer(ranks)
    specials = [llama3.decode([id_]) for id_ in range(128_000, 128_256)]
    converted = TikTokenConverter(str(ranks), extra_special_tokens=specials).converted()
    # Left to itself, transformers orders these merges by id, and then splits runs of spaces otherwise than
    # SentencePiece does. Ordered by score, it agrees with SentencePiece.
    mistral = public_data / "tokenizers/mistral_v1/tokenizer.model"
    pieces = SentencePieceProcessor(str(mistral))
    vocabulary = {pieces.id_to_piece(id_): id_ for id_ in range(len(pieces))}
    merges = generate_merges(vocabulary, {piece: pieces.get_score(id_) for piece, id_ in vocabulary.items()})
    return {
        "llama3": (llama3, PreTrainedTokenizerFast(tokenizer_object=converted, bos_token=specials[0])),
        "mistral": (open_tokenizer(mistral), LlamaTokenizer(vocabulary, merges)),
        "smollm2": (open_tokenizer(smollm2), AutoTokenizer.from_pretrained(smollm2)),
    }


def read_records(file):
    text = file.read_text(encoding="utf-8-sig")
    records = (
        [json.loads(line) for line in text.split("\n") if line]
        if file.suffix == ".jsonl"
        else json.loads(text)
    )
    return (records if isinstance(records, list) else [records])[:SAMPLE]


def from_sharegpt(turn):
    if turn["from"] != "function_call":
        return {"role": ROLES[turn["from"]], "content": turn["value"]}
    return {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(turn["value"])}]}


def conversations_of(record):
    """What a user of transformers would pass to it: one conversation, or a pair's two; and the tools."""
    if "question" in record or "instruction" in record:
        prompt = record.get("question") or f"{record['instruction']}\n\n{record['input']}".removesuffix(
            "\n\n"
        )
        reply = record.get("answer") or record["output"]
        return [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]], None
    if "preferred_output" in record:
        return [record["input"]["messages"] + record[f"{no}preferred_output"] for no in ("", "non_")], None
    if "messages" in record:
        messages = copy.deepcopy(record["messages"])
        for call in (call for message in messages for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return [messages], record.get("tools")
    turns = [from_sharegpt(turn) for turn in record["conversations"]]
    if "chosen" in record:
        return [[*turns, from_sharegpt(record[side])] for side in ("chosen", "rejected")], None
    tools = [{"type": "function", "function": tool} for tool in json.loads(record.get("tools", "[]"))]
    return [turns], tools or None


def expected_reply(message, name, is_last):
    """Written by hand from each model's documented format."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    if name.startswith("llama3") and calls:
        return json.dumps({"name": calls[0]["name"], "parameters": calls[0]["arguments"]}, ensure_ascii=False)
    objects = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    text = "\n".join(f"<tool_call>\n{json.dumps(one, ensure_ascii=False)}\n</tool_call>" for one in objects)
    text = text or message["content"]
    return f"<think>\n\n</think>\n\n{text}" if name == "qwen3" and is_last else text


def twin_mask(reference, name, messages, tools, ids):
    """TRL's mask, with the differences that are meant taken out. None where it has another text."""
    twin = stock_template(name if name == "mistral_v2" else f"{name}_training").read_text()
    result = reference.apply_chat_template(
        messages, tools, chat_template=twin, return_assistant_tokens_mask=True
    )
    if result["input_ids"] != ids:
        # TRL's twin writes an empty think block into earlier replies, which Qwen3 never sees at inference.
        assert name == "qwen3" and any(turn["role"] == "assistant" for turn in messages[:-1])
        return None
    mask = np.array(result["assistant_masks"], bool)
    if TEMPLATES[name][1] == "<|im_end|>":
        # TRL also trains the line break after the end-of-turn token, where generation has already stopped.
        mask[1:] &= np.array(ids[:-1]) != reference.convert_tokens_to_ids("<|im_end|>")
    if name == "mistral_v2":
        # Its markers leave out the space after [/INST], which the model must write. That shows where the
        # space is a token of its own.
        mask[:-1] |= mask[1:] & (np.array(ids[:-1]) == reference.convert_tokens_to_ids("▁"))
    return mask


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_equal_the_references(name, tokenizer_pairs, public_data, tmp_path):
    family, ending, writes_tools = TEMPLATES[name]
    base, reference = tokenizer_pairs[family]
    source = stock_template(name).read_text()
    tokenizer = Tokenizer(
        base.backend, base.named_tokens, {"default": source}, [], ModelConfig(source=name), base.file
    )
    tally = {"equal": 0, "masks equal": 0, "refused": 0, "spell a special token": 0}
    for file in FILES:
        records = read_records(public_data / "datasets" / file)
        (tmp_path / "sample.json").write_text(json.dumps(records))
        expected = []
        for record in records:
            sides, tools = conversations_of(record)
            try:
                ids = [
                    reference.apply_chat_template(side, tools, chat_template=source)["input_ids"]
                    for side in sides
                ]
            except TemplateError:  # Llama 3.1 takes one call a turn, and Mistral no tool's turn
                ids = None
            if ids is None or (tools and not writes_tools):
                tally["refused"] += 1
            else:
                expected.append((sides, tools, ids))
        mapping = {"prompt": "{question}", "completion": "{answer}"} if "gsm8k" in file else {}
        config = DataConfig(max_seq_len=100_000, bad_records="skip", **mapping)
        if not expected:
            with pytest.raises(
                DataError, match=r"would drop|only supports single|must alternate|Unexpected|Only user"
            ):
                open_dataset(tmp_path / "sample.json", config, tokenizer)
            continue
        dataset = open_dataset(
            tmp_path / "sample.json", config, tokenizer, form="pairs" if "dpo" in file else "single"
        )
        assert len(dataset) == len(expected), file
        for id_, (sides, tools, all_ids) in enumerate(expected):
            for ours, messages, ids in zip(dataset.example(id_).sequences, sides, all_ids, strict=True):
                if any(
                    token.content in turn["content"]
                    for token in base.specials
                    for turn in messages
                    if turn["content"]
                ):
                    tally["spell a special token"] += 1
                    continue
                assert ours.tokens.tolist() == ids, (file, id_)
                replies = [
                    expected_reply(turn, name, turn is messages[-1]).strip()
                    for turn in (messages[-1:] if len(sides) == 2 else messages)
                    if turn["role"] == "assistant"
                ]
                found = supervised_texts(ours, tokenizer)
                assert all(text.endswith(ending) for text in found)
                assert [text.removesuffix(ending).strip() for text in found] == replies, (file, id_)
                tally["equal"] += 1
                if (mask := twin_mask(reference, name, messages, tools, ids)) is not None:
                    if len(sides) == 2:  # of a pair, only the last reply counts
                        mask[: np.flatnonzero(np.diff(mask.astype(int)) == 1)[-1] + 1] = False
                    assert ours.supervised.tolist() == mask.tolist(), (file, id_)
                    tally["masks equal"] += 1
    print(name, tally)
    assert tally["masks equal"] > 60


@pytest.mark.parametrize("family", ["llama3", "mistral", "smollm2"])
def test_a_long_text_is_cut_and_each_token_is_predicted_once(family, tokenizer_pairs, public_data, tmp_path):
    tokenizer, reference = tokenizer_pairs[family]
    text = (public_data / "datasets/tinyshakespeare.txt").read_text()[: SAMPLE and 50_000]
    (tmp_path / "plays.txt").write_text(text)
    dataset = open_dataset(tmp_path / "plays.txt", DataConfig(max_seq_len=500), tokenizer)
    pieces = [dataset.example(id_).sequences[0] for id_ in dataset.ids]
    assert {len(piece.tokens) for piece in pieces[:-1]} == {500}
    start = [] if family == "smollm2" else [reference.bos_token_id]
    ids = [*start, *reference.encode(text, add_special_tokens=False), tokenizer.eos_id]
    assert pieces[0].tokens[0] == ids[0]
    assert np.concatenate([piece.tokens[piece.supervised] for piece in pieces]).tolist() == ids[1:]
