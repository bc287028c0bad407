import errno
import json
import os

import pytest

from torchft.errors import StorageError, UserError
from torchft.pretrained.destination import check_destination, staged_export


def publish(folder, files, replace=True, error=None):
    check_destination(folder, replace=replace)
    with staged_export(folder) as partial:
        for name, text in files.items():
            (partial / name).write_text(text)
        if error:
            raise error


def content(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.name != ".torchft-export.json"}


def test_a_new_folder_appears_whole(tmp_path):
    folder = tmp_path / "deep" / "out"
    with staged_export(folder) as partial:
        (partial / "config.json").write_text("new")
        assert not folder.exists()
    assert content(folder) == {"config.json": "new"} and list(folder.parent.iterdir()) == [folder]


def test_an_empty_folder_is_filled_in_place(tmp_path):
    inode = tmp_path.stat().st_ino
    publish(tmp_path, {"config.json": "new"}, replace=False)
    assert content(tmp_path) == {"config.json": "new"} and tmp_path.stat().st_ino == inode


def test_replacing_removes_the_old_export_and_nothing_else(tmp_path):
    publish(tmp_path, {"adapter_config.json": "old", "README.md": "old"})
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        publish(tmp_path, {"config.json": "new"}, replace=False)
    publish(tmp_path, {"config.json": "new", "README.md": "new"})
    assert content(tmp_path) == {"config.json": "new", "README.md": "new", "model.gguf": "mine"}


def test_an_edited_card_stays_and_other_edits_are_set_aside(tmp_path):
    files = dict.fromkeys(["config.json", "README.md", "tokenizer.json"], "old")
    publish(tmp_path, files)
    (tmp_path / "README.md").write_text("odd")
    for text in "first", "second":
        (tmp_path / "config.json").write_text(f"my {text}")
        publish(tmp_path, dict.fromkeys(files, text))
    new = dict.fromkeys(["config.json", "README.torchft.md", "tokenizer.json"], "second")
    mine = {"README.md": "odd", "config.json.bak": "my first", "config.json.bak2": "my second"}
    assert content(tmp_path) == new | mine


def test_an_export_without_hashes_has_been_edited_where_it_is_newer_than_its_record(tmp_path):
    record = json.dumps({"files": ["config.json", "README.md"], "step": 1})
    for name, text, time in (
        ("config.json", "old", 1),
        (".torchft-export.json", record, 2),
        ("README.md", "mine", 3),
    ):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (time, time))
    publish(tmp_path, {"config.json": "new", "README.md": "new"})
    assert content(tmp_path) == {"config.json": "new", "README.md": "mine", "README.torchft.md": "new"}


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name}, which no export wrote"):
        publish(tmp_path, {"config.json": "new", "tokenizer.json": "new"})
    assert content(tmp_path) == {name: "mine"}
    with pytest.raises(UserError, match="is a file"):
        publish(tmp_path / name, {})


def test_a_full_disk_leaves_the_old_export(tmp_path):
    publish(tmp_path, {"config.json": "old"})
    with pytest.raises(StorageError, match="disk full"):
        publish(tmp_path, {"config.json": "new"}, error=OSError(errno.ENOSPC, "No space left on device"))
    assert content(tmp_path) == {"config.json": "old"}


def test_what_a_killed_export_left_is_cleared(tmp_path):
    (tmp_path / ".out.torchft-partial").mkdir()
    (tmp_path / ".out.torchft-partial" / "model.safetensors").write_text("half")
    publish(tmp_path / "out", {"config.json": "new"}, replace=False)
    assert content(tmp_path / "out") == {"config.json": "new"} and len(list(tmp_path.iterdir())) == 1
