"""Other vendors' and trainers' forms and marks, each beside the same data in OpenAI's form."""

import logging
import re

import pytest

from tests.support.data import chat, learned, open_tokenizer, sequences, stock_template, texts, tokenize
from torchft.errors import DataError

END = "<|im_end|>"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "When", "parameters": SCHEMA}
ARGUMENTS = {"port": "Oban"}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, *items):
    return {"role": role, "parts": list(items)}


ASK, ANSWER = turn("user", "Tide?"), turn("assistant", "Noon.")
TOOL_CHAT = {
    "tools": [{"type": "function", "function": TIDE}],
    "messages": [
        turn("system", "Be brief."),
        ASK,
        turn("assistant", "Wait.", tool_calls=[{"function": {"name": "tide", "arguments": ARGUMENTS}}]),
        turn("tool", '{"at": 12}'),
        turn("assistant", "Noon.", reasoning_content="Twelve."),
    ],
}
FORMS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "tide", "description": "When", "input_schema": SCHEMA, "cache_control": {}}],
        "messages": [
            ASK,
            turn(
                "assistant",
                [
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "tide", "input": ARGUMENTS},
                ],
            ),
            turn(
                "user",
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [{"type": "text", "text": '{"at": 12}'}],
                    }
                ],
            ),
            turn(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Twelve.", "signature": "x"},
                    {"type": "text", "text": "Noon."},
                ],
            ),
        ],
    },
    "Gemini": {
        "systemInstruction": parts("system", {"text": "Be brief."}),
        "tools": [{"functionDeclarations": [TIDE]}],
        "contents": [
            parts("user", {"text": "Tide?"}),
            parts("model", {"text": "Wait."}, {"functionCall": {"name": "tide", "args": ARGUMENTS}}),
            parts("user", {"functionResponse": {"name": "tide", "response": {"at": 12}}}),
            parts("model", {"text": "Twelve.", "thought": True}, {"text": "Noon."}),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "When", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            turn("user", [{"text": "Tide?"}]),
            turn(
                "assistant",
                [{"text": "Wait."}, {"toolUse": {"toolUseId": "1", "name": "tide", "input": ARGUMENTS}}],
            ),
            turn(
                "user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 12}}, {"text": ""}]}}]
            ),
            turn(
                "assistant", [{"reasoningContent": {"reasoningText": {"text": "Twelve."}}}, {"text": "Noon."}]
            ),
        ],
    },
    "ms-swift": {
        "tools": [TIDE],
        "messages": [
            turn("system", "Be brief."),
            ASK,
            turn("assistant", "Wait."),
            turn("tool_call", '{"name": "tide", "arguments": {"port": "Oban"}}'),
            turn("tool_response", '{"at": 12}'),
            turn("assistant", "<think>\nTwelve.\n</think>\n\nNoon."),
        ],
    },
    "LLaMA-Factory": {
        "tools": [TIDE],
        "messages": [
            turn("system", [{"type": "text", "value": "Be brief."}], loss_weight=0.0),
            turn("user", [{"type": "text", "value": "Tide?"}], loss_weight=0.0),
            turn(
                "assistant",
                [
                    {"type": "text", "value": "Wait."},
                    {"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
                ],
            ),
            turn("tool", [{"type": "text", "value": '{"at": 12}'}]),
            turn(
                "assistant",
                [{"type": "reasoning", "value": "Twelve."}, {"type": "text", "value": "Noon."}],
                loss_weight=1.0,
            ),
        ],
    },
}


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level(logging.WARNING)


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_with_tools_and_reasoning_in_each_form(form, caplog):
    qwen3 = open_tokenizer(template=stock_template("qwen3"))
    assert texts([FORMS[form]], qwen3) == texts([TOOL_CHAT], qwen3)
    assert learned([FORMS[form]], qwen3) == learned([TOOL_CHAT], qwen3) and not caplog.text


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [turn("User", "Tide?"), turn("Chatbot", "Noon.")]},
        {"query": "Tide?", "response": "Noon."},
        {"conversation": [{"human": "Tide?", "assistant": "Noon."}]},
        {"contents": [{"parts": {"text": "Tide?"}}, parts("model", {"text": "Noon."})]},
        {"input": "Tide?", "output": "Noon."},
        {"input_text": "Tide?", "output_text": "Noon."},
        {"text_input": "Tide?", "output": "Noon."},
        {"messages": [turn("user", [{"type": "text", "content": "Tide?"}]), ANSWER]},
        {"messages": [ASK], "completion": [ANSWER], "label": True},
        {"prompt": "Tide?", "completion": "Noon.", "input": "Tide?"},
    ],
)
def test_a_plain_chat_in_each_form(record, caplog):
    assert texts([record]) == texts([chat("Tide?", "Noon.")]) and not caplog.text


BAD = turn("assistant", "Never.")


