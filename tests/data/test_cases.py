"""Small generated inputs in the shapes of real files, each of which was once misread or refused."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from tests.support.data import learned, open_tokenizer, sequences, texts, tokenize
from torchft.errors import DataError

CASES = Path(__file__).parent / "cases"
END = "<|im_end|>"


@pytest.fixture
def case(smollm2):
    """A case's file, and SmolLM2's tokenizer with the case's template."""

    def open_case(name, **settings):
        template = (CASES / name).with_name("template.jinja")
        return CASES / name, open_tokenizer(smollm2, template if template.exists() else None, **settings)

    return open_case


def test_mistrals_system_text_is_trained_where_the_generation_prompt_has_it(case):
    data = case("mistral-system-dropped/chats.jsonl")
    assert texts(*data) == [
        f"[INST] Answer as the harbour office.\n\nWhen is high tide?[/INST] At noon.{END}"
    ]
    assert learned(*data) == [[f" At noon.{END}"]]


def test_r1s_reasoning_is_learned_after_the_generation_prompt(case):
    data, reply = case("r1-reasoning-dropped/chats.jsonl"), f"Two pairs make four.\n</think>\n\nFour.{END}"
    assert texts(*data) == [f"<|im_start|>user\n2+2?{END}\n<|im_start|>assistant\n<think>\n{reply}\n"]
    assert learned(*data) == [[reply]] and tokenize(*data).counts == {"rebuilt": 1}


def test_template_arguments_come_from_the_record_or_else_the_config(case):
    file, tokenizer = case("template-kwargs-ignored/chats.jsonl", template_args={"enable_thinking": True})
    assert learned(file, tokenizer) == [[f"Four.{END}"]]
    bare = [{"prompt": "2+2?", "completion": "Four."}]
    assert learned(bare, tokenizer) == [[f"<think>\n\n</think>\n\nFour.{END}"]]
    _, tokenizer = case("template-kwargs-ignored/chats.jsonl", template_args={"enable_thinking": False})
    assert learned(bare, tokenizer) == [[f"Four.{END}"]]


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_chosen_and_exported_as_in_transformers(smollm2, tmp_path, in_files):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(smollm2)
    tool_use = (CASES / "named-tool-template/tool_use.jinja").read_text()
    reference.chat_template = {"default": reference.chat_template, "tool_use": tool_use}
    reference.save_pretrained(tmp_path / "source", save_jinja_files=in_files)
    records = [json.loads((CASES / "named-tool-template/chats.jsonl").read_text())]
    records.append(
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]}
    )
    tokenizer = open_tokenizer(tmp_path / "source")
    expected = [reference.apply_chat_template(r["messages"], r.get("tools"))["input_ids"] for r in records]
    assert [each.tokens.tolist() for each in sequences(tokenize(records, tokenizer))] == expected
    tokenizer.save(tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == reference.chat_template


def test_call_ids_are_made_to_fit(case):
    first, second = learned(*case("mistral-call-ids/chats.jsonl"))
    assert '"id": "call00001"' in first[0] and '"Oban"' in second[0] and second[1] == f"At noon.{END}"


def test_a_special_tokens_spelling_is_a_token_in_rendered_text_unless_kept_as_text(case, caplog):
    file, tokenizer = case("rendered-text-split/text.jsonl")
    text, start = json.loads(file.read_text())["text"], tokenizer.encode("<|im_start|>")[0]
    assert start not in sequences(tokenize(file, tokenizer, special_tokens="text"))[0].tokens
    caplog.clear()
    assert sequences(tokenize(file, tokenizer))[0].tokens.tolist() == tokenizer.encode(text)
    assert not caplog.text
    added = case("rendered-text-split/text.jsonl", add_tokens=["<|im_start|>", END])
    assert sequences(tokenize(*added))[0].tokens.tolist() == tokenizer.encode(text)
    marker = case("rendered-text-split/marker.jsonl", add_tokens=["<repo_name>"])
    assert sequences(tokenize(*marker))[0].tokens.tolist() == tokenizer.encode(f"<repo_name>harbour{END}")


def test_every_pair_has_its_question(case):
    data = case("dpo-prompt-dropped/pairs.jsonl")
    found = texts(*data, pairs=True)
    assert (
        all("NEEDED" in text for text in found) and "Be exact." in found[0] and "Translate this." in found[4]
    )
    assert learned(*data, pairs=True)[:2] == [[f"The sum is 4.{END}"], [f"The sum is 5.{END}"]]


def test_replies_that_are_labelled_bad_are_dropped_and_counted(case):
    data = case("kto-bad-replies-learned/kto.jsonl")
    assert learned(*data) == [[f"Four.{END}"]] and tokenize(*data).counts == {"labelled_bad": 3}


@pytest.mark.parametrize("train_on", ["assistant", "last_turn", "all"])
def test_marked_turns_and_parts_are_not_learned(case, train_on, caplog):
    data = case("turn-flags-ignored/chats.jsonl")
    found = ["".join(spans) for spans in learned(*data, train_on=train_on)]
    assert len(found) == 4 and all(f"Four.{END}" in text and "WRONG" not in text for text in found)
    assert all("WRONG" in text for text in texts(*data)) and not caplog.text


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("anthropic-tools", ['"name": "tide"', "At noon."]),
        ("llamafactory-parts", ["<think>\nLook it up.\n</think>\n\nAt noon."]),
        ("float-mask", ["editorial"]),
    ],
)
def test_record_forms_that_were_refused(case, name, parts):
    (spans,) = learned(*case(f"refused-record-forms/{name}.jsonl"))
    assert all(part in span for part, span in zip(parts, spans, strict=True)), spans


