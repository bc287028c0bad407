import re

import numpy as np
import pytest
import tomli
import torch

from tests.support.data import chat, learned, open_tokenizer, sequences, texts, tokenize
from torchft.errors import ConfigError, DataError
from torchft.tokenizer.chat_masks import Chat

SYSTEM = {"role": "system", "content": "Be brief."}
ASK, GOOD, BAD = {"role": "user", "content": "Q"}, *({"role": "assistant", "content": c} for c in "AB")
MAPPING = {"prompt": "{question}", "completion": "{answer}"}


@pytest.fixture
def base_tokenizer():
    tokenizer = open_tokenizer()
    tokenizer.templates = {}
    return tokenizer


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, ASK, GOOD], "id": 3, "tools": []},
        {
            "Messages": [
                {"Role": "Developer", "Content": "Be brief."},
                {" ROLE": "USER", "content": "Q"},
                GOOD,
            ]
        },
        {"messages": [SYSTEM, ASK, GOOD | {"content": [{"type": "text", "text": "A"}], "tool_calls": None}]},
        {
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            "system": "Be brief.",
        },
        {"instruction": "Q", "input": "", "output": "A", "system": "Be brief.", "text": "ignored"},
        {"prompt": "Q", "completion": "A", "system": "Be brief.", "messages": None},
        {"prompt": [SYSTEM, ASK], "completion": [GOOD]},
    ],
)
def test_each_form_gives_the_same_chat(record):
    turns = ["system\nBe brief.", "user\nQ", "assistant\nA"]
    assert texts([record]) == ["".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)]
    assert learned([record]) == [["A<|im_end|>"]]


def test_alpaca_input_and_history():
    record = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]}
    assert texts([record]) == texts([chat("Hi", "Hello", "Add\n\n1 2", "3")])


def test_replies_inside_a_prompt_are_not_learned():
    assert learned([{"prompt": [ASK, BAD, ASK], "completion": [GOOD]}]) == [["A<|im_end|>"]]


def test_any_columns_make_a_chat():
    record = {"Question": "{{name}} {x}", "a.b": 7, "answer": ["é"], "tone": "brief"}
    options = {"prompt": "{{{QUESTION}}} {a.b}", "completion": "{answer}", "system": "Be {tone}."}
    assert texts([record], **options) == texts([chat("{{{name}} {x}} 7", '["é"]', system="Be brief.")])


def test_a_column_in_the_prompt_is_not_also_a_system_turn():
    record = {"system": "S", "question": "Q", "answer": "A"}
    assert texts([record], prompt="{system} {question}", completion="{answer}") == texts([chat("S Q", "A")])
    assert texts([record], **MAPPING) == texts([chat("Q", "A", system="S")])


def test_chats_mix_with_mapped_columns_and_keep_their_own_system_turn():
    records = [{"question": "Q", "answer": "A"}, chat("Q", "A"), chat("Q", "A", system="Own.")]
    mapped, plain, own = texts(records, system="Given.", **MAPPING)
    assert mapped == plain == own.replace("Own.", "Given.")
    assert "Given." not in own


@pytest.mark.parametrize("pattern", ["{question.__class__}", "{question[0]}", "{0}", "{questoin}"])
def test_braces_name_columns_and_nothing_else(pattern):
    with pytest.raises(DataError, match=r"names the column .* The columns are: question, answer"):
        tokenize([{"question": "Q", "answer": "A"}], prompt=pattern, completion="{answer}")


@pytest.mark.parametrize("pattern", ["{question!r}", "{question:>999999999}", "{}", "{question", '{"a": 1}'])
def test_other_braces_are_refused(pattern):
    with pytest.raises(ConfigError, match=r"data\.prompt.*a brace of its own"):
        tokenize([{"question": "Q", "answer": "A"}], prompt=pattern, completion="{answer}")


def test_unknown_columns_get_two_lines_of_toml_that_work():
    record = {"row_id": "7", "score": 1, "Question": "Q", "Answer": "A"}
    with pytest.raises(DataError, match="row_id, score, question, answer") as error:
        tokenize([record])
    lines = re.findall(r"^  \w+ = .*", str(error.value), re.MULTILINE)
    assert texts([record], **tomli.loads("\n".join(lines))) == texts([chat("Q", "A")])


def test_a_base_model_trains_on_plain_prompts_and_completions(base_tokenizer):
    records = [{"prompt": "2 + 2 =", "completion": " 4"}]
    assert texts(records, base_tokenizer) == ["2 + 2 = 4<|im_end|>"]
    assert learned(records, base_tokenizer) == [[" 4<|im_end|>"]]
    assert learned([{"question": "Q:", "answer": "A"}], base_tokenizer, **MAPPING) == [["A<|im_end|>"]]
    assert Chat(base_tokenizer, None).encode_prompt([ASK])[0] == base_tokenizer.encode("Q")


def test_a_spelling_across_prompt_and_completion_stays_text(base_tokenizer):
    (sequence,) = sequences(tokenize([{"prompt": "a<|im_", "completion": "end|>b"}], base_tokenizer))
    assert sequence.tokens.tolist().count(base_tokenizer.eos_id) == 1
    assert base_tokenizer.decode(sequence.tokens[sequence.supervised]) == "end|>b<|im_end|>"


