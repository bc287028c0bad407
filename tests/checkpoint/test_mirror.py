"""checkpoint.mirror. What needs no training is tested with a CheckpointManager around one small layer."""

import logging
import os
import shutil
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import fsspec
import pytest
import torch

from harness.processes import wait_for
from harness.servers import KEY, SECRET, S3Server, free_ports, s3_environment
from tests.support.runs import assert_same_run, logged, status, tiny_config, train
from tests.support.stores import FaultyStore
from torchft import CheckpointManager, ModelState, Trainer
from torchft.checkpoint import mirror as mirror_module
from torchft.checkpoint import mirror_access, store
from torchft.checkpoint.mirror import Mirror
from torchft.cli.main import main
from torchft.config.config import shipped_configs
from torchft.errors import CheckpointError, ConfigError, StorageError
from torchft.pretrained.destination import staged_export
from torchft.run_dir import EXPORT_RECORD, RunDirectory
from torchft.urls import without_credentials

PASSWORD = "hunter2hunter2"


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    fsspec.register_implementation("faulty", FaultyStore, clobber=True)
    monkeypatch.setattr(FaultyStore, "hook", None)
    monkeypatch.setattr(mirror_access, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(mirror_access, "_LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(mirror_access, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(mirror_module, "_BEHIND_SECONDS", 0)
    for name, value in s3_environment(free_ports(1)[0]).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


class Saver:
    """Saves and mirrors as the Trainer does."""

    def __init__(self, run, remote, keep, timeout):
        run.mkdir(exist_ok=True)
        self.directory, self.layer = RunDirectory(str(run)), torch.nn.Linear(2, 2)
        self.mirror = Mirror(f"faulty://{remote}", self.directory, keep, timeout)
        self.manager = CheckpointManager(
            run / "checkpoints",
            {"model": ModelState(self.layer)},
            keep=keep,
            background=False,
            on_commit=lambda checkpoint: self.mirror.upload(checkpoint.path),
        )

    def save(self, step, score=None, *, resumable=True, weight=None):
        torch.nn.init.constant_(self.layer.weight, weight or step)
        (self.directory.path / "metrics.jsonl").write_text(f"up to {step}")
        self.manager.save(step, score=score, resumable=resumable)
        self.directory.write_status("running", step, 100, step if resumable else None)

    def write_eval(self, step, text):
        (folder := self.directory.path / "evals").mkdir(exist_ok=True)
        (folder / ".new").write_text(text)
        (folder / ".new").replace(folder / f"step-{step:06d}.jsonl")

    def wait(self):
        wait_for(lambda: not (self.mirror._pending or self.mirror._sending))


def restore(mirror, local):
    try:
        mirror.fetch(local, has_saved=local is not None)
    except Exception:
        mirror.abandon()
        raise
    mirror.install()


@contextmanager
def saving(run, remote, keep=2, timeout=60):
    saver = Saver(run, remote, keep, timeout)
    with saver.manager:
        restore(saver.mirror, saver.manager.latest())
        saver.mirror.upload()
        try:
            yield saver
        finally:
            saver.mirror.close()


def save_steps(run, remote, *steps):
    with saving(run, remote) as saver:
        for step in steps:
            saver.save(step)


def restored(run, remote):
    """The checkpoints that an empty disk gets."""
    shutil.rmtree(run, ignore_errors=True)
    run.mkdir()
    restore(Mirror(f"file://{remote}", RunDirectory(str(run)), 2, 60), None)
    return checkpoints(run)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoints/*"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def damage(file):
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def fail(operation, path):
    raise ConnectionError(f"no route to faulty://me:{PASSWORD}@{path} with {PASSWORD}")


@contextmanager
def hanging(on=lambda operation, path: True):
    """Yields an event that is set once an operation hangs."""
    held, released = threading.Event(), threading.Event()

    def hang(operation, path):
        if on(operation, path):
            held.set()
            assert released.wait(60)

    FaultyStore.hook = hang
    try:
        yield held
    finally:
        released.set()


def mirrored_config(run, url, overrides=None):
    settings = {"checkpoint.mirror": url, "checkpoint.every_steps": 1, "checkpoint.keep": 2}
    return tiny_config(run, None, settings | {"train.global_batch_size": 2} | (overrides or {}))


def with_evaluation(tmp_path):
    lines = (shipped_configs() / "data" / "harbour_eval.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "eval.jsonl").write_text("".join(lines[:2]))
    return {"data.eval": str(tmp_path / "eval.jsonl"), "eval.every_steps": 1, "export.final": True}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_empty_disk_resumes_and_the_mirror_ends_as_a_copy_of_the_run(tmp_path, run, remote, ranks):
    settings = with_evaluation(tmp_path)
    train(mirrored_config(tmp_path / "calm", None, settings), ranks)
    config = mirrored_config(run, f"file://{remote}", settings)
    train(config, ranks, stop_at=2)
    shutil.rmtree(run)
    assert [metrics.step for metrics in train(config, ranks)] == [3, 4]
    assert_same_run(tmp_path / "calm", run)
    assert logged(run, "eval_loss") == logged(tmp_path / "calm", "eval_loss")
    assert contents(remote) == contents(run)
    assert {"config.toml", "metrics.jsonl", "export/model.safetensors"} <= contents(remote).keys()
    assert store.find_checkpoint(remote).score == logged(run, "eval_loss")[-1]


def test_a_store_cut_off_at_any_operation_restores_a_whole_run(tmp_path, run, remote):
    """With one checkpoint kept, a best step's weights, and a step that is saved twice."""
    cuts = []

    def copy_the_store(operation, path):
        if operation in ("put", "mv", "rm") and remote.exists():
            cuts.append(shutil.copytree(remote, tmp_path / f"cut-{len(cuts)}"))

    with saving(run, remote, keep=1) as saver:
        saver.save(1)
        saver.wait()
        with hanging() as held:
            saver.mirror.upload()
            assert held.wait(60)
            saver.write_eval(2, "two")
            saver.save(2, 0.5, resumable=False)
            saver.save(3)
            FaultyStore.hook = copy_the_store
        saver.wait()
        saver.save(3, weight=7)
    seen = set()
    for cut in cuts:
        seen.add(names := tuple(restored(run, cut)))
        if "step-000003" in names:
            assert (run / "metrics.jsonl").read_text() == "up to 3"
            assert (run / "evals/step-000002.jsonl").read_text() == "two"
    assert seen == {("step-000001",), ("step-000003", "weights-step-000002")}
    assert checkpoints(remote) == ["step-000003", "weights-step-000002"]


def test_the_manifest_goes_last_and_alone_when_it_is_amended(run, remote):
    written = []
    FaultyStore.hook = lambda operation, path: operation in ("put", "mv") and written.append(Path(path))
    with saving(run, remote) as saver:
        saver.save(1)
        saver.wait()
        saver.manager.amend(1, metadata={}, score=0.25, parts=[])
    names = [path.name for path in written if path.parent.name == "step-000001"]
    assert names == [*store.find_checkpoint(run).manifest.files, *[".manifest.json.new", "manifest.json"] * 2]
    assert store.find_checkpoint(remote).score == 0.25


@pytest.mark.parametrize("resumable", [True, False])
def test_it_prunes_as_the_disk_does_and_restores_the_best(run, remote, resumable):
    best = "step-000002" if resumable else "weights-step-000002"
    with saving(run, remote) as saver:
        for step, score in enumerate([3, 1, 2, 2, 2], 1):
            saver.save(step, score, resumable=resumable or step > 2)
            saver.wait()
            assert checkpoints(remote) == checkpoints(run)
    assert checkpoints(remote) == sorted([best, "step-000004", "step-000005"])
    assert restored(run, remote) == sorted([best, "step-000005"])


def test_what_came_after_the_checkpoint_is_not_restored_and_leaves_the_mirror(run, remote):
    with saving(run, remote) as saver:
        saver.save(1)
        saver.write_eval(2, "abandoned")
        saver.save(2, 0.5, resumable=False)
    assert checkpoints(remote) == ["step-000001", "weights-step-000002"] and contents(remote / "evals")
    assert restored(run, remote) == ["step-000001"] and not contents(run / "evals")
    save_steps(run, remote, 3)
    assert checkpoints(remote) == ["step-000001", "step-000003"] and not contents(remote / "evals")


def test_each_evaluation_is_sent_once_and_restored(run, remote):
    sent = []
    FaultyStore.hook = lambda operation, path: operation == "mv" and "/evals/" in path and sent.append(path)
    for steps in ([1, 2], [3]):
        with saving(run, remote) as saver:
            for step in steps:
                saver.write_eval(step, f"of {step}")
                saver.save(step)
                saver.wait()
        before = contents(run / "evals")
        restored(run, remote)
        assert contents(run / "evals") == before
    assert len(sent) == len(before) == 3
    with saving(run, remote) as saver:
        saver.write_eval(3, "taken again")
    assert (remote / "evals/step-000003.jsonl").read_text() == "taken again"


@pytest.mark.parametrize(
    ("file", "harm"), [("__0_0.distcp", damage), ("__0_0.distcp", Path.unlink), ("manifest.json", damage)]
)
def test_a_damaged_checkpoint_is_passed_over_and_then_replaced(run, remote, caplog, file, harm):
    save_steps(run, remote, 1, 2)
    harm(remote / "checkpoints/step-000002" / file)
    shutil.rmtree(run)
    with saving(run, remote) as saver:
        assert checkpoints(run) == ["step-000001"]
        assert f"step-000002 is damaged: {file}" in caplog.text and "PASSED OVER" in caplog.text
        saver.save(2)
    assert restored(run, remote) == ["step-000002"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [(lambda folder: damage(folder / "tensors.json"), "every checkpoint"), (shutil.rmtree, "are gone")],
)
def test_a_mirror_that_has_lost_its_checkpoints_is_no_start_from_zero(run, remote, harm, message):
    save_steps(run, remote, 1)
    harm(remote / "checkpoints/step-000001")
    before = contents(remote)
    with pytest.raises(CheckpointError, match=message):
        restored(run, remote)
    assert (contents(run), contents(remote)) == ({}, before)


def test_a_disk_that_is_behind_takes_the_mirrors_checkpoint(tmp_path, run, remote):
    save_steps(run, remote, 1)
    old = shutil.copytree(run, tmp_path / "old")
    save_steps(run, remote, 2)
    save_steps(old, remote)
    assert checkpoints(old) == ["step-000001", "step-000002"]
    assert (old / "metrics.jsonl").read_text() == "up to 2"


def test_a_run_that_could_not_read_its_mirror_does_not_set_it_back(tmp_path, run, remote, caplog):
    save_steps(run, remote, 1)
    old = shutil.copytree(run, tmp_path / "old")
    save_steps(run, remote, 5)
    before, FaultyStore.hook = contents(remote), fail
    with saving(old, remote) as saver:
        assert "Going on from the local disk" in caplog.text
        FaultyStore.hook = None
        saver.save(2)
        wait_for(lambda: "step 5" in (saver.mirror._cause or ""))
    assert "FAILED: it holds step 5" in caplog.text
    assert contents(remote) == before


@pytest.mark.parametrize("lost_its_checkpoints", [False, True])
def test_another_runs_mirror_is_refused(tmp_path, run, remote, lost_its_checkpoints):
    save_steps(tmp_path / "other", remote, 5)
    save_steps(run, tmp_path / "own", 1)
    if lost_its_checkpoints:
        shutil.rmtree(run / "checkpoints")
    before = contents(run), contents(remote)
    with pytest.raises(ConfigError, match="holds another run"):
        save_steps(run, remote)
    assert (contents(run), contents(remote)) == before


@pytest.mark.slow
def test_an_empty_disk_refuses_the_mirror_of_another_config_and_stays_empty(tmp_path, run, remote):
    scored = {"data.eval_fraction": 0.02, "eval.metrics": ["exact_match"], "eval.max_tokens": 1}
    train(mirrored_config(tmp_path / "other", f"file://{remote}", {"train.steps": 1} | scored))
    before = contents(remote)
    assert "evals/step-000000.jsonl" in before
    with pytest.raises(ConfigError, match=r"(?s)holds another run.*run\.seed"):
        train(mirrored_config(run, f"file://{remote}", {"run.seed": 5}))
    assert (contents(run), contents(remote)) == ({}, before)


@pytest.mark.parametrize(
    "name", ["config.toml", "checkpoints/step-000001/manifest.json", "evals/a", "export/a"]
)
def test_a_foreign_folder_is_refused(run, remote, name):
    (remote / name).parent.mkdir(parents=True)
    (remote / name).write_text("theirs")
    with pytest.raises(ConfigError, match="holds another run"):
        train(mirrored_config(run, f"file://{remote}"))
    assert (contents(run), contents(remote)) == ({}, {name: b"theirs"})


def test_a_run_that_never_saved_is_replaced_and_then_writes_no_more(tmp_path, run, remote, caplog):
    with saving(tmp_path / "first", remote) as first:
        first.wait()
        save_steps(run, remote, 1)
        assert "is replaced" in caplog.text
        before = contents(remote)
        first.save(2)
    assert "FAILED" in caplog.text and "holds another run" in caplog.text
    assert contents(remote) == before


def test_a_store_that_was_emptied_is_filled_again(run, remote):
    with saving(run, remote) as saver:
        saver.save(1)
        saver.wait()
        shutil.rmtree(remote)
    assert contents(remote) == contents(run)


def test_an_export_replaces_only_what_an_export_wrote(run, remote):
    for step, name in enumerate(["old.safetensors", "new.safetensors"]):
        with saving(run, remote) as saver:
            shutil.rmtree(run / "export", ignore_errors=True)
            (run / "export").mkdir()
            (run / "export" / name).write_text(name)
            (run / "export" / EXPORT_RECORD).write_text(f'{{"files": ["{name}"], "step": {step}}}')
            saver.save(step)
            saver.mirror.upload(run / "export")
        if step == 0:
            (remote / "export/notes.txt").write_text("mine")
    assert contents(remote / "export") == contents(run / "export") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("last_step", [1, 2])
def test_a_file_that_was_edited_in_the_mirrors_export_is_kept(run, remote, last_step):
    def export_and_upload(step):
        with saving(run, remote) as saver:
            with staged_export(run / "export", step) as folder:
                for name in "README.md", "config.json", "tokenizer.json":
                    (folder / name).write_text(f"{name} of step {step}")
            saver.save(step)
            saver.mirror.flush(run / "export")

    export_and_upload(1)
    (remote / "export/README.md").write_text("My card")
    (remote / "export/config.json").write_text("config.js")  # cut short
    export_and_upload(last_step)
    assert contents(remote / "export") == contents(run / "export") | {"README.md.bak": b"My card"}


def test_an_empty_disk_with_an_unreadable_store_is_an_error(run, remote, monkeypatch):
    save_steps(run, remote, 1)
    shutil.rmtree(run)
    FaultyStore.hook = fail
    with pytest.raises(StorageError, match="may hold this run: no route") as raised:
        train(mirrored_config(run, f"faulty://me:{PASSWORD}@{remote}"))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert contents(run) == {}


@pytest.mark.parametrize("hangs_at", ["ls", "get"])
def test_a_start_does_not_wait_for_ever(run, remote, hangs_at):
    save_steps(run, remote, 1)
    shutil.rmtree(run)
    with hanging(lambda operation, _: operation == hangs_at), pytest.raises(StorageError, match="no answer"):
        restore(Saver(run, remote, 2, timeout=0.2).mirror, None)


def test_a_download_is_tried_again(run, remote, monkeypatch, caplog):
    monkeypatch.setattr(mirror_access, "_PATIENCE_SECONDS", 60)
    save_steps(run, remote, 1)
    shutil.rmtree(run)
    faults = iter([True, True])
    FaultyStore.hook = lambda operation, path: operation == "get" and next(faults, False) and fail("", path)
    save_steps(run, remote)
    assert checkpoints(run) == ["step-000001"] and "Trying again" in caplog.text


@pytest.mark.slow
def test_no_step_waits_for_a_store_that_hangs(run, remote, caplog):
    in_an_upload = hanging(lambda operation, path: operation == "put" and path.endswith(".distcp"))
    config = mirrored_config(run, f"faulty://{remote}", {"checkpoint.background": False, "train.steps": 5})
    with Trainer(config) as trainer:
        steps = trainer.steps()
        with in_an_upload as held:
            next(steps)
            assert held.wait(60)
            assert [next(steps).step for _ in range(4)] == [2, 3, 4, 5]
            assert not list(remote.glob("checkpoints/*/manifest.json"))
            assert "checkpoints behind" in caplog.text
        assert list(steps) == []
    assert "cannot upload" not in caplog.text  # though step 1 was pruned in mid-upload
    assert contents(remote) == contents(run)


def test_a_failing_store_is_warned_of_once_and_catches_up(run, remote, monkeypatch, caplog):
    monkeypatch.setattr(mirror_access, "_PATIENCE_SECONDS", 60)
    attempts = []
    with saving(run, remote) as saver:
        FaultyStore.hook = lambda *details: attempts.append(details) or fail(*details)
        for step in (1, 2, 3):
            saver.save(step)
        wait_for(lambda: len(attempts) > 3)
        FaultyStore.hook = None
    assert caplog.text.count("cannot upload") == 1 and "FAILED" not in caplog.text
    assert contents(remote) == contents(run)


def test_exit_waits_for_a_slow_upload_that_follows_a_failure(run, remote, caplog):
    caplog.set_level(logging.INFO, "torchft")
    retrying = threading.Event()

    def slow(operation, path):
        retrying.set()
        wait_for(lambda: "waiting for the upload" in caplog.text)

    with saving(run, remote) as saver:
        FaultyStore.hook = fail
        saver.save(1)
        wait_for(lambda: "cannot upload" in caplog.text)
        FaultyStore.hook = slow
        assert retrying.wait(60)
    assert "FAILED" not in caplog.text
    assert contents(remote) == contents(run)


def test_exit_gives_up_on_a_store_that_hangs(run, remote, caplog):
    with hanging(lambda operation, _: operation == "put"), saving(run, remote, timeout=0.5) as saver:
        saver.save(1)
    assert "FAILED: no answer" in caplog.text
    wait_for(lambda: "torchft-mirror" not in {thread.name for thread in threading.enumerate()})
    assert checkpoints(remote) == []


@pytest.mark.slow
def test_a_failed_last_upload_is_said_and_made_good_and_no_password_is_shown(run, remote, capfd, monkeypatch):
    logger = logging.getLogger("torchft")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger.getChild("metrics"), "level", logging.NOTSET)
    monkeypatch.setattr(logger, "level", logger.level)
    command = ["train", "--config=debug.toml", f"--run.dir={run}", "--train.steps=2", "--data.eval=none"]
    command.append(f"--checkpoint.mirror=faulty://me:{PASSWORD}@{remote}")
    FaultyStore.hook = lambda operation, path: operation == "put" and "/export/" in path and fail("", path)
    assert main(command) == 1
    output = "".join(capfd.readouterr())
    assert f"error: the last upload to faulty://{remote} FAILED: no route" in output
    assert status(run)["state"] == "failed" and status(remote)["state"] != "finished"

    FaultyStore.hook = None
    assert main(command) == 0
    assert contents(remote) == contents(run) and (remote / "export/model.safetensors").exists()
    assert PASSWORD not in output + "".join(capfd.readouterr())
    assert [name for name, content in contents(run).items() if PASSWORD.encode() in content] == []
    assert f'mirror = "faulty://{remote}"' in (run / "config.toml").read_text()


@pytest.mark.slow
def test_the_status_is_finished_only_once_the_mirror_is_whole_and_failed_if_it_breaks(run, remote):
    config = mirrored_config(run, f"faulty://{remote}", {"train.steps": 1, "export.final": True})
    states = set()
    FaultyStore.hook = lambda operation, path: (
        operation == "put" and "status.json" not in path and states.add(status(run)["state"])
    )
    train(config)
    assert states == {"running"} and status(remote)["state"] == "finished"
    FaultyStore.hook = fail
    with pytest.raises(StorageError, match="FAILED"):
        train(config)
    assert status(run)["state"] == "failed"
    FaultyStore.hook = None
    assert train(config) == [] and contents(remote) == contents(run) and status(run)["state"] == "finished"


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_files_that_the_mirror_has_lost_are_sent_again(run, remote, harm, while_running):
    def lose_files():
        for pattern in ("*.distcp", "*.safetensors", "*.jsonl", "mirror_id"):
            for file in remote.rglob(pattern):
                harm(file)

    with saving(run, remote) as saver:
        (run / "export").mkdir()
        (run / "export/model.safetensors").write_text("weights")
        (run / "export" / EXPORT_RECORD).write_text('{"files": ["model.safetensors"], "step": 2}')
        saver.write_eval(1, "one")
        saver.save(1)
        saver.save(2)
        saver.mirror.flush(run / "export")
        lose_files()
        if while_running:
            saver.mirror.flush(run / "export")
            assert contents(remote) == contents(run)
    with saving(run, remote) as saver:
        saver.mirror.flush(run / "export")
    assert contents(remote) == contents(run)


def test_the_mirror_gives_back_the_best_step_and_the_logs_that_the_disk_has_lost(run, remote):
    with saving(run, remote) as saver:
        (run / "rollouts.jsonl").write_text("replies")
        saver.save(1, 0.5, resumable=False)
        saver.save(2, 0.7)
    before = contents(run)
    damage(run / "checkpoints/weights-step-000001/__0_0.distcp")
    (run / "rollouts.jsonl").unlink()
    save_steps(run, remote)
    shutil.rmtree(run / "checkpoints/damaged-weights-step-000001")
    assert contents(run) == contents(remote) == before


@pytest.mark.slow
def test_a_damaged_disk_resumes_from_the_mirror_and_a_refused_start_changes_nothing(tmp_path, run, remote):
    config = mirrored_config(run, str(remote), {"checkpoint.keep": 1})
    train(config, stop_at=1)
    behind = shutil.copytree(run, tmp_path / "behind")
    train(config, stop_at=2)
    damage(run / "checkpoints/step-000002/__0_0.distcp")
    for folder in (behind, run):
        before = contents(folder), contents(remote)
        with pytest.raises(ConfigError, match=r"(?s)step 2 of checkpoint\.mirror.*optimizer\.lr"):
            train(config.replace({"run.dir": str(folder), "optimizer.lr": 0.5}))
        assert (contents(folder), contents(remote)) == before
    assert [metrics.step for metrics in train(config)] == [3, 4]
    assert checkpoints(run) == ["damaged-step-000002", "step-000004"] and logged(run, "step") == [1, 2, 3, 4]


def test_replies_to_private_data_stay_private_in_a_folder_and_on_the_way_back(run, remote):
    with saving(run, remote) as saver:
        (run / "rollouts.jsonl").touch(0o600)
        (run / "evals").mkdir(0o700)
        saver.write_eval(1, "one")
        saver.save(1)
    restored(run, remote)
    for name in ("rollouts.jsonl", "evals/step-000001.jsonl"):
        assert {(folder / name).stat().st_mode & 0o077 for folder in (run, remote)} == {0}


def test_pruning_the_mirror_leaves_a_users_file(run, remote):
    save_steps(run, remote, 1)
    (remote / "checkpoints/step-000001/notes.txt").write_text("mine")
    save_steps(run, remote, 2, 3)
    assert contents(remote) == contents(run) | {"checkpoints/step-000001/notes.txt": b"mine"}


@pytest.mark.parametrize("says_so", [False, True])
def test_a_store_that_will_not_delete_gets_the_uploads_and_a_warning(
    run, remote, monkeypatch, caplog, says_so
):
    def refuse(self, path, **options):
        if says_so:
            raise PermissionError(path)

    monkeypatch.setattr(FaultyStore, "rm", refuse)
    save_steps(run, remote, 1)
    save_steps(run, remote, 2, 3)
    assert "would not delete checkpoints/step-000001/" in caplog.text and "FAILED" not in caplog.text
    assert restored(run, remote) == ["step-000003"]


def test_an_empty_folder_that_lists_itself_is_empty(tmp_path, run, monkeypatch):
    listing = FaultyStore.ls

    def with_marker(self, path, **options):
        return [*listing(self, path, **options), {"name": f"{path.rstrip('/')}/", "type": "file", "size": 0}]

    monkeypatch.setattr(FaultyStore, "ls", with_marker)
    ((remote := tmp_path / "export") / "checkpoints").mkdir(parents=True)
    save_steps(run, remote, 1)
    assert contents(remote) == contents(run)


def test_a_time_limit_leaves_room_for_the_last_upload(run, remote, monkeypatch):
    config = mirrored_config(run, str(remote), {"run.max_minutes": 60, "checkpoint.every_steps": None})
    monkeypatch.setattr(mirror_module, "_BYTES_PER_SECOND", 1)
    assert len(train(config)) == 1 and status(remote)["checkpoint"] == 1


def test_the_upload_is_estimated_from_those_before_it(run, remote, monkeypatch):
    clock = [0]
    for module in (mirror_module, mirror_access):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    FaultyStore.hook = lambda operation, path: operation == "put" and ".distcp" in path and clock.append(20)
    with saving(run, remote) as saver:
        saver.save(1)
        saver.wait()
        assert saver.mirror.seconds_to_finish(0) == 30


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:a/b+c@d?e@bucket/run", "s3://bucket/run"),
        ("https://token@host/run?sig=1", "https://host/run"),
        ("simplecache::s3://key:secret@bucket/run", "simplecache::s3://bucket/run"),
        ("sftp://me:secret@host:22/run", "sftp://host:22/run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("/mnt/what?/a@b", "/mnt/what?/a@b"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert without_credentials(url) == shown


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"nowhere://me:{PASSWORD}@bucket/run", "Protocol not known"),
        (f"s3:/me:{PASSWORD}@bucket/run", "lacks a slash"),
        (f"s3://bucket/run?token={PASSWORD}", "takes no query"),
        (f"file://me:{PASSWORD}@/folder", "takes no query or such credentials"),
        ("s3://bucket/run[12]", r"has \* or \["),
        ("run/copy", "inside run.dir"),
    ],
)
def test_a_url_that_cannot_work_is_refused(tmp_path, run, monkeypatch, url, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message) as raised:
        train(mirrored_config(run, url))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert contents(tmp_path) == {}


