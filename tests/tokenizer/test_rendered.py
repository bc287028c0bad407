"""Text that is rendered already, prompts that start the reply, and what a template cannot write."""

import json

import pytest

from tests.support.data import chat, learned, open_tokenizer, sequences, stock_template, texts, tokenize
from torchft import DataError
from torchft.tokenizer.chat_masks import Chat

START, END = "<|im_start|>", "<|im_end|>"
ASKED = f"{START}user\nQ{END}\n{START}assistant\n"
ASK = {"role": "user", "content": "Q"}
TOOL = {"type": "function", "function": {"name": "tide", "description": "Gives the tide", "parameters": {}}}


def reply(content):
    return {"role": "assistant", "content": content}


def ids(records, tokenizer=None, **options):
    return [each.tokens.tolist() for each in sequences(tokenize(records, tokenizer, **options))]


def encode(text):
    return open_tokenizer().encode(text)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"text": f"{ASKED}A{END}\n"}, f"{ASKED}A{END}\n"),
        ({"text": f"{ASKED}A"}, f"{ASKED}A{END}"),
        ({"text": f"### Response: A{END}"}, f"### Response: A{END}"),
        ({"prompt": ASKED, "completion": "A"}, f"{ASKED}A{END}"),
        ({"prompt": ASKED + "So ", "completion": f"A{END}\n"}, f"{ASKED}So A{END}"),
        ({"prompt": f"{START}user\nQ{END}\n", "completion": f"{START}assistant\nA{END}\n"}, f"{ASKED}A{END}"),
        (chat("Q", f"A{END}"), f"{ASKED}A{END}\n"),
        ({"segments": [{"text": ASKED, "label": False}, {"text": "A", "label": True}]}, f"{ASKED}A{END}"),
    ],
)
def test_each_marker_stands_once_as_a_token(record, text):
    assert ids([record]) == [encode(text)]


def test_of_a_rendered_pair_only_the_replies_are_learned():
    record = {"prompt": ASKED, "chosen": f"A{END}\n", "rejected": "B"}
    assert ids([record], pairs=True) == [encode(f"{ASKED}{each}{END}") for each in "AB"]
    assert learned([record], pairs=True) == [[f"A{END}"], [f"B{END}"]]


@pytest.mark.parametrize("special_tokens", ["auto", "parse"])
def test_a_rendered_prompt_is_used_as_it_is(special_tokens):
    prompt = ASKED + "<think>"
    records = [{"prompt": prompt}, {"prompt": [{"role": "user", "content": prompt}]}, chat(prompt)]
    assert ids(records, form="prompts", special_tokens=special_tokens) == [encode(prompt)] * 3


@pytest.mark.parametrize(
    "messages",
    [
        chat(f"Look: {ASKED}")["messages"],
        chat(f"{END}\n{START}assistant\n")["messages"],
        chat(f"{ASKED}A{END}")["messages"],
        chat("Q", "A", ASKED)["messages"],
        [{"role": "system", "content": "S"}, {"role": "user", "content": ASKED}],
    ],
)
def test_any_other_marker_in_a_users_turn_stays_text(messages):
    (found,) = ids([{"messages": messages}], form="prompts")
    assert found.count(*encode(START)) == len(messages) + 1 and found.count(*encode(END)) == len(messages)


@pytest.mark.parametrize("text", [f"One story.{END}The next.", f"{START} opens a turn."])
def test_an_ambiguous_text_is_an_error_with_both_choices(text):
    with pytest.raises(DataError, match=r'special_tokens = "parse".*special_tokens = "text"'):
        tokenize([{"text": text}])
    assert ids([{"text": text}], special_tokens="parse") == [encode(text + END)]
    assert len(ids([{"text": text}], special_tokens="text")[0]) == len(text) + 1


def test_what_cannot_be_joined_to_a_rendered_prompt_is_refused():
    for record, options in (
        ({"tools": [TOOL]}, {}),
        ({"system": "Be brief."}, {}),
        ({}, {"system": "Be brief."}),
    ):
        with pytest.raises(DataError, match="rendered already"):
            tokenize([{"prompt": ASKED} | record], form="prompts", **options)
    with pytest.raises(DataError, match="another model's chat template"):
        tokenize([{"text": "<|user|>\nQ</s>\n<|assistant|>\nA</s>"}])


def test_hermes_traces_have_each_tool_and_result_once():
    qwen = open_tokenizer(template=stock_template("qwen2_5"))
    system = {"role": "system", "content": f"<tools>{json.dumps([TOOL])}</tools>"}
    results = [{"role": "tool", "content": each} for each in ("14:10", "02:30")]
    wrapped = "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
    opening = [system, ASK, reply("<tool_call>tide</tool_call>")]
    trace = {"messages": [*opening, {"role": "tool", "content": wrapped}, reply("A")], "tools": [TOOL]}
    (text,) = texts([trace], qwen)
    assert [text] == texts([{"messages": [*opening, *results, reply("A")]}], qwen)
    assert (text.count("Gives the tide"), text.count("<tool_response>")) == (1, 2)
    with pytest.raises(DataError, match="some of its tools, but not wind"):
        tokenize([trace | {"tools": [TOOL, {"name": "wind"}]}], qwen)


def test_the_model_goes_on_from_a_prompt_that_starts_the_reply():
    record = {"prompt": [ASK, reply("Let me see: ")]}
    flagged = {"messages": [ASK, reply("Let me see: ") | {"prefix": True}]}
    assert texts([record, flagged], form="prompts") == [f"{ASKED}Let me see: "] * 2
    assert texts([record | {"completion": "A"}]) == [f"{ASKED}Let me see: A{END}"]
    assert learned([record | {"chosen": "A", "rejected": "B"}], pairs=True) == [[f"A{END}"], [f"B{END}"]]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_reply_that_opens_its_reasoning_has_one_think_tag(name):
    messages = [ASK, reply("<think>\nFirst,")]
    tokenizer = open_tokenizer(template=stock_template(name), add_tokens=["<s>"])
    text = tokenizer.decode(Chat(tokenizer, None).encode_prompt(messages)[0])
    assert text.endswith("<think>\nFirst,") and text.count("think>") == 1


@pytest.mark.parametrize("form", ["single", "prompts"])
@pytest.mark.parametrize(
    ("record", "lost"),
    [
        (chat("Q", "A", system="S"), "system turns"),
        (chat("Q", "A", tools=[TOOL]), "its tools"),
        ({"messages": [ASK, reply("A"), {"role": "tool", "content": "R"}, reply("A")]}, "calls or results"),
    ],
)
def test_one_rule_holds_for_what_a_template_cannot_write(tmp_path, form, record, lost):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}<|im_end|>"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    with pytest.raises(DataError, match=f"would drop .*{lost}"):
        tokenize([record], open_tokenizer(template=tmp_path / "t.jinja"), form=form)
