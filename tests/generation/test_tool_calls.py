"""Replies come parsed, and the scorer tool_calls judges each call of a held-out chat."""

import json
import pickle
import shutil

import pytest

import torchft
from tests.support.data import stock_template
from torchft.generation.generator import Generator
from torchft.generation.scheduler import Request

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}, "count": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]


def call(name="stock", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def written(*calls):
    return "".join(f"<tool_call>{json.dumps(each['function'])}</tool_call>" for each in calls)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def script(monkeypatch):
    """Replace the model's decoding by a table, from the last words of a prompt to the reply's text."""
    replies = {}

    def complete(self, prompts, sampling, seed=0, on_progress=None):
        requests = []
        for prompt in prompts:
            last_turn = self._tokenizer.decode(prompt).split("<|im_end|>")[-2]
            [text] = [text for words, text in replies.items() if words in last_turn]
            requests.append(
                Request(prompt, 999, reply=self._tokenizer.encode(text + "<|im_end|>"), stopped=True)
            )
        return requests

    monkeypatch.setattr(Generator, "complete", complete)
    return replies


@pytest.fixture
def xml_model(tiny_model, tmp_path):
    """A model whose template opens the reasoning in the prompt, and writes arguments without quotes."""
    folder = shutil.copytree(tiny_model, tmp_path / "xml")
    shutil.copy(stock_template("qwen3_5_think"), folder / "chat_template.jinja")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    return folder


XML_CALL = (
    "Hm.\n</think>\n\n<tool_call>\n<function=stock>\n<parameter=item>\n5\n</parameter>\n"
    "<parameter=count>\n5\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.slow
def test_generate_gives_each_reply_parsed_by_its_own_tools(xml_model, script):
    script["Any?"] = XML_CALL
    [reply] = torchft.generate(xml_model, [{"messages": [user("Any?")], "tools": TOOLS}])
    assert reply == XML_CALL
    assert pickle.loads(pickle.dumps(reply)).message == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm.",
        "tool_calls": [call(item="5", count=5)],
    }
