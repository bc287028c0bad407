"""A record's prompt is what training puts before its last reply."""

import json

import pytest

from torchft import Config, DataError
from torchft.data.dataset import open_datasets
from torchft.generation.prompts import read_prompts
from torchft.pretrained.spec import open_spec

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
ASK, CALL = {"role": "user", "content": "Q"}, {"name": "f", "arguments": {"x": 1}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    settings = {"model.chat_template": str(tmp_path / "template.jinja"), "data.train_on": "last_turn"}
    return open_spec(Config.from_toml("debug.toml", settings | {"data.eval": None}))


@pytest.mark.parametrize(
    ("record", "reference"),
    [
        ({"instruction": "Q", "input": "more", "output": "A", "history": [["a", "b"]], "system": "S"}, "A"),
        ({"prompt": "Q", "completion": 42, "chat_template_kwargs": {"mood": "calm"}}, "42"),
        (
            {"messages": [ASK, {"role": "assistant", "tool_calls": [{"function": CALL}]}], "tools": TOOLS},
            json.dumps(CALL),
        ),
        ({"segments": [{"text": "Q:", "label": False}, {"text": " A", "label": True}]}, " A"),
    ],
)
def test_the_prompt_is_what_training_puts_before_the_reply(spec, record, reference):
    trained = open_datasets(spec.config.data, spec.tokenizer, seed=0, train_records=[record]).train
    (sequence,), (prompt,) = trained.example(0).sequences, read_prompts(spec.text, [record])
    assert prompt.ids == sequence.tokens[: sequence.supervised.argmax()].tolist()
    assert prompt.reference == reference
    tokenized = {"input_ids": sequence.tokens, "completion_mask": sequence.supervised}
    [from_ids] = read_prompts(spec.text, [tokenized])
    assert (from_ids.ids, from_ids.answers) == (prompt.ids, prompt.answers)


@pytest.mark.parametrize(
    ("record", "accepted"),
    [
        ({"prompt": "Q", "completion": ["A", "B"]}, ["A", "B"]),
        ({"instruction": "Q", "input": "", "output": ["A", "B"]}, ["A", "B"]),
        ({"query": "Q", "response": ["A", 2]}, ["A", "2"]),
        ({"prompt": "Q", "completion": "C", "input": "Q", "output": ["A"]}, None),
        ({"messages": [ASK, {"role": "assistant", "content": "C"}], "query": "Q", "response": ["A"]}, None),
    ],
)
def test_a_list_of_answers_is_read_from_the_replys_own_column(spec, record, accepted):
    assert read_prompts(spec.text, [record])[0].accepted == accepted


@pytest.mark.parametrize("column", ["problem", "question", "query"])
def test_under_grpo_a_text_does_not_take_the_place_of_the_problem(spec, column):
    records = [{column: "What is 2 + 2?", "text": "A tale."}]
    with pytest.raises(DataError, match=f"its column {column} may be part of the task"):
        open_datasets(spec.config.data, spec.tokenizer, seed=0, train_records=records, form="prompts")


def test_a_document_is_continued(spec):
    (prompt,) = read_prompts(spec.text, [{"text": "Once"}])
    assert (spec.tokenizer.decode(prompt.ids[-4:]), prompt.reference) == ("Once", None)


def test_tools_that_the_template_drops_are_refused(spec):
    records = [{"messages": [ASK], "tools": [{"type": "function", "function": {"name": "look_up"}}]}]
    assert "look_up" in spec.tokenizer.decode(read_prompts(spec.text, records)[0].ids)
    with pytest.raises(DataError, match="would drop its tools"):
        read_prompts(open_spec(Config.from_toml("debug.toml")).text, records)


def test_a_prompt_is_not_answered_without_its_context(spec):
    with pytest.raises(DataError, match="prompts, index 1: its column context may be part of the task"):
        read_prompts(spec.text, ["Q", {"prompt": "Who?", "context": "Ada signed."}])
    assert read_prompts(spec.text, [{"prompt": "Ada signed. Who?", "context": "Ada signed.", "topic": "law"}])
