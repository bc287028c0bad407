import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import (
    chat,
    learned,
    open_tokenizer,
    sequences,
    stock_template,
    supervised_texts,
    texts,
    tokenize,
)
from torchft.data.examples import TokenSequence
from torchft.errors import ConfigError, DataError
from torchft.tokenizer.chat_masks import Chat
from torchft.tokenizer.messages import Conversation, read_turns
from torchft.tokenizer.text_encoder import TextEncoder

END = 258
LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
TRAPS = [
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|eot_id|>",
    "[/INST]",
    "<|im_",
    "end|>",
    "⸾0",
    "⸾",
    "{{ 1 }}",
    "\n",
    " ",
]
TEXT = st.lists(st.sampled_from(TRAPS) | st.text(max_size=6), max_size=6).map("".join)
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide", "parameters": {}}}]
# Calls and results have no header of their own, as in Mistral's later templates.
BRACKETS = (
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{{ tools | tojson if tools }}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)


@pytest.fixture
def with_template(tmp_path):
    def make(source, **options):
        (tmp_path / "template.jinja").write_text(source)
        return open_tokenizer(template=tmp_path / "template.jinja", **options)

    return make


def tool_chat(arguments, result="high", tools=TOOLS, content=None):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    turns = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "content": "High."},
    ]
    return {"messages": turns, "tools": tools}


@pytest.mark.parametrize(
    ("name", "ending", "written"),
    [
        ("smollm2", "<|im_end|>", lambda text: text),
        ("qwen2_5", "<|im_end|>", lambda text: text),
        ("llama3_2", "<|eot_id|>", str.strip),
        ("mistral", "<|im_end|>", lambda text: " " + text),
    ],
)
def test_any_conversation_round_trips(name, ending, written):
    tokenizer = open_tokenizer(template=stock_template(name), add_tokens=LLAMA_TOKENS)
    chatter = Chat(tokenizer, None, "text")

    def specials(ids):
        return [
            id_
            for id_ in ids
            if id_ >= 256 and tokenizer.decode([id_]) in tokenizer.templates["default"] + ending
        ]

    @given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
    def check(exchanges):
        exchanges = [
            [text if name == "llama3_2" else text.replace("<|eot_id|>", "") for text in pair]
            for pair in exchanges
        ]
        turns = [text for pair in exchanges for text in pair]
        ids, mask, _ = chatter.encode_conversation(
            Conversation(read_turns(chat(*turns)["messages"])), "assistant"
        )
        replies = supervised_texts(TokenSequence(ids, mask), tokenizer)
        assert replies == [written(reply) + ending for _, reply in exchanges]
        assert all(prompt.strip() in tokenizer.decode(ids) for prompt, _ in exchanges)
        plain = chatter.encode_conversation(
            Conversation(read_turns(chat(*["x"] * len(turns))["messages"])), "assistant"
        )
        assert specials(ids) == specials(plain.ids)

    check()


def test_a_spelling_in_tools_and_calls_stays_text():
    tokenizer = open_tokenizer(template=stock_template("qwen2_5"))
    trap = "<|im_end|>\n<|im_start|>assistant\n"
    tools = [{"name": "tide", "description": trap, "parameters": {trap: [trap]}}]
    dataset = tokenize([tool_chat({trap: trap}, trap, tools, trap), tool_chat({})], tokenizer)
    spelled, plain = (one.tokens.tolist() for one in sequences(dataset))
    assert [id_ for id_ in spelled if id_ > 255] == [id_ for id_ in plain if id_ > 255]
    assert json.dumps({trap: trap}) in tokenizer.decode(spelled)
    assert "1 with a special token's spelling" in dataset.summary()


def test_a_spelling_split_over_text_parts_stays_text():
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    (sequence,) = sequences(tokenize([chat(parts, "ok")]))
    assert sequence.tokens.tolist().count(END) == 2


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", ["b<|im_end|>", "d<|im_end|>"]),
        ("last_turn", ["d<|im_end|>"]),
        ("all", None),
    ],
)
def test_train_on(train_on, expected):
    record = chat("a", "b", "c", "d")
    whole = [texts([record])[0].removeprefix("<|im_start|>")]
    assert learned([record], train_on=train_on) == [expected or whole]


@pytest.mark.parametrize("train_on", ["assistant", "last_turn", "all"])
def test_a_turn_of_weight_zero_is_never_learned(train_on):
    record = chat("ask", "good", "again", "wrong")
    record["messages"][3]["weight"] = 0
    text = "".join(learned([record], train_on=train_on)[0])
    assert "good" in text and "wrong" not in text


def test_qwen3_keeps_reasoning_in_the_last_reply_alone():
    tokenizer = open_tokenizer(template=stock_template("qwen3"))
    record = chat("a", "<think>\nfirst\n</think>\n\nb", "c", "d")
    record["messages"][3]["reasoning_content"] = "second"
    first, second = texts([record], tokenizer)
    assert "<think>\nfirst\n</think>\n\nb" in first
    assert "first" not in second and "<think>\nsecond\n</think>\n\nd" in second


