import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import flip_byte
from tests.support.data import chat, learned, open_tokenizer, stock_template, texts, tokenize, write_jsonl
from tests.support.ranks import run_ranks, start_ranks
from torchft.cli.main import main
from torchft.data import cache, files, workers
from torchft.data.cache import CacheWriter
from torchft.errors import DataError, StorageError, TorchftError

RECORDS = [chat(f"Q{number}", f"A{number}") for number in range(300)]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Lists what is in this test's own cache."""
    monkeypatch.setenv("TORCHFT_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache/tokens").glob("*/"))


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(cache, "worker_count", lambda size: 2)
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 500)


def test_the_key_is_content_tokenizer_template_and_options(tmp_path, folders):
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS[:2])
    tokenize(file, template_date="2020-01-01")
    tokenize(
        write_jsonl(tmp_path / "copy.jsonl", RECORDS[:2]), seed=5, shuffle=False, template_date="2021-01-01"
    )
    assert len(folders()) == 1
    tokenize(file, max_seq_len=99)
    tokenize(file, system="Be brief.")
    tokenize(file, open_tokenizer(add_tokens=["Q1"]))
    tokenize(file, open_tokenizer(template=stock_template("smollm2")))
    assert len(folders()) == 5
    times = file.stat()
    file.write_text(file.read_text().replace("A1", "B1"))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "B1" in texts(file)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHFT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.cache_root(None) == Path.home() / ".cache/torchft"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_root(None) == tmp_path / "torchft"


def test_a_second_start_tokenizes_nothing(folders, monkeypatch):
    first = tokenize(RECORDS)
    monkeypatch.delattr(cache, "_write")
    assert tokenize(RECORDS).fingerprint == first.fingerprint


@pytest.mark.parametrize("name", ["tokens", "rank", "facts"])
def test_a_damaged_cache_is_made_again(folders, caplog, name):
    expected = texts(RECORDS)
    os.truncate(folders()[0] / name, 40)
    assert texts(RECORDS) == expected
    assert "damaged" in caplog.text


def test_a_failed_build_leaves_nothing(folders):
    with pytest.raises(DataError):
        tokenize([*RECORDS, {}])
    assert folders() == []


def test_a_cache_that_cannot_be_written_names_the_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"data\.cache_dir"):
        tokenize(RECORDS, cache_dir=str(tmp_path / "file"))


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    source = files.FileSource(write_jsonl(tmp_path / "a.jsonl", RECORDS))
    write_jsonl(tmp_path / "a.jsonl", RECORDS[:5])
    with pytest.raises(DataError, match="changed while"):
        list(source.chunks())


@pytest.mark.slow
def test_of_racing_ranks_one_builds(tmp_path, folders):
    def race():
        finish = CacheWriter.finish

        def slowly(*arguments):
            (tmp_path / f"built-{os.getpid()}").touch()
            time.sleep(0.5)
            finish(*arguments)

        CacheWriter.finish = slowly
        return tokenize(RECORDS).fingerprint

    assert run_ranks(3, race) == [tokenize(RECORDS).fingerprint] * 3
    assert len(list(tmp_path.glob("built-*"))) == len(folders()) == 1


@pytest.mark.slow
def test_a_killed_build_is_replaced(folders):
    def die():
        CacheWriter.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tokenize(RECORDS)

    ((process, _),) = start_ranks(1, die, join=False)
    process.join()
    assert process.exitcode == -signal.SIGKILL and "staging" in folders()[0].name
    assert len(tokenize(RECORDS)) == 300
    assert ["staging" in folder.name for folder in folders()] == [False]


def test_small_data_starts_no_process(folders, monkeypatch):
    monkeypatch.delattr("loky.ProcessPoolExecutor")
    assert len(tokenize(RECORDS)) == 300