@pytest.mark.parametrize(
    ("record", "mapping"),
    [
        ({"messages": [ASK, ANSWER], "rejected_response": "Never."}, {}),
        ({"messages": str([ASK, ANSWER]), "rejected_response": "Never."}, {}),
        ({"messages": [ASK, ANSWER], "chosen": "Noon.", "rejected": "Never."}, {}),
        ({"messages": [ASK, ANSWER], "rejected_messages": [ASK, BAD]}, {}),
        ({"query": "Tide?", "response": "Noon.", "rejected_response": "Never."}, {}),
        ({"chosen_messages": [ASK, ANSWER], "rejected_messages": [ASK, BAD]}, {}),
        ({"prompt": "Tide?", "chosen": str([ASK, ANSWER]), "rejected": str([ASK, BAD])}, {}),
        (
            {
                "contents": [ASK],
                "completions": [{"score": 0, "completion": BAD}, {"score": 1, "completion": ANSWER}],
            },
            {},
        ),
        (
            {
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "candidates": [
                            {"content": [{"text": "Never."}], "preferenceLabel": "non-preferred"},
                            {"content": [{"text": "Noon."}], "preferenceLabel": "preferred"},
                        ],
                    },
                ]
            },
            {},
        ),
        (
            {"q": "Tide", "a": "Noon.", "b": "Never"},
            {"prompt": "{q}?", "completion": "{a}", "rejected": "{b}."},
        ),
    ],
)
def test_a_pair_in_each_form(record, mapping, caplog):
    expected = texts([{"prompt": "Tide?", "chosen": "Noon.", "rejected": "Never."}], pairs=True)
    assert texts([record], pairs=True, **mapping) == expected and not caplog.text


def test_a_pairs_prompt_has_all_that_a_chats_has():
    fields = {"system": "Be brief.", "instruction": "Tide?", "input": "Oban", "history": [["Hi", "Ahoy"]]}
    pair = [fields | {"chosen": "Noon.", "rejected": "Never."}]
    assert texts(pair, pairs=True) == texts([fields | {"output": reply} for reply in ("Noon.", "Never.")])
    assert learned(pair, pairs=True) == [[f"Noon.{END}"], [f"Never.{END}"]]
    with pytest.raises(DataError, match="no prompt among its columns"):
        tokenize([{"task": "Add 2 and 2", "chosen": "It is 4.", "rejected": "It is 5."}], pairs=True)


@pytest.mark.parametrize("mark", [{"loss": False}, {"masked": True}, {"loss_scale": 0}, {"weight": 0}])
def test_each_mark_on_a_turn(mark):
    record = {"messages": [turn("user", "SECRET", **mark), BAD | mark, ASK, ANSWER]}
    assert learned([record]) == [[f"Noon.{END}"]]
    everything = "".join(learned([record], train_on="all")[0])
    assert "Tide?" in everything and "SECRET" not in everything and "Never" not in everything


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            {
                "content": "Good BAD fine",
                "train_detail": [{"begin_offset": 5, "end_offset": 7, "train": False}],
            },
            ["Good", f" fine{END}"],
        ),
        (
            {"content": "Good BAD", "train_detail": [{"begin_offset": 0, "end_offset": 3, "train": True}]},
            ["Good", END],
        ),
        ({"content": [{"text": "a a"}, {"text": " a", "weight": 0}, {"text": "!"}]}, ["a a", f"!{END}"]),
        ({"content": [{"text": "BAD "}, {"text": "good", "train": True}], "train": False}, [" good"]),
    ],
)
def test_marks_within_a_turn(reply, expected):
    assert learned([{"messages": [ASK, {"role": "assistant", **reply}]}]) == [expected]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_segments_are_text_with_labels(train_on):
    segments = [{"label": False, "text": "Tide? "}, {"label": True, "text": "Noon."}]
    assert learned([{"segments": segments}], train_on=train_on) == [[f"Noon.{END}"]]


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "loss_mask"])
def test_each_token_mask(key):
    (sequence,) = sequences(
        tokenize([{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, -100], key: [0, 0, 1, 1]}])
    )
    assert sequence.supervised.tolist() == [False, False, True, False]


def test_unread_keys_are_named_once_with_their_counts_also_from_the_cache(caplog):
    reply = turn("assistant", [{"type": "text", "text": "Noon.", "tone": "dry"}], mood="calm")
    records = [
        {"messages": [ASK, reply, ASK, reply], "id": 1, "port": "Oban", "empty": ""},
        chat("a", "b", port="c"),
    ]
    for _ in range(2):
        caplog.clear()
        tokenize(records)
        (warning,) = caplog.messages
        named = set(warning.removeprefix("train_data: nothing reads ").split(", "))
        assert named == {
            "the column port (2 of 2 records)",
            "the key mood of a turn (1 of 2 records)",
            "the key tone of a part (1 of 2 records)",
        }


def test_a_mapped_column_that_is_always_empty_is_an_error():
    mapping = {"prompt": "{question} {hint}", "completion": "{answer}"}
    rows = [{"question": "Q", "hint": hint, "answer": "A"} for hint in ("", " ", "H")]
    assert len(tokenize(rows, **mapping)) == 3
    with pytest.raises(DataError, match="the column hint is empty in every record"):
        tokenize(rows[:2], **mapping)


