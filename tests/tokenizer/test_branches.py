"""Where a template drops earlier reasoning, each reply is learned after the prompt that inference gives."""

import json
import shutil

import pytest

from tests.support.data import (
    chat,
    learned,
    open_tokenizer,
    sequences,
    stock_template,
    texts,
    tokenize,
    write_jsonl,
)
from tests.support.models import DEBUG_MODEL
from tests.support.runs import tiny_config
from torchft import DataError
from torchft.cli.main import main
from torchft.config.sections import DataConfig
from torchft.data.dataset import open_datasets
from torchft.pretrained.spec import open_spec
from torchft.tokenizer.reasoning import after_reasoning, has_reasoning_tag

END = "<|im_end|>"
USER = "<|im_start|>user\n"
ASSISTANT = "\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def qwen3():
    return open_tokenizer(template=stock_template("qwen3"))


def reasoned(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


THREE = chat("a", reasoned("x", "b"), "c", reasoned("y", "d"), "e", reasoned("z", "f"))
REPLIES = [turn["content"] + END for turn in THREE["messages"][1::2]]


def test_each_reply_is_a_branch_and_the_chat_is_one_example(qwen3):
    assert learned([THREE], qwen3) == [[reply] for reply in REPLIES]
    assert texts([THREE], qwen3)[1] == f"{USER}a{END}{ASSISTANT}b{END}\n{USER}c{END}{ASSISTANT}{REPLIES[1]}"
    dataset = tokenize([THREE, chat("g", "h")], qwen3)
    assert (len(dataset), dataset.counts) == (2, {"branched": 1})


def test_replies_whose_prompts_extend_each_other_are_chained(qwen3):
    record = chat("a", reasoned("x", ""), "42", reasoned("y", "d"), "e", "f")
    record["messages"][1]["tool_calls"] = [{"name": "g", "arguments": {}}]
    record["messages"][2]["role"] = "tool"
    (call, answer), last = learned([record], qwen3)
    assert call.startswith(reasoned("x", "<tool_call>")) and answer == REPLIES[1]
    assert last == [reasoned("", "f") + END]


def test_chats_that_lose_no_reasoning_do_not_branch(qwen3):
    assert learned([chat("a", "b", "c", reasoned("y", "d"))], qwen3) == [["b" + END, REPLIES[1]]]
    assert learned([THREE]) == [REPLIES]  # ChatML keeps it


def test_only_replies_to_learn_get_a_branch(qwen3):
    assert learned([THREE], qwen3, train_on="last_turn") == [REPLIES[2:]]
    masked = {"messages": [*THREE["messages"][:5], THREE["messages"][5] | {"weight": 0}]}
    assert learned([masked], qwen3) == [REPLIES[:1], REPLIES[1:2]]
    assert learned([masked], qwen3, train_on="last_turn") == [REPLIES[1:2]]


def test_under_train_on_all_each_turn_is_learned_once(qwen3):
    assert learned([THREE], qwen3, train_on="all") == [
        [f"user\na{END}{ASSISTANT}{REPLIES[0]}"],
        [f"\n{USER}c{END}{ASSISTANT}{REPLIES[1]}"],
        [f"\n{USER}e{END}{ASSISTANT}{REPLIES[2]}\n"],
    ]


def test_the_limit_is_on_each_branch(qwen3):
    lengths = tokenize([THREE], qwen3).lengths.tolist()
    assert tokenize([THREE], qwen3, max_seq_len=lengths[2]).lengths.tolist() == lengths
    shortened = tokenize([THREE], qwen3, max_seq_len=lengths[2] - 1, overlong="turns")
    assert len(sequences(shortened)) == 2 and shortened.counts == {"shortened": 1, "branched": 1}
    cut = tokenize([THREE], qwen3, max_seq_len=lengths[0] + 10, overlong="truncate")
    assert cut.lengths.tolist() == [lengths[0], lengths[0] + 10]  # the third has nothing left to learn
    with pytest.raises(DataError, match=f"it has {lengths[2]} tokens"):
        tokenize([THREE], qwen3, max_seq_len=lengths[0], overlong="error")


def test_pairs_and_labelled_replies_do_not_branch(qwen3):
    pair = {"prompt": THREE["messages"][:5], "chosen": reasoned("z", "f"), "rejected": "no"}
    assert len(sequences(tokenize([pair], qwen3, pairs=True))) == 2
    assert learned([THREE | {"label": True}], qwen3, form="labelled") == [REPLIES[2:]]


def test_earlier_reasoning_that_inference_would_not_allow_is_refused():
    tokenizer = open_tokenizer(template=stock_template("qwen3"), template_args={"enable_thinking": False})
    with pytest.raises(DataError, match=r"up to turn 2, .* turns reasoning off"):
        tokenize([chat("a", reasoned("x", "b"), "c", "d")], tokenizer)


def test_a_chat_is_held_out_whole_with_its_copies(qwen3):
    records = [chat("a", reasoned("x", "b"), *["c", reasoned("y", "d")] * turns) for turns in range(4)] * 2
    data = open_datasets(DataConfig(eval_fraction=0.25), qwen3, seed=0, train_records=records)
    (held,) = data.eval.ids
    assert len(sequences(data.eval)) == held + 1 and len(list(data.eval.rows())) == 1
    assert data.train.ids.tolist() == [id_ for id_ in range(8) if id_ % 4 != held]


def test_a_share_of_the_tokens_counts_the_history_once(qwen3, tmp_path):
    branches = [tuple(each.tokens) for each in sequences(tokenize([THREE], qwen3))]
    distinct = len({branch[: end + 1] for branch in branches for end in range(len(branch))})
    same_size = {"input_ids": [5] * distinct}
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", [x])) for n, x in enumerate([THREE, same_size])]
    assert open_datasets(DataConfig(train=files), qwen3, seed=0).train.mix == [(1, 1, 0.5)] * 2


def test_torchft_data_shows_the_branches(tmp_path, capsys):
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": THREE["messages"][:4]}])
    command = ["data", "--config", "debug.toml", "--data.train", str(file)]
    command += ["--model.chat_template", str(stock_template("qwen3")), "--run.dir", str(tmp_path / "run")]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "example 1, branch 2 of 2" in shown and f"⟦{REPLIES[0]}⟧" in shown
    assert main([*command, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["branches"]) == 2


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_chat_branches_unless_generation_stops_at_the_ending_of_its_earlier_replies(tmp_path, is_listed):
    """Olmo 3 ends earlier replies in another token than the last, and its published folders list both."""
    source = shutil.copytree(DEBUG_MODEL, tmp_path / "source")
    other = "<|endoftext|>"
    template = tmp_path / "template.jinja"
    template.write_text(stock_template("olmo3_instruct").read_text().replace(END, other))
    if is_listed:
        listed = {"eos_token_id": open_tokenizer().encode(other)}
        (source / "generation_config.json").write_text(json.dumps(listed))
    config = tiny_config(tmp_path, source, {"model.chat_template": str(template)})
    expected = [[f"b{other}", f"d{END}"]] if is_listed else [[f"b{END}"], [f"d{END}"]]
    assert learned([chat("a", "b", "c", "d")], open_spec(config).tokenizer) == expected


def test_gemma_4_closes_the_reasoning_that_its_prompt_opens_after_a_result():
    tokenizer = open_tokenizer(template=stock_template("gemma4_v10"), template_args={"enable_thinking": True})
    record = chat("a", "", "42", "d")
    record["messages"][1]["tool_calls"] = [{"name": "g", "arguments": {}}]
    record["messages"][2]["role"] = "tool"
    assert texts([record], tokenizer)[0].endswith("<|channel>thought\n<channel|>d<turn|>\n")
    assert learned([record], tokenizer)[0][-1] == "<channel|>d<turn|>"


def test_gemma_4s_thought_channel_counts_as_reasoning():
    assert has_reasoning_tag(stock_template("gemma4_v10").read_text())
    assert after_reasoning("<|channel>thought\n7?\n<channel|>8") == "8"
    assert after_reasoning("<|channel>thought\n7?") == ""