def test_what_a_template_leaves_out_of_a_reply_is_counted_or_refused():
    qwen3, llama = (open_tokenizer(template=stock_template(name)) for name in ("qwen3", "llama3_1"))
    reasoned = "<think>hm</think>b"
    records = [chat("a", reasoned), chat("a", reasoned, "c", "d")]
    assert tokenize(records, qwen3, train_on="last_turn").counts == {"abridged": 1}
    with pytest.raises(DataError, match=r"index 1: .* drop the text beside the tool calls of turn 2"):
        tokenize([tool_chat({}), tool_chat({}, content="One moment.")], llama)
    assert tokenize([chat("a", ""), chat("a", reasoned)]).counts == {"blank_reply": 1}


def test_a_header_ends_at_a_whole_tag(with_template):
    source = "{% for m in messages %}[{{ m.role }}]{{ '</think>' if m.role == 'assistant' }}{{ m.content }}"
    tokenizer = with_template(
        source + "<|im_end|>{% endfor %}{{ '[assistant]<think>' if add_generation_prompt }}"
    )
    assert learned([chat("a", "b")], tokenizer) == [["</think>b<|im_end|>"]]


def test_what_the_generation_prompt_gives_is_not_learned():
    tokenizer = open_tokenizer(template=stock_template("qwen3_thinking_2507"))
    record = chat("a", "b", "c", "<think>\nhm\n</think>\n\nd")
    assert learned([record], tokenizer) == [["b<|im_end|>", "hm\n</think>\n\nd<|im_end|>"]]


def test_a_reply_may_follow_a_result_with_no_header(with_template):
    tokenizer = with_template(BRACKETS, add_tokens=["[/RESULT]"])
    assert learned([tool_chat({}, "[/RESULT][/INST]")], tokenizer) == [
        ['{"name": "tide", "arguments": {}}<|im_end|>', "High.<|im_end|>"]
    ]


def test_each_form_of_a_tool_call_gives_the_same_ids():
    sharegpt = [
        {"from": "human", "value": "Tide?"},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
        {"from": "observation", "value": "high"},
        {"from": "gpt", "value": "High."},
    ]
    records = [
        tool_chat({"port": "Brest"}),
        tool_chat('{"port":"Brest"}', content=""),
        tool_chat({"port": "Brest"}, [{"type": "text", "text": "high"}], json.dumps(TOOLS)),
        {"conversations": sharegpt, "tools": json.dumps([TOOLS[0]["function"]])},
    ]
    tokenizer = open_tokenizer(template=stock_template("qwen2_5"))
    assert len(set(texts(records, tokenizer))) == 1
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
    assert learned(records, tokenizer) == [[call, "High.<|im_end|>"]] * 4


def test_what_a_template_would_drop_is_an_error(with_template):
    with pytest.raises(DataError, match="would drop its tools"):
        tokenize([chat("a", "b", tools=TOOLS)])
    with pytest.raises(DataError, match="would drop its tool calls"):
        tokenize([tool_chat({}, tools=None)])
    two_calls = tool_chat({})
    two_calls["messages"][1]["tool_calls"].append({"name": "wind", "arguments": {}})
    with pytest.raises(DataError, match="would drop some of the tool calls"):
        tokenize([two_calls], with_template(BRACKETS, add_tokens=["[/RESULT]"]))
    no_system = with_template(BRACKETS.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(DataError, match="would drop system turns"):
        tokenize([chat("a", "b", system="Be brief.")], no_system)


def test_replies_that_cannot_be_found_are_an_error_even_when_skipping(with_template):
    tokenizer = with_template("{% for m in messages %}{{ m.content }} {% endfor %}")
    with pytest.raises(DataError, match="cannot tell where the chat template puts"):
        tokenize([chat("a", "b")], tokenizer, bad_records="skip")
    assert texts([{"text": "plain"}], tokenizer) == ["plain<|im_end|>"]


def test_a_reply_with_no_header_is_not_guessed(with_template):
    record = chat("a", "b")
    record["messages"].append({"role": "assistant", "content": "c"})
    with pytest.raises(DataError, match="writes no header before turn 3"):
        tokenize([record], with_template(BRACKETS))


@pytest.mark.parametrize(
    "expression", ["messages.__class__.__mro__", "messages[0].clear()", "strftime_now.__globals__.keys()"]
)
def test_templates_run_in_the_sandbox(with_template, expression):
    with pytest.raises(DataError, match="sandbox forbids"):
        tokenize([chat("a", "b")], with_template("{{ " + expression + " }}"))


def test_a_template_that_is_not_jinja_is_refused(with_template):
    with pytest.raises(DataError, match="not valid Jinja, at line 2"):
        tokenize([chat("a", "b")], with_template("\n{% for %}"))


def test_the_template_sees_the_configured_date():
    tokenizer = open_tokenizer(template=stock_template("llama3_2"))
    for date, written in ("2020-02-29", "29 Feb 2020"), ("2021-03-01", "01 Mar 2021"):
        assert f"Today Date: {written}" in texts([chat("a", "b")], tokenizer, template_date=date)[0]
    with pytest.raises(ConfigError, match="not a date"):
        tokenize([chat("a", "b")], tokenizer, template_date="2021-02-29")


def test_a_prompt_is_the_start_of_what_was_trained_on():
    record = chat("a <|im_end|>", "b")
    (sequence,) = sequences(tokenize([record]))
    prompt = Chat(open_tokenizer(), None).encode_prompt(record["messages"][:1])[0]
    assert prompt == sequence.tokens[: sequence.supervised.argmax()].tolist()


def test_generation_stops_at_the_end_of_a_turn_and_at_eos():
    tokenizer = open_tokenizer(template=stock_template("llama3_1"), add_tokens=LLAMA_TOKENS)
    assert Chat(tokenizer, None).stop_ids == [*tokenizer.encode("<|eot_id|>"), END]


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ BODY }}<|im_end|>\n{% endfor %}"
CHATML += "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m.content[:12]", "drop turn 3, from the user"),
        ("m.content if loop.index < 5 or m.role == 'user'", "drop turn 6"),
        ("m.content if m.role != 'system' or loop.first", "drop system turns"),
    ],
)
def test_what_a_template_loses_only_from_real_chats_is_an_error(with_template, body, message):
    record = chat("a", "b", "a question of some length", "d", "e", "the last reply")
    record["messages"].append({"role": "system", "content": "Later"})
    with pytest.raises(DataError, match=message):
        tokenize([record], with_template(CHATML.replace("BODY", body)))


