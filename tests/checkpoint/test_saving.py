"""Committing, pruning, background saves, full disks and kills."""

import hashlib
import itertools
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import Job, Values, all_ranks, fill_disk_under, names_in
from tests.support.ranks import run_ranks, start_ranks
from torchft import CheckpointError, CheckpointManager, StorageError
from torchft.checkpoint import store, writer
from torchft.checkpoint.reader import TensorReader
from torchft.checkpoint.store import committed, find_checkpoint


def save_scores(directory, scores, keep):
    with CheckpointManager(directory, {"part": Values(one=torch.ones(1))}, keep=keep) as manager:
        for step, score in scores.items():
            manager.save(step, score=score)
    return list(committed(directory))


def test_the_newest_and_the_best_stay_also_across_restarts(tmp_path):
    assert save_scores(tmp_path, {1: 0.5, 2: 0.2, 3: math.nan, 4: 0.3, 5: None}, keep=2) == [2, 4, 5]
    assert save_scores(tmp_path, {6: 0.25}, keep=1) == [2, 6]
    assert find_checkpoint(tmp_path, best=True).step == 2
    assert save_scores(tmp_path, {999_999: 0.1, 1_000_000: None}, keep=1) == [999_999, 1_000_000]
    assert find_checkpoint(tmp_path).step == 1_000_000


def test_saving_an_earlier_step_prunes_neither_it_nor_the_later_ones(tmp_path, caplog):
    save_scores(tmp_path, {8: None, 9: None}, keep=2)
    assert save_scores(tmp_path, {1: None}, keep=1) == [1, 8, 9]
    assert "step-000009 is later than step 1" in caplog.text


