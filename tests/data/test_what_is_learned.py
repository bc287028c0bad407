"""Records that are marked as bad, are blank, or have their task in a column that nothing reads."""

import pytest

from tests.support.data import chat, learned, texts, tokenize
from torchft import DataError

END = "<|im_end|>"
MAPPING = {"prompt": "{q}", "completion": "{a}"}


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", 1, 0),
        ("label", "1.0", "-1"),
        ("label", "Good", " BAD"),
        ("label", "", "FALSE"),
        ("kto_tag", "yes", "no"),
        ("weight", 1, 0),
        ("sample_weight", "1,0", "0,0"),
        ("weight", "100%", "0%"),
    ],
)
def test_a_record_that_is_marked_as_bad_is_dropped_and_counted(key, good, bad, caplog):
    records = [chat("Q", "fine", **{key: good}), {"prompt": "Q", "completion": "wrong", key: bad}]
    assert learned(records) == [[f"fine{END}"]]
    assert tokenize(records).counts == {"labelled_bad": 1} and not caplog.text
    assert len(tokenize(records, ignore_columns=[key.upper()])) == 2


@pytest.mark.parametrize(
    ("form", "record"),
    [
        ("single", {"text": "ab"}),
        ("single", {"input_ids": [5, 6]}),
        ("pairs", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
        ("labelled", chat("Q", "A", label=False)),
    ],
)
def test_a_weight_of_zero_holds_for_every_form(form, record):
    assert tokenize([record, record | {"weight": 0}], form=form).counts == {"labelled_bad": 1}
    with pytest.raises(DataError, match=r'weight is 0\.5.*ignore_columns = \["weight"\]'):
        tokenize([record | {"weight": 0.5}], form=form)


@pytest.mark.parametrize(
    "records",
    [
        [{"text": "I loved it", "label": 1}],
        [{"text": "I loved it", "label": "positive"}],
        [chat("Q", "A", label=0), chat("Q", "B", label=2)],
        [chat("Q", f"A{label}", label=label) for label in (-1, 0, 1)],
        [chat(f"review {n}", ["negative", "positive"][n % 2], label=n % 2) for n in range(8)],
        [chat("Is it?", "Yes.", label=True), chat("Is it not?", "No.", label=False)],
    ],
)
def test_a_label_that_may_be_a_class_is_asked_about(records):
    with pytest.raises(DataError, match=r'may be (a class|classes).*ignore_columns = \["label"\]'):
        tokenize(records, bad_records="skip")
    assert len(tokenize(records, ignore_columns=["label"])) == len(records)


def test_a_pairs_label_is_a_mark_only_if_it_is_true_or_false():
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": "B", "label": label} for label in (True, False, 0)]
    assert tokenize(pairs[:2], pairs=True).counts == {"labelled_bad": 1}
    with pytest.raises(DataError, match="index 2: its label, 0, may be a class"):
        tokenize(pairs, pairs=True)


def test_a_class_that_is_learned_is_no_mark():
    records = [{"text": "dull", "label": 0}, {"text": "fine", "label": 1}]
    assert learned(records, prompt="{text}", completion="{label}") == [[f"0{END}"], [f"1{END}"]]
    assert len(tokenize([chat("I paid twice", "Billing", label="billing")])) == 1


def test_blank_replies_are_dropped_and_counted(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nQ,A\nQ,\nQ, \n")
    assert tokenize(tmp_path / "a.csv").counts == {"blank_reply": 2}
    earlier = [chat("Q", "A"), chat("Q", "\n", "R", "B")]
    assert learned(earlier) == [[f"A{END}"]] and len(tokenize(earlier, train_on="last_turn")) == 2
    pairs = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in ("A ", " B")]
    assert learned(pairs, pairs=True) == [[f"A{END}"], [f" {END}"]]
    labelled = tokenize([chat("Q", "", label=True), chat("Q", "", label=False)], form="labelled")
    assert "0 good and 1 bad" in labelled.summary()


@pytest.mark.parametrize(
    ("record", "column", "options"),
    [
        ({"instruction": "Who?", "context": "Ada signed.", "output": "Ada"}, "context", {}),
        ({"q": "Which?", "choices": {"text": ["tea", "jam"]}, "a": "0"}, "choices", MAPPING),
        ({"q": "Add", "input": "1 2", "a": "3"}, "input", MAPPING),
        (chat("<image>What?", "A cat", images=["cat.png"]), "images", {}),
        ({"prompt": "Who?", "chosen": "A", "rejected": "B", "passage": "Ada."}, "passage", {"pairs": True}),
        ({"prompt": "Write.", "text": "A tale."}, "prompt", {}),
        ({"text": "Write.", "completion": "A tale."}, "completion", {}),
        ({"instruction": "Who?", "context": "Ada did.", "output": "Ada did."}, "context", {}),
    ],
)
def test_a_column_that_carries_the_task_is_not_left_out(record, column, options):
    with pytest.raises(DataError, match=rf'index 0: its column {column} .*ignore_columns = \["{column}"\]'):
        tokenize([record], **options)
    without = {key: value for key, value in record.items() if key != column}
    assert texts([record], ignore_columns=[column], **options) == texts([without], **options)


def test_under_grpo_other_columns_go_to_the_scorers_but_pictures_cannot():
    assert len(tokenize([{"prompt": "Q", "context": "For the judge", "weight": 0.5}], form="prompts")) == 1
    for record, cause in [
        (chat("<image>Q", images=["a.png"]), "its column images"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, "a turn has images"),
        ({"question": "Q?", "text": "A tale."}, "its column question"),
    ]:
        with pytest.raises(DataError, match=cause):
            tokenize([record], form="prompts")


def test_under_grpo_prose_beside_a_prompt_does_not_take_its_place():
    record = {"prompt": "Q", "text": "A ticket", "history": "Second complaint", "tools": "a hammer"}
    assert texts([record], form="prompts") == texts([chat("Q")], form="prompts")


def test_under_grpo_an_answer_that_no_record_has_is_named():
    records = [{"q": "Q", "model": {"truth": "A"}}, {"q": "R"}]
    assert len(tokenize(records, form="prompts", prompt="{q}", completion="{model.truth}")) == 2
    with pytest.raises(DataError, match=r"the column model\.truht is empty in every record"):
        tokenize(records, form="prompts", prompt="{q}", completion="{model.truht}")


@pytest.mark.parametrize("form", ["single", "prompts"])
def test_a_blank_prompt_is_dropped_and_counted(form):
    records = [{"prompt": prompt, "completion": "A", "system": "S"} for prompt in "Q "]
    assert tokenize(records, form=form).counts == {"blank_prompt": 1}


def test_such_a_column_may_be_empty_or_in_the_prompt_already():
    records = [
        {"prompt": "Ada\nsigned. Who?", "completion": "Ada", "context": "Ada signed.", "images": "[]"},
        chat("A) tea B) jam", "A", choices='{"text": ["tea", "jam"], "label": ["1", "2"]}', context=" "),
    ]
    assert len(tokenize(records)) == 2


def test_an_assistants_turn_alone_is_plain_text():
    assert texts([{"messages": [{"role": "assistant", "content": "Paris."}]}]) == [f"Paris.{END}"]


def test_a_dotted_name_reaches_into_a_column(caplog):
    records = [
        {"q": "Q", "model": {"Truth": ["A", "B"]}},
        {"q": "Q", "model": "{'truth': ['A']}"},  # as pandas writes a cell
        {"q": "Q", "model.truth.0": "A"},
    ]
    assert texts(records, prompt="{q}", completion="{model.truth.0}") == texts([chat("Q", "A")] * 3)
    assert not caplog.text
    with pytest.raises(DataError, match=r"names the column \{model\.answer\}.* and model is \{'Truth'"):
        tokenize(records, prompt="{q}", completion="{model.answer}")


def test_a_text_that_ends_with_eos_and_a_windows_line_break_gets_no_second():
    assert texts([{"text": f"Paris.{END}\r\n"}]) == [f"Paris.{END}\r\n"]