@pytest.mark.slow
def test_workers_give_the_same_result_and_the_first_fault(tmp_path, request):
    alone = tokenize(RECORDS, cache_dir=str(tmp_path))
    request.getfixturevalue("two_workers")
    assert tokenize(RECORDS, cache_dir=str(tmp_path / "other")).fingerprint == alone.fingerprint
    with pytest.raises(DataError, match="index 200: its columns"):
        tokenize([*RECORDS[:200], *[{"a": "b" * 600}] * 9])


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error():
    with pytest.raises(TorchftError, match="out of memory"), workers.parallel_map(os._exit, 2) as run:
        list(run([1]))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_group_is_for_the_parent_and_leaves_no_worker(stop):
    script = """
import os, signal
from torchft.data.workers import parallel_map
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with parallel_map(os.system, 2) as run:
        list(run(["echo $PPID; exec sleep 1 >&- 2>&-"] * 99))
except KeyboardInterrupt:
    print("interrupted")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as parent:
        started = set()
        while len(started) < 2:
            started.add(int(parent.stdout.readline()))
        assert parent.pid not in map(os.getpgid, started)
        os.killpg(parent.pid, stop)
        output, errors = parent.communicate(timeout=60)  # the pipes stay open while a worker lives
    if stop == signal.SIGINT:
        assert output.endswith("interrupted\n") and errors == ""
        assert not any(map(psutil.pid_exists, started))


@pytest.mark.slow
def test_workers_do_not_run_an_unguarded_script_again(tmp_path, folders):
    script = f"""
import sys, threading
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support.data import tokenize
from torchft.data import cache
print("started")
cache.worker_count = lambda size: 2
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(len(tokenize({json.dumps(RECORDS)})), "torch" in sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\n300 False\n", "")


@pytest.mark.parametrize(
    "name", ["tokens", "mask", "lengths", "supervised", "starts", "rank", "shared", "checksums", "facts"]
)
def test_damage_that_keeps_a_files_size_is_noticed_and_repaired(folders, caplog, name):
    def contents():
        dataset = tokenize(RECORDS)
        index = dataset.index(dataset.ids)
        return learned(RECORDS), texts(RECORDS), [column.tolist() for column in vars(index).values()]

    expected = contents()
    flip_byte(folders()[0] / name)
    assert contents() == expected and caplog.text.count("is damaged") == 1


def test_a_step_verifies_only_what_it_reads(folders, caplog):
    tokenize(RECORDS)
    flip_byte(folders()[0] / "tokens", -1)
    dataset = tokenize(RECORDS)
    dataset.example(0)
    assert not caplog.text
    dataset.example(299)
    assert "is damaged" in caplog.text


def test_a_cache_that_is_cut_short_during_a_run_is_made_again(tmp_path, folders, caplog):
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    one, other = tokenize(file), tokenize(file)  # as two ranks
    expected = one.example(299).sequences[0].tokens.tolist()
    for path in folders()[0].iterdir():
        os.truncate(path, 0)
    assert [each.example(299).sequences[0].tokens.tolist() for each in (one, other)] == [expected] * 2
    assert caplog.text.count("is damaged") == 1
    os.truncate(folders()[0] / "tokens", 0)
    write_jsonl(file, RECORDS[::-1])
    with pytest.raises(DataError, match="changed"):
        one.example(299)


def test_the_command_lists_and_prunes(tmp_path, folders, capsys):
    old, new = (
        tokenize(write_jsonl(tmp_path / f"{name}.jsonl", RECORDS[:size]))
        for name, size in [("old", 2), ("new", 3)]
    )
    (stale,) = [entry.folder for entry in cache.list_cache(None) if "old.jsonl" in entry.sources[0]]
    os.utime(stale, (0, time.time() - 10 * 86400))
    assert main(["cache"]) == 0 and re.search(r"new\.jsonl\n.*old\.jsonl\n", capsys.readouterr().out)
    assert main(["cache", "--prune", "7"]) == 0 and stale not in folders() and len(folders()) == 1
    assert main(["cache", "--prune"]) == 0 and folders() == []
    assert old.example(1) and new.example(2)  # a live run keeps its open files
