"""Every stock text template that TRL ships, on five kinds of chat: each is right, or refused with its cause.

Run with -s to see the counts.
"""

import os
import re
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

import pytest
import tokenizers

from tests.support.data import BYTE_TOKENIZER, stock_template, supervised_texts
from torchft.config.sections import ModelConfig
from torchft.data.examples import TokenSequence
from torchft.errors import DataError
from torchft.tokenizer.chat_masks import Chat
from torchft.tokenizer.messages import Conversation, read_turns
from torchft.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

# The others are TRL's own rewritings, or need a list of parts with images.
NAMES = sorted(
    file.stem
    for file in stock_template("").parent.glob("*.jinja")
    if not re.search("_training|^idefics|^llava|^smolvlm$", file.stem)
)
DROP_REASONING = ["qwen3", "qwen3_6", "glm4moe", "gptoss", "deepseekv3", "gemma4"]
CONTROL = re.compile(
    r"<\|[^<>\s]+>|<\uff5c[^<>]+>|<\w+\|>|</?(?:think|s|assistant|user)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}]"
)
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "OFFERED", "parameters": SCHEMA}}]
THINKING = {"enable_thinking": True, "thinking": True}
# Many templates have no tools, or no field for reasoning.
LEAST_RIGHT = {"plain": 1, "system": 0.98, "multi-turn": 1, "reasoning": 0.9, "tool": 0.69}
LEAST_RIGHT |= {"reasoning field": 0.48, "last call": 0.69, "parallel calls": 0.66, "trailing turn": 0.98}
LEAST_RIGHT |= {"later system": 0.8}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "tides", "arguments": {"port": f"LEARNPORT{number}"}},
    }


def result(number):
    return {
        "role": "tool",
        "name": "tides",
        "tool_call_id": f"call0000{number}",
        "content": f"GIVENRESULT{number}",
    }


CHATS = {
    "plain": [user("GIVEN one?"), reply("LEARN one.")],
    "system": [{"role": "system", "content": "GIVENRULES here."}, user("GIVEN one?"), reply("LEARN one.")],
    "multi-turn": [
        user("GIVENA?"),
        reply("LEARNA."),
        user("GIVENB?"),
        reply("LEARNB."),
        user("GIVENC?"),
        reply("LEARNC."),
    ],
    "reasoning": [user("GIVEN one?"), reply("<think>\nLEARNTHOUGHT hm.\n</think>\n\nLEARNANSWER.")],
    "tool": [user("GIVENASK?"), reply("", tool_calls=[call(1)]), result(1), reply("LEARNANSWER.")],
}
MORE_CHATS = {
    "reasoning field": [user("GIVEN one?"), reply("LEARNANSWER.", reasoning_content="LEARNTHOUGHT hm.")],
    "last call": CHATS["tool"][:2],
    "parallel calls": [
        user("GIVENASK?"),
        reply("", tool_calls=[call(1), call(2)]),
        result(1),
        result(2),
        reply("LEARNANSWER."),
    ],
    "trailing turn": [*CHATS["system"], user("And then?")],
    "later system": [*CHATS["plain"], {"role": "system", "content": "GIVENRULES."}, *CHATS["multi-turn"][:2]],
}


@cache
def open_template(name, thinking):
    """Ours and transformers', on a tokenizer of bytes that has the template's control tokens."""
    from transformers import PreTrainedTokenizerFast

    source = stock_template(name).read_text()
    backend = tokenizers.Tokenizer.from_file(str(BYTE_TOKENIZER / "tokenizer.json"))
    backend.add_tokens(sorted({"<s>", *CONTROL.findall(source)}))
    named, arguments = {"bos_token": "<s>", "eos_token": "<|im_end|>"}, THINKING if thinking else {}
    model = ModelConfig(source="x", template_args=arguments)
    tokenizer = Tokenizer(backend, named, {"default": source}, [], model, Path("tokenizer.json"))
    reference = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **named)
    return tokenizer, Chat(tokenizer, None), partial(reference.apply_chat_template, **arguments)