def test_reasoning_before_a_call_is_learned_though_the_template_drops_it_from_the_history(case):
    call = '[{"type": "function", "function": {"name": "tide", "arguments": {}}}]'
    assert learned(*case("refused-record-forms/think-before-call.jsonl")) == [
        [f"<think>\nAsk.\n</think>\n\n{call}{END}"],
        [f"At noon.{END}"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tools", "calls"])
def test_what_datasets_writes_gives_the_ids_of_its_source(case, tmp_path, name):
    import datasets

    file, tokenizer = case(f"parquet-json-columns/{name}.jsonl")
    data = datasets.load_dataset(
        "json", data_files=str(shutil.copy(file, tmp_path)), cache_dir=tmp_path / "cache"
    )
    data["train"].to_parquet(tmp_path / "a.parquet")
    data["train"].to_json(tmp_path / "a.json")
    data.save_to_disk(tmp_path / "saved")
    for written in "a.parquet", "a.json", "saved", "saved/train":
        assert texts(tmp_path / written, tokenizer) == texts(file, tokenizer), written


def test_the_advised_mapping_is_right(case):
    with pytest.raises(DataError, match=r'prompt = "{dialogue}"\n  completion = "{summary}"'):
        tokenize(*case("wrong-mapping-advice/dialogsum.jsonl"))


@pytest.mark.parametrize(
    ("name", "reply"),
    [("turns-in-cells.csv", "Ahoy"), ("pandas-turns.csv", "Ahoy"), ("pandas-nan.jsonl", "c")],
)
def test_cells_that_hold_turns_or_nan(case, name, reply, caplog):
    caplog.set_level(logging.WARNING)
    data = case(f"tables/{name}")
    assert learned(*data) == [[reply + END]] and "role" not in texts(*data)[0] and not caplog.text


def test_pandas_columns_are_rows(case):
    found = learned(*case("tables/pandas-columns.json"), prompt="{question}", completion="{answer}")
    assert found == [[f"a1{END}"], [f"a2{END}"]]


def test_a_stray_quote_in_a_tsv_is_named(case):
    with pytest.raises(DataError, match=r"line 2: a cell starts with a quote.* lines 2 to 4"):
        tokenize(*case("tables/unquoted.tsv"))