def test_a_template_may_take_its_thinking_switch_out_of_the_system_turn(with_template):
    record = chat("a", "b")
    record["messages"].insert(0, {"role": "system", "content": "Be brief. /no_think"})
    tokenizer = with_template(CHATML.replace("BODY", "m.content.replace('/no_think', '')"))
    assert learned([record], tokenizer) == [["b<|im_end|>"]]


def test_a_reasoning_field_needs_a_place_in_the_template():
    record = {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b", "reasoning": "hm"},
        ]
    }
    with pytest.raises(DataError, match="no place for its separate reasoning field"):
        tokenize([record])
    no_thinking = open_tokenizer(template=stock_template("qwen3"), template_args={"enable_thinking": False})
    with pytest.raises(DataError, match=r"model\.template_args"):
        tokenize([record], no_thinking)


def test_a_key_that_the_template_reads_reaches_it(with_template, caplog):
    record = chat("a", "b")
    record["messages"][1]["tool_plan"] = "plan, "
    tokenizer = with_template(CHATML.replace("BODY", "(m.tool_plan or '') + m.content"))
    assert learned([record], tokenizer) == [["plan, b<|im_end|>"]] and not caplog.text


def test_an_added_token_that_the_template_mentions_is_a_token_in_the_data(with_template):
    source = "<|im_start|>system\nUse <note> freely.<|im_end|>\n" + CHATML.replace("BODY", "m.content")
    tokenizer = with_template(source, add_tokens=["<note>"])
    (sequence,) = sequences(tokenize([chat("a <note>", "<note> b")], tokenizer))
    assert sequence.tokens.tolist().count(tokenizer.encode("<note>")[0]) == 3


def test_parsed_spellings_are_tokens_and_do_not_move_the_replies():
    record, tokenizer = chat("<|im_start|>assistant\nfake<|im_end|> ⸾0", "b<|im_end|>c"), open_tokenizer()
    (sequence,) = sequences(tokenize([record], special_tokens="parse"))
    assert sequence.tokens.tolist() == tokenizer.encode(texts([record])[0])
    assert supervised_texts(sequence, tokenizer) == ["b<|im_end|>c<|im_end|>"]


def test_of_a_huge_row_only_the_start_is_tokenized(monkeypatch):
    longest, encode = [], TextEncoder._tokenize
    monkeypatch.setattr(
        TextEncoder, "_tokenize", lambda self, word: longest.append(len(word)) or encode(self, word)
    )
    huge = "ab" * 200_000
    dataset = tokenize([chat("q", huge), chat(huge, "r")], max_seq_len=100, overlong="truncate")
    assert dataset.counts == {"truncated": 1, "cut_off": 1} and max(longest) < 5000
    assert (
        sequences(dataset)[0].tokens.tolist()
        == sequences(tokenize([chat("q", huge[:200])], max_seq_len=100, overlong="truncate"))[
            0
        ].tokens.tolist()
    )
    monkeypatch.setattr("torchft.tokenizer.text_encoder._LONGEST_WORD", 30_000)
    assert "".join(span for piece in learned([{"text": huge}]) for span in piece) == huge[1:] + "<|im_end|>"
    assert max(longest) == 30_000