def outcome(name, messages, thinking=False):
    """The word right, or the cause of the refusal."""
    tokenizer, chat, apply_chat_template = open_template(name, thinking)
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    try:
        ids, mask, notes = chat.encode_conversation(Conversation(read_turns(messages), tools), "assistant")
    except DataError as error:
        return str(error).partition(":")[0].partition(". ")[0]

    text, spans = tokenizer.decode(ids), supervised_texts(TokenSequence(ids, mask), tokenizer)
    words = re.findall(r"(?:LEARN|GIVEN|OFFERED)\w*", str([messages, tools]))
    assert [word for word in words if word not in text] == [], text
    assert [word for word in words if (word in "".join(spans)) != word.startswith("LEARN")] == [], spans
    assert len(spans) == sum(message["role"] == "assistant" for message in messages), spans
    # Each ends in a control token, and the chat's end in one that generation stops at.
    assert all(re.search(f"({CONTROL.pattern})$", span) for span in spans), spans
    assert ids[mask.rindex(1)] in chat.stop_ids or messages[-1]["role"] != "assistant", spans

    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    prompt = apply_chat_template(messages[:last], tools, add_generation_prompt=True, tokenize=False)
    assert text.startswith(prompt + spans[-1]), (prompt, text)
    given = Conversation(read_turns(messages[:last]), tools)
    assert tokenizer.decode(chat.encode_prompt(given)[0]) == prompt
    whole = apply_chat_template(messages, tools, tokenize=False)
    if whole.startswith(prompt) and all(word in whole for word in words):
        expected = apply_chat_template(messages, tools)["input_ids"]
        # GLM ends a reply with the next turn's header, which the last one has to be given.
        assert ids.tolist()[: len(expected)] == expected and "rebuilt" not in notes, text
        assert len(ids) - len(expected) <= name.startswith("glm"), text
    return "right"


@pytest.mark.parametrize("kind", CHATS | MORE_CHATS)
def test_each_template_is_right_or_refuses_with_its_cause(kind):
    messages, names = (CHATS | MORE_CHATS)[kind], defaultdict(list)
    for name in NAMES:
        cause = outcome(name, messages)
        if "turns reasoning off" in cause:
            cause += f"; with it on, {outcome(name, messages, thinking=True)}"
        names[cause].append(name)
    print(f"\n{kind}: {len(names['right'])} of {len(NAMES)} right")
    for cause in names.keys() - {"right"}:
        print(f"  {len(names[cause])}, {cause}: {' '.join(names[cause])}")
        assert re.search("would drop|reasoning|refuses this conversation", cause)
    assert len(names["right"]) >= LEAST_RIGHT[kind] * len(NAMES)


@pytest.mark.parametrize("in_field", [False, True])
def test_each_reply_of_a_reasoning_chat_is_learned_after_its_own_prompt(in_field):
    def reasoned(letter, text, **more):
        if in_field:
            return reply(text, reasoning_content=f"THOUGHT{letter}", **more)
        return reply(f"<think>\nTHOUGHT{letter}\n</think>\n\n{text}", **more)

    plain = [
        user("A?"),
        reasoned("A", "ONE."),
        user("B?"),
        reasoned("B", "TWO."),
        user("C?"),
        reasoned("C", "END."),
    ]
    with_call = [user("A?"), reasoned("A", "", tool_calls=[call(1)]), result(1), *plain[3:]]
    for messages, tools in (plain, None), (with_call, TOOLS):
        counts = Counter()
        for name in NAMES if os.environ.get("TORCHFT_TEST_ALL_FAMILIES") else DROP_REASONING:
            tokenizer, chat, _ = open_template(name, True)
            try:
                branches = chat.encode_branches(Conversation(read_turns(messages), tools), "assistant")
            except DataError:
                counts["refused"] += 1
                continue
            counts[f"{len(branches)} branches"] += 1
            learned = [
                (tokenizer.decode(ids), span)
                for ids, mask, _ in branches
                for span in supervised_texts(TokenSequence(ids, mask), tokenizer)
            ]
            assert [re.findall(r"THOUGHT(\w)", span) for _, span in learned] == [["A"], ["B"], ["C"]], name
            for (text, span), turn in zip(learned, (1, 3, 5), strict=True) if len(branches) > 1 else ():
                prompt, _ = chat.encode_prompt(Conversation(read_turns(messages[:turn]), tools))
                assert text.startswith(tokenizer.decode(prompt) + span), name
        print(f"\n{'with' if tools else 'without'} a call: {dict(counts)}")
        assert counts["2 branches" if tools else "3 branches"] >= 3
