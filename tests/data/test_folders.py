"""Which files a folder gives, and a glob over it."""

import logging

import pytest

from torchft import DataError
from torchft.data.files import find_files


@pytest.fixture(params=["", "/*", "/**"])
def found(request, tmp_path):
    """Makes files of the given names, and returns the names of those that are read."""
    top = tmp_path / "[my] test"

    def find(*names, held_out=(), **options):
        for name in names:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).touch()
        entry = str(top).replace("[", "[[]") + request.param if request.param else str(top)
        files = find_files(entry, held_out=[top / name for name in held_out], **options)
        return sorted(str(file.relative_to(top)) for file in files)

    return find


def test_what_is_no_data_is_passed_over(found, caplog):
    caplog.set_level(logging.INFO)
    data = ["_posts/a.md", "a.jsonl", "part/b.jsonl.bz2"]
    hidden = [".a.jsonl", "_delta_log/0.json", "~$a.xlsx", "LICENSE.txt", "state.json"]
    assert found(*data, *hidden, "README.md", "part/README.md", "photo.png") == data
    assert "README.md, part/README.md, photo.png" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["baking/README.md", "dough/README.md", "glossary.md"],
        ["dev-setup.md", "dev/a.md", "test.md", "train-times.md", "train/a.md"],
        ["dev-setup.txt", "train-times.txt"],
        ["faq.jsonl", "unit-test-questions.jsonl"],
    ],
)
def test_chapters_are_read_and_subjects_are_no_splits(found, names):
    assert found(*names) == names


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "part/test-00000.jsonl"],
        ["wiki.train.txt", "wiki.valid.txt"],
        ["data.csv", "test.csv"],
    ],
)
def test_a_held_out_split_is_refused_unless_it_is_evaluated_on(found, names):
    with pytest.raises(DataError, match="holds training data and held-out data"):
        found(*names)
    assert found(held_out=names[1:]) == found(strict=False) == sorted(names)


def test_data_that_cannot_be_read_is_refused(found):
    with pytest.raises(DataError, match=r"has no data file\. It holds b\.jsonl\.7z"):
        found("b.jsonl.7z")
    with pytest.raises(DataError, match=r"cannot be read: b\.jsonl\.7z.*\*\*/\*\.jsonl$"):
        found("a.jsonl")
    assert found(strict=False) == ["a.jsonl"]
