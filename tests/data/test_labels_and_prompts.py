"""Records as KTO and GRPO read them."""

import pytest

from tests.support.data import chat, learned, open_tokenizer, sequences, texts, tokenize
from torchft import DataError
from torchft.data.mismatched import Mismatched

END = "<|im_end|>"


def labels(dataset):
    return [dataset.example(id_).extras["label"].item() for id_ in dataset.ids]


def asked(question):
    return f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"


def test_labels_as_people_save_them(tmp_path, caplog):
    spellings = [True, False, 1, 0, 1.0, 0.0, "True", "FALSE", "good", "bad", "yes", -1]
    records = [{"prompt": "Q", "completion": "A", "label": each} for each in spellings]
    records += [chat("Q", "A", kto_tag=True), chat("Q", "A", kto_tag="false")]
    dataset = tokenize(records, form="labelled")
    assert labels(dataset) == [True, False] * 7 and "7 good and 7 bad" in dataset.summary()
    (tmp_path / "a.csv").write_text("q,a,Label\nQ,A,True\nQ,B,0\n")
    assert labels(tokenize(tmp_path / "a.csv", form="labelled", prompt="{q}", completion="{a}")) == [
        True,
        False,
    ]
    assert not caplog.text


def test_a_label_is_of_the_last_reply_and_part_of_the_fingerprint():
    good, bad = ([chat("Q", "A", "R", "B", label=label)] for label in (True, False))
    assert learned(bad, form="labelled", train_on="all") == [[f"B{END}"]]
    assert tokenize(good, form="labelled").fingerprint != tokenize(bad, form="labelled").fingerprint


def test_labels_stay_with_their_records_where_some_are_dropped():
    records = [chat("Q" * 50, "A", label=True), chat("Q", "A", label=3), chat("Q", "B", label=False)]
    dataset = tokenize(records, form="labelled", max_seq_len=30, overlong="drop", bad_records="skip")
    assert labels(dataset) == [False]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat("Q", "A"), "KTO needs the column label"),
        (chat("Q", "A", label=0.5), "label must be true or false, or 1 or 0, not 0.5"),
        ({"text": "A", "label": True}, "KTO needs a prompt and a reply"),
    ],
)
def test_records_that_kto_cannot_use(record, message):
    with pytest.raises(DataError, match=message):
        tokenize([record], form="labelled")


def test_a_mismatched_reply_is_that_of_another_prompt():
    records = [chat(question, reply, label=True) for question, reply in ["Pa", "Pb", "Qc", "Qd"]]
    found = sequences(Mismatched(tokenize(records, form="labelled"), 100))
    decoded = [open_tokenizer().decode(each.tokens) for each in found]
    assert decoded == [f"{asked(question)}{reply}{END}\n" for question, reply in ["Pd", "Pd", "Qb", "Qb"]]


def test_prompts_with_any_columns_and_with_or_without_a_reply():
    records = [
        {"prompt": "Q", "answer": 4, "text": "An article."},
        {"prompt": [{"role": "user", "content": "Q"}], "label": False},
        {"prompt": "Q", "completion": "A"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "query": "SELECT 1", "response": "1"},
        chat("Q"),
        chat("Q", "A", prompt="A title"),
    ]
    assert texts([{"prompt": "Sort.", "input": "2 1", "completion": "1 2"}], form="prompts") == [
        asked("Sort.\n\n2 1")
    ]
    assert texts(records, form="prompts") == [asked("Q")] * 7
    assert texts([{"task": "Q"}], form="prompts", prompt="{task}?") == [asked("Q?")]


def test_prompts_that_are_blank_or_rendered_already_do_not_pass_in_silence(caplog):
    with pytest.raises(DataError, match="the column prompt is empty in every record"):
        tokenize([{"prompt": "", "question": "Q"}], form="prompts")
    tokenize([{"prompt": "Q", "answer": "A"}], form="prompts")
    assert not caplog.text
    assert texts([{"prompt": asked("Q")}], form="prompts") == [asked("Q")]


def test_a_long_prompt_is_dropped_and_never_cut():
    records = [chat("Q" * 50), chat("Q")]
    dataset = tokenize(records, form="prompts", max_seq_len=30, overlong="truncate")
    assert dataset.summary() == "1 prompt, 20 tokens; 1 dropped as longer than data.max_seq_len"
    assert [place for place, _ in dataset.rows()] == ["train_data, index 1"]
    with pytest.raises(DataError, match="it has 69 tokens"):
        tokenize(records, form="prompts", max_seq_len=30, overlong="error")


def test_an_input_that_may_be_for_the_scorers_is_asked_about():
    records = [{"prompt": "Sort.", "input": "2 1", "output": "1 2"}]
    with pytest.raises(DataError, match="or be for the scorers alone"):
        tokenize(records, form="prompts")
    assert texts(records, form="prompts", prompt="{prompt}") == [asked("Sort.")]
    assert texts(records, form="prompts", prompt="{prompt}\n\n{input}") == [asked("Sort.\n\n2 1")]
    plain = [{"prompt": "Sort.", "input": [2, 1]}, {"prompt": "Sort.", "input": ""}]
    assert texts(plain, form="prompts") == [asked("Sort.")] * 2