@pytest.mark.parametrize(
    "record",
    [
        {"fname": "a", "frage": "Wie spät?", "antwort": "Zwölf."},
        {"instruction": "Sum up", "context": "A long story", "response": "Short"},
        {"question": "Which?", "choices": ["a", "b"], "answer": "a"},
        {"question": "Which?", "a": "cat", "b": "dog", "answer": "b"},
        {"user": "u123", "response": "Thank you."},
    ],
)
def test_no_mapping_is_advised_where_it_could_be_wrong(record):
    with pytest.raises(DataError, match="name your columns") as error:
        tokenize([record])
    assert "{" not in str(error.value)


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        ("prompt,completion\n,a\n ,b\n", "prompt"),
        ("prompt,completion\na,\nb,\n", "completion"),
        ("instruction,input,output\n,,a\n", "instruction"),
    ],
)
def test_a_known_column_that_is_always_empty_is_an_error(tmp_path, rows, column):
    (file := tmp_path / "rows.csv").write_text(rows)
    with pytest.raises(DataError, match=f"the column {column} is empty in every record"):
        tokenize(file)


def test_a_table_may_mix_forms(tmp_path, caplog):
    rows = "prompt,completion,instruction,input,output,text\np,c,,,,\n,,,i,o,\n,,,,,Some text\n"
    (file := tmp_path / "rows.csv").write_text(rows)
    assert texts(file) == texts([chat("p", "c"), chat("i", "o"), {"text": "Some text"}]) and not caplog.text


def test_an_input_that_the_prompt_may_hold_by_chance_is_reported(caplog):
    tokenize([{"prompt": "Is it 1 or 2?", "input": "1", "completion": "One."}])
    assert "nothing reads the column input" in caplog.text


def test_a_verdict_may_be_a_float():
    records = [chat("Tide?", "Never.", kto_tag=0.0), chat("Tide?", "Noon.", kto_tag=1.0)]
    assert learned(records) == [[f"Noon.{END}"]]


def test_a_reply_that_is_the_whole_conversation_does_not_repeat_the_prompt():
    record = {"q": "Tide?", "good": [ASK, ANSWER], "bad": [ASK, BAD]}
    mapping = {"prompt": "{q}", "completion": "{good}"}
    expected = texts([chat("Tide?", "Noon."), chat("Tide?", "Never.")])
    assert texts([record], **mapping) == expected[:1]
    assert texts([record], pairs=True, rejected="{bad}", **mapping) == expected
    longer = {"prompt": [ASK, BAD, ASK], "completion": [ASK, BAD, ASK, ANSWER]}
    assert learned([longer]) == [[f"Noon.{END}"]]


def test_a_prompt_that_a_pairs_conversations_lack_is_reported(caplog):
    tokenize([{"prompt": "At Oban.", "chosen": [ASK, ANSWER], "rejected": [ASK, BAD]}], pairs=True)
    assert "nothing reads the column prompt" in caplog.text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"context": [ASK], "chosen": "It is noon.", "rejected": "It is never."}, "no prompt"),
        ({"問題": "何時ですか", "chosen": "It is noon.", "rejected": "It is never."}, "no prompt"),
        ({"messages": [ASK, {"candidates": [{"content": "a"}, {"content": "b"}]}]}, "preferenceLabel"),
        ({"messages": [ASK, {"candidates": ["a", "b"]}]}, "DPO needs"),
        ({"contents": [ASK], "completions": [{"score": [1]}, {"score": 0}]}, "DPO needs"),
    ],
)
def test_a_pair_is_not_guessed(record, cause):
    with pytest.raises(DataError, match=cause):
        tokenize([record], pairs=True)


def test_marks_on_reasoning_calls_and_exchanges():
    qwen3 = open_tokenizer(template=stock_template("qwen3"))
    thoughts = [{"type": "text", "text": "BAD", "train": False}, {"type": "text", "text": " Twelve."}]
    record = {"messages": [ASK, ANSWER | {"reasoning_content": thoughts}]}
    assert learned([record], qwen3) == [["<think>", f" Twelve.\n</think>\n\nNoon.{END}"]]
    exchanges = [{"human": "a", "assistant": "BAD", "loss": False}, {"human": "b", "assistant": "Noon."}]
    assert learned([{"conversation": exchanges}]) == [[f"Noon.{END}"]]
    call = {"function": {"name": "tide"}, "weight": 0}
    with pytest.raises(DataError, match="mark the whole turn"):
        tokenize([{"messages": [ASK, turn("assistant", "", tool_calls=[call])]}], qwen3)


def test_names_arguments_and_keys_of_results_that_are_lost_are_reported(caplog):
    result = turn("user", [{"type": "tool_result", "content": "No such port", "is_error": True}])
    arguments = {"enable_thinking": True, "enable_thinkng": False}
    record = {"messages": [ASK | {"name": "Morag"}, TOOL_CHAT["messages"][2], result, ANSWER]}
    tokenize([record | {"chat_template_kwargs": arguments}], open_tokenizer(template=stock_template("qwen3")))
    assert set(re.findall(r"the key (\w+)", caplog.text)) == {"name", "is_error", "enable_thinkng"}
