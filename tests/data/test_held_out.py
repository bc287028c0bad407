import pytest

from tests.support.data import chat, open_tokenizer, sequences, write_jsonl
from torchft import DataError
from torchft.config import DataConfig
from torchft.data.dataset import open_datasets

RECORDS = [chat(f"Q{number}", "A") for number in range(20)]


def read(records=None, held=None, config=None, **options):
    config = DataConfig(**config or {})
    return open_datasets(
        config, open_tokenizer(), seed=0, train_records=records, eval_records=held, **options
    )


def tokens(dataset):
    return [tuple(sequence.tokens) for sequence in sequences(dataset)]


def test_a_glob_does_not_train_on_the_held_out_file_or_on_copies(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [*RECORDS[:16], {"prompt": "Q19", "completion": "A", "id": 7}])
    held = write_jsonl(tmp_path / "test.jsonl", RECORDS[16:])
    data = read(config={"train": f"{tmp_path}/*.jsonl", "eval": str(held)})
    assert tokens(data.train) == tokens(read(RECORDS[:16]).train) and len(data.eval) == 4
    assert data.train.summary().endswith("; 5 left out as copies of held-out examples")
    assert data.left_out == [(0, 4), (20, 21)]


def test_a_fraction_is_drawn_from_the_distinct_examples():
    data = read(RECORDS * 3, config={"eval_fraction": 0.25})
    assert (len(data.train), len(data.eval), data.train.counts) == (45, 5, {"held_out": 10})
    assert set(tokens(data.train)).isdisjoint(tokens(data.eval))
    assert data.eval.ids.tolist() == read(RECORDS, config={"eval_fraction": 0.25}).eval.ids.tolist()


def test_a_pair_is_a_copy_only_if_both_sides_are():
    pairs = [{"prompt": "Q", "chosen": good, "rejected": bad} for good, bad in ("AB", "AC", "BA")]
    assert read(pairs, pairs[:1], form="pairs").train.ids.tolist() == [1, 2]


def test_evaluating_on_the_training_files_holds_nothing_out(tmp_path, caplog):
    file, other = (str(write_jsonl(tmp_path / f"{n}.jsonl", RECORDS[:n])) for n in (20, 3))
    data = read(config={"train": file, "eval": file})
    assert len(data.train) == 20 and "nothing is held out" in caplog.text
    assert data.eval.summary().endswith("; 20 also trained on")
    assert len(read(config={"train": file, "eval": {"seen": file, "new": other}}).train) == 17
    with pytest.raises(DataError, match="holds out every example"):
        read(config={"train": other, "eval": file})


def test_a_run_that_has_begun_keeps_its_split():
    first = read(RECORDS, RECORDS[:3])
    for held in RECORDS[:3], [chat("new", "A")], None:
        again = read(RECORDS, held, resuming=True, left_out=first.left_out)
        assert (again.train.fingerprint, again.left_out) == (first.train.fingerprint, [(0, 3)])
    with pytest.raises(DataError, match="copies of 2 examples that this run trains on"):
        read(RECORDS, RECORDS[:5], resuming=True, left_out=first.left_out)


def test_a_run_of_the_first_release_keeps_its_copies():
    data = read(RECORDS, RECORDS[:3], resuming=True)
    assert (len(data.train), data.eval.counts, data.left_out) == (20, {"trained_on": 3}, None)
    split = read(RECORDS[:4] * 2, config={"eval_fraction": 0.5}, resuming=True)
    # Its order of eight ids does not depend on what they hold.
    distinct = read(RECORDS[:8], config={"eval_fraction": 0.5})
    assert (split.eval.ids.tolist(), len(split.train)) == (distinct.eval.ids.tolist(), 4)


def test_a_fraction_holds_out_whole_texts_unless_one_is_more_than_the_share():
    texts = [{"text": "".join(f"{letter}{number}, " for number in range(8))} for letter in "abcdefgh"]
    config = {"eval_fraction": 0.25, "max_seq_len": 9}
    data = read(texts, config=config)
    held, trained = ({place for place, _ in part.rows()} for part in (data.eval, data.train))
    assert (len(data.eval), len(held), len(trained)) == (8, 2, 6)
    alone = read(texts[:1], config=config)
    assert (len(alone.eval), len(alone.train)) == (1, 3)
    # A run of the first release drew pieces, and keeps them.
    assert len(list(read(texts, config=config, resuming=True).eval.rows())) > 2
