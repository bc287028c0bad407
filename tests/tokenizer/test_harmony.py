"""gpt-oss's chats, in its own template: replies have channels, and end in one of three ways."""

import re
from pathlib import Path

import pytest
import tokenizers

from tests.support.data import BYTE_TOKENIZER, learned, stock_template, supervised_texts
from torchft.config.sections import ModelConfig
from torchft.data.examples import TokenSequence
from torchft.generation.scorers import Scorer
from torchft.tokenizer.chat_masks import Chat
from torchft.tokenizer.messages import Conversation, read_turns
from torchft.tokenizer.tokenizer import Tokenizer

FINAL, ANALYSIS, AGAIN = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>", "<|start|>assistant"
CALL = ' to=functions.tides<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>'
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tides", "parameters": SCHEMA}}]
RULES = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "When?"}
REPLY = {"role": "assistant", "content": "Noon."}
THOUGHT = {"thinking": "Hm."}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "tides", "arguments": {"port": "Hull"}}}],
}
RESULT = {"role": "tool", "content": "12:00"}


@pytest.fixture(scope="module")
def tokenizer():
    template = stock_template("gptoss").read_text()
    backend = tokenizers.Tokenizer.from_file(str(BYTE_TOKENIZER / "tokenizer.json"))
    backend.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>", template))))
    named, model = {"eos_token": "<|return|>"}, ModelConfig(source="x")
    return Tokenizer(backend, named, {"default": template}, [], model, Path("tokenizer.json"))


@pytest.mark.parametrize(
    "messages, expected",
    [
        ([RULES, ASK, REPLY], [f"{FINAL}Noon.<|return|>"]),
        # The template writes reasoning only in the last reply.
        (
            [ASK, REPLY | THOUGHT, ASK, REPLY | THOUGHT],
            [f"{FINAL}Noon.<|end|>", f"{ANALYSIS}Hm.<|end|>{AGAIN}{FINAL}Noon.<|return|>"],
        ),
        ([ASK, CALLING, RESULT, REPLY], [CALL, f"{FINAL}Noon.<|return|>"]),
        # A finished chat would lose the call's reasoning, which the model sees when it writes its answer.
        (
            [ASK, CALLING | THOUGHT, RESULT, REPLY | THOUGHT],
            [f"{ANALYSIS}Hm.<|end|>{AGAIN}{end}" for end in (CALL, f"{FINAL}Noon.<|return|>")],
        ),
    ],
    ids=["system", "two turns with reasoning", "tool", "tool with reasoning"],
)
def test_just_the_replies_are_learned_with_their_channels(tokenizer, messages, expected):
    tools = TOOLS if RESULT in messages else None
    chat = Conversation(read_turns(messages), tools)
    ids, mask, _ = Chat(tokenizer, None).encode_conversation(chat, "assistant")
    assert supervised_texts(TokenSequence(ids, mask), tokenizer) == expected


def test_an_earlier_reply_with_reasoning_is_learned_as_a_last_one_in_a_branch(tokenizer):
    reply = f"{ANALYSIS}Hm.<|end|>{AGAIN}{FINAL}Noon.<|return|>"
    assert learned([{"messages": [ASK, REPLY | THOUGHT] * 2}], tokenizer) == [[reply], [reply]]


@pytest.mark.parametrize("messages, replies", [([ASK, REPLY] * 3, 3), ([ASK, REPLY, ASK], 1)])
def test_every_reply_without_reasoning_learns_an_ending_that_stops_generation(tokenizer, messages, replies):
    assert learned([{"messages": messages}], tokenizer) == [[f"{FINAL}Noon.<|return|>"]] * replies


def test_a_reply_stops_at_an_answer_or_a_call_and_not_at_the_end_of_its_reasoning(tokenizer):
    assert [tokenizer.decode([id_]) for id_ in Chat(tokenizer, None).stop_ids] == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize(
    "reply, score",
    [
        (f"{FINAL}Noon.", 1),
        (f"{ANALYSIS}Dusk?<|end|>{AGAIN}{FINAL} Noon.<|end|>", 1),
        (f"{ANALYSIS}Noon.<|end|>{AGAIN}{FINAL}Dusk.", 0),
        (f"{ANALYSIS}Noon.", 0),
    ],
)
def test_a_built_in_scorer_reads_the_final_channel(reply, score):
    assert Scorer("exact_match")("record 1", reply, {}, "Noon.") == score