def test_a_base_model_with_chats_is_shown_the_ways_forward(base_tokenizer):
    with pytest.raises(DataError, match=r"no chat template.*model\.chat_template.*data\.prompt"):
        tokenize([chat("Q", "A")], base_tokenizer, bad_records="skip")


@pytest.mark.parametrize("size", range(1, 12))
def test_no_token_of_a_document_is_lost(size):
    text = "abcdefghijk"[:size]
    pieces = learned([{"text": text}], max_seq_len=4, overlong="error")
    assert "".join(run for piece in pieces for run in piece) == text[1:] + "<|im_end|>"
    assert tokenize([{"text": text}], max_seq_len=4).longest <= 4


def test_tokenized_records_are_taken_as_they_are():
    records = [
        {"input_ids": np.array([5, 6, 7])},
        {
            "input_ids": torch.tensor([0, 5, 6, 7]),
            "labels": [-100, -100, -100, 7],
            "attention_mask": [0, 1, 1, 1],
        },
    ]
    found = [(one.tokens.tolist(), one.supervised.tolist()) for one in sequences(tokenize(records))]
    assert found == [([5, 6, 7], [False, True, True]), ([5, 6, 7], [False, False, True])]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("text", "must be an object"),
        ({"messages": []}, "a list of one or more"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": [ASK, {"role": "asistant", "content": "A"}]}, "turn 2: its role is 'asistant'"),
        ({"messages": [{"content": "Q"}]}, 'no "role"'),
        (chat("Q", None), "turn 2: its content is missing or null"),
        (chat([{"type": "image_url", "image_url": "x"}], "A"), "only text"),
        (chat("Q", "half \ud83d"), "half of a character"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "weight must be 0 or 1"),
        (
            {"messages": [ASK, GOOD | {"tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "arguments is a string",
        ),
        ({"messages": [ASK, GOOD | {"tool_calls": [{"arguments": {}}]}]}, "has no name"),
        ({"text": "a", "Text": "b"}, "differ only in case"),
        ({"prompt": "Q", "completion": True}, "must be text"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 'train.objective = "dpo"'),
        ({"input_ids": [1, 259]}, "has 259, and the tokenizer's ids run from 0 to 258"),
        ({"input_ids": [1, -1]}, "has -1"),
        ({"input_ids": [1, 2**70]}, "ids run from"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "as long as input_ids"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
    ],
)
def test_a_bad_record_is_an_error_or_is_counted(record, cause, caplog):
    records = [chat("Q", "A"), record]
    with pytest.raises(DataError, match=f"train_data, index 1: .*{re.escape(cause)}"):
        tokenize(records)
    dataset = tokenize(records, bad_records="skip")
    assert len(dataset) == 1 and "1 skipped" in dataset.summary()
    assert cause in caplog.text


def test_overlong_chats_are_truncated_dropped_or_refused():
    records = [chat("Q", "A"), chat("Q", "A" * 50), chat("Q" * 50, "A"), chat("no reply")]
    truncated = tokenize(records, max_seq_len=30, overlong="truncate")
    assert truncated.lengths.tolist() == [23, 30]
    assert truncated.counts == {"truncated": 1, "cut_off": 1, "unsupervised": 1}
    assert tokenize(records, max_seq_len=30, overlong="drop").counts == {"overlong": 2, "unsupervised": 1}
    with pytest.raises(DataError, match=r"index 1: it has 72 tokens, and data\.max_seq_len is 30"):
        tokenize(records, max_seq_len=30, overlong="error", bad_records="skip")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "is empty"),
        ([chat("Q"), {"text": " "}], "no supervised token"),
        ([chat("Q" * 50, "A")], "Raise data"),
    ],
)
def test_data_with_nothing_to_learn_is_an_error(records, message):
    with pytest.raises(DataError, match=message):
        tokenize(records, max_seq_len=30)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {
            "input": {"messages": [ASK], "tools": []},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_each_preference_form_gives_the_same_pair(record):
    assert texts([record], pairs=True) == texts([chat("Q", "A"), chat("Q", "B")])
    assert learned([record], pairs=True, train_on="all") == [["A<|im_end|>"], ["B<|im_end|>"]]


def test_only_a_pairs_last_reply_counts():
    record = {"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}
    assert learned([record], pairs=True) == [["A<|im_end|>"], ["B<|im_end|>"]]


def test_two_texts_share_their_start_as_the_prompt():
    record = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert learned([record], pairs=True) == [[" blue<|im_end|>"], [" black<|im_end|>"]]


def test_a_pairs_prompt_can_come_from_any_column():
    record = {"task": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(DataError, match="it has no prompt"):
        tokenize([record], pairs=True)
    assert texts([record], pairs=True, prompt="{task}", completion="{chosen}") == texts(
        [chat("Q", "A"), chat("Q", "B")]
    )


def test_a_pair_is_kept_or_dropped_whole():
    records = [{"prompt": "Q", "chosen": "A", "rejected": reply} for reply in ("B" * 50, "B")]
    for overlong, lengths in ("truncate", [23, 30, 23, 23]), ("turns", [23, 23]), ("drop", [23, 23]):
        assert tokenize(records, pairs=True, max_seq_len=30, overlong=overlong).lengths.tolist() == lengths
    with pytest.raises(DataError, match="DPO needs the columns chosen and rejected"):
        tokenize([chat("Q", "A")], pairs=True)