def test_pruning_a_link_leaves_what_it_points_to(tmp_path):
    save_scores(tmp_path / "elsewhere", {1: None}, keep=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-000001").symlink_to(tmp_path / "elsewhere" / "step-000001")
    assert save_scores(tmp_path / "run", {2: None}, keep=1) == [2]
    assert names_in(tmp_path / "run") == ["step-000002"]
    find_checkpoint(tmp_path / "elsewhere").verify()


@pytest.mark.parametrize("name", ["notes.txt", "tensors.json", "merged/config.json"])
def test_pruning_and_replacing_leave_what_a_user_added_or_changed(tmp_path, caplog, name):
    def write_into(folder):
        (file := tmp_path / folder / name).parent.mkdir(exist_ok=True)
        file.write_text(text := "x" * (file.stat().st_size if file.exists() else 1))
        os.utime(file, (later := file.stat().st_mtime + 1, later))
        return text

    with CheckpointManager(tmp_path, {"job": Values(x=torch.ones(2))}, keep=1, background=False) as manager:
        manager.save(1)
        texts = {"step-000001": write_into("step-000001")}
        manager.save(2)
        texts["kept-step-000002"] = write_into("step-000002")
        manager.save(2)
        assert list(committed(tmp_path)) == [2] and manager.latest().step == 2
        manager.save(3)
    assert names_in(tmp_path) == ["kept-step-000002", "step-000001", "step-000003"]
    assert "WARNING" not in caplog.text
    for folder, text in texts.items():
        assert (tmp_path / folder / name).read_text() == text
        assert names_in(tmp_path / folder) == [".pruned", name.partition("/")[0]]


def test_a_new_directory_has_nothing_to_load_and_is_not_made(tmp_path):
    assert Job().load(tmp_path / "new") is None
    with pytest.raises(CheckpointError, match="does not exist"):
        Job().load(tmp_path / "new", tmp_path / "new" / "step-000001")
    assert names_in(tmp_path) == []


def test_a_background_save_holds_the_state_as_it_was_when_asked(tmp_path):
    job, metadata, commits = Job().train(1), {"losses": [math.inf]}, []
    job.states["seen"] = Values(steps=[1])

    def on_commit(checkpoint):
        commits.append((checkpoint.step, threading.current_thread()))

    with job.manager(tmp_path, on_commit=on_commit) as manager:
        # The lock holds the writer back, so the changes below surely come first.
        with store.locked(tmp_path, wait=True):
            manager.save(1, metadata=metadata)
            job.train(2).states["seen"].values["steps"].append(2)
            metadata["losses"].append(0)
            manager.poll()
            assert names_in(tmp_path) == [] == commits
        assert manager.load().metadata == {"losses": [math.inf]}
    assert job.contents() == Job().train(1).contents()
    assert job.states["seen"].values == {"steps": [1]}
    assert commits == [(1, threading.current_thread())]


def test_an_error_in_the_loop_still_lets_the_save_commit(tmp_path):
    with pytest.raises(ZeroDivisionError), Job().manager(tmp_path) as manager:
        manager.save(1)
        raise ZeroDivisionError
    assert names_in(tmp_path) == ["step-000001"]
    with pytest.raises(CheckpointError, match="closed"):
        manager.save(2)


@pytest.mark.slow
def test_a_program_that_ends_without_closing_waits_for_its_saves_and_reports_a_failure(tmp_path):
    (tmp_path / "file").touch()
    program = (
        "import torch, torchft\n"
        "for folder in ('good', 'file/bad'):\n"
        "    torchft.CheckpointManager(folder, {'model': torch.nn.Linear(999, 999)}).save(1)"
    )
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    find_checkpoint(tmp_path / "good").verify()
    assert "the last checkpoint was not saved: cannot write" in ended.stderr


def test_a_healthy_save_and_load_give_no_warning(tmp_path, caplog):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Job().save(tmp_path, 1, 2, keep=1).load(tmp_path)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_large_parts_are_split_into_files_that_hold_no_path(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 4000)
    saved, job = Job().save(tmp_path, 1), Job(seed=1)
    checkpoint = job.load(tmp_path)
    assert job.contents() == saved.contents()
    assert len(list(checkpoint.path.glob("*.distcp"))) == 5
    for name, entry in checkpoint.manifest.files.items():
        content = (checkpoint.path / name).read_bytes()
        assert hashlib.sha256(content).hexdigest() == entry.sha256
        assert tmp_path.name.encode() not in content


def test_everything_is_synced_before_the_rename_and_pruning_comes_after(tmp_path, monkeypatch):
    job, synced, fsync = Job().save(tmp_path, 1), [], os.fsync

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, names_in(tmp_path)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    job.save(tmp_path, 2, keep=1)
    folder = tmp_path / "step-000002"
    before_the_rename = {inode for inode, names in synced if folder.name not in names}
    assert before_the_rename == {path.stat().st_ino for path in [folder, *folder.iterdir()]}
    assert synced[-1] == (tmp_path.stat().st_ino, ["step-000001", "step-000002"])


def test_a_reader_disturbs_no_save_and_outlives_pruning(tmp_path):
    job = Job().save(tmp_path, 1)
    expected, reader = job.contents(), TensorReader(find_checkpoint(tmp_path), "model")
    with store.staging(tmp_path, 2):
        assert Job().load(tmp_path).step == 1
        assert names_in(tmp_path) == [".writing-step-000002", "step-000001"]
    job.save(tmp_path, 2, keep=1)
    assert names_in(tmp_path) == ["step-000002"]
    assert reader.read("embedding.weight").tolist() == expected["embedding.weight"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("name", "background"),
    [
        ("__1_1.distcp", True),
        ("__1_0.distcp", False),
        pytest.param(".metadata.tmp", True, marks=pytest.mark.slow),
        pytest.param("manifest.json", True, marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_on_one_rank_stops_all_and_the_last_checkpoint_resumes(tmp_path, name, background):
    def train():
        job = Job(mesh=all_ranks(), width=64).save(tmp_path, 1)
        saved = job.contents()
        fill_disk_under(name)
        with (
            pytest.raises(StorageError) as failure,
            job.manager(tmp_path, keep=1, background=background) as manager,
        ):
            for step in range(2, 2000):
                job.train(step)
                manager.poll()
                if step == 2:
                    manager.save(step)
        return str(failure.value), step, saved

    (message, step, saved), (other_message, other_step, _) = run_ranks(2, train)
    for text in (message, other_message):
        assert "disk full" in text and f"{tmp_path}/.writing-step-000002/{name.removesuffix('.tmp')}" in text
    assert step == other_step < 1999
    assert names_in(tmp_path) == ["step-000001"]
    job = Job(seed=1, width=64)
    job.load(tmp_path)
    assert job.contents() == saved


def test_a_failure_that_no_poll_saw_is_raised_by_close(tmp_path):
    (tmp_path / "file").touch()
    manager = Job().manager(tmp_path / "file" / "checkpoints")
    manager.save(1)
    with pytest.raises(StorageError, match=r"cannot write .*file/checkpoints"):
        manager.close()


def test_a_rank_that_dies_during_a_save_fails_the_other_and_commits_nothing(tmp_path):
    def save():
        job = Job(mesh=all_ranks()).save(tmp_path, 1)
        if dist.get_rank() == 1:
            sys.addaudithook(lambda event, details: str(details[:1]).count(".distcp") and os._exit(1))
        with pytest.raises(RuntimeError):
            job.save(tmp_path, 2)
        os._exit(7)

    (survivor, _), (victim, _) = start_ranks(2, save)
    survivor.join(60)
    victim.join(60)
    survivor.kill()
    assert survivor.exitcode == 7
    assert names_in(tmp_path) == ["step-000001"]


def kill_at_each_file_operation(pristine, scratch, step):
    """What is left of a save that is killed before its first file operation, its second, and so on."""
    for limit in itertools.count():
        directory = shutil.copytree(pristine, scratch / str(limit))
        if (child := os.fork()) == 0:
            operations = itertools.count()

            def strike(event, _, operations=operations, limit=limit):
                changes_files = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
                if changes_files and next(operations) == limit:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(strike)
            try:
                save_value(directory, step, "new")
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        yield directory
        if status == 0:
            return


def save_value(directory, step, text):
    states = {"part": Values(text=text, bytes=torch.tensor(list(text.encode())))}
    with CheckpointManager(directory, states, keep=1, background=False) as manager:
        manager.save(step)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "pruning"])
def test_a_kill_before_any_file_operation_leaves_the_old_checkpoint_or_the_new(tmp_path, step):
    def outcomes():
        save_value(tmp_path / "pristine", 1, "old")
        found = []
        for directory in kill_at_each_file_operation(tmp_path / "pristine", tmp_path, step):
            seen_by_a_reader = find_checkpoint(directory)
            seen_by_a_reader.verify()
            state = Values(text=None, bytes=torch.zeros(3, dtype=torch.long))
            with CheckpointManager(directory, {"part": state}) as manager:
                assert manager.load().manifest == seen_by_a_reader.manifest
            assert bytes(state.values["bytes"].tolist()).decode() == state.values["text"]
            assert all(name.startswith("step-") for name in names_in(directory))
            for folder in directory.iterdir():
                find_checkpoint(folder).verify()
            found.append(state.values["text"])
        return found

    (found,) = run_ranks(1, outcomes, join=False)
    assert found == sorted(found, reverse=True)
    assert found.count("old") > 8 and found.count("new") > 8


def test_a_save_does_not_read_the_kept_manifests_again(tmp_path, monkeypatch):
    read, read_manifest = [], store.read_manifest
    monkeypatch.setattr(store, "read_manifest", lambda folder: read.append(folder) or read_manifest(folder))
    save_scores(tmp_path, dict.fromkeys(range(5), 1.0), keep=20)
    assert len(save_scores(tmp_path, dict.fromkeys(range(5, 30), 2.0), keep=20)) == 21
    assert len(read) == 5 + 9  # those of the first manager, and each that is deleted, for its list of files


def test_weights_that_are_kept_for_their_score_are_never_resumed_from(tmp_path):
    with CheckpointManager(tmp_path, {"part": Values(one=torch.ones(1))}, keep=1) as manager:
        for step, score in {1: 0.9, 2: 0.8, 3: None, 4: 0.7, 5: 0.6}.items():
            manager.save(step, score=score, resumable=score is None)
        assert manager.latest().step == find_checkpoint(tmp_path).step == 3
    # A resume from step 3 would drop step 5, and step 2 would be the best again.
    assert sorted(os.listdir(tmp_path)) == ["step-000003", "weights-step-000002", "weights-step-000005"]
    assert find_checkpoint(tmp_path, best=True).step == 5