@pytest.mark.slow
@pytest.mark.skipif("TORCHFT_TEST_WEED" not in os.environ, reason="TORCHFT_TEST_WEED does not name seaweedfs")
def test_against_an_s3_server(tmp_path, run, remote):
    def command(url, *flags):
        flags += (f"--run.dir={run}", f"--checkpoint.mirror={url}", "--checkpoint.every_steps=1")
        words = [sys.executable, "-m", "torchft", "train", "--config=debug.toml", *flags]
        environment = os.environ | server.environment | {"AWS_SECRET_ACCESS_KEY": "not this one"}
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert "s3cr3t" not in output and "Traceback" not in output and "Unclosed" not in output, output
        return done.returncode, output

    with S3Server(os.environ["TORCHFT_TEST_WEED"], tmp_path / "server") as server:
        assert command(f"s3://{KEY}:{SECRET}@bucket/run", "--train.steps=2")[0] == 0
        shutil.rmtree(run)
        for url, cause in {f"{KEY}:s3cr3t@bucket": "signature", f"{KEY}:{SECRET}@typo": "not exist"}.items():
            code, output = command(f"s3://{url}/run")
            assert code != 0 and "may hold this run" in output and cause in output, output
        code, output = command(f"s3://{KEY}:{quote(SECRET, safe='')}@bucket/run", "--train.steps=6")
        assert code == 0 and "resuming from the checkpoint of step 2" in output, output
        server.client().get("bucket/run", str(remote), recursive=True)
    assert contents(remote) == contents(run)
    assert [name for name, content in contents(run).items() if b"s3cr3t" in content] == []
