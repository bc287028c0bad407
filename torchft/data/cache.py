"""Tokenizes data once: into a folder named after everything that decides its contents."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from torchft.data.encoder import COUNTS, Encoder
from torchft.data.progress import show_progress
from torchft.data.sources import Chunk, Source
from torchft.data.store import Store, StoreWriter
from torchft.data.workers import Workers, worker_count
from torchft.errors import DataError, StorageError

log = logging.getLogger(__name__)
_VERSION = 1  # raise it whenever the same records and options would give other files


def open_store(entries: list[list[Source]], encoder: Encoder, cache_dir: str | None) -> Store:
    """The tokens of `entries`. Of processes that ask at once, one builds and the others wait for it."""
    facts = [_VERSION, encoder.facts(), [[source.digest for source in entry] for entry in entries]]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
    root = Path(cache_dir or os.environ.get("TORCHFT_CACHE") or "~/.cache/torchft").expanduser()
    folder = root / "tokens" / key
    if store := _try_open(folder):
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            _acquire(lock.fileno())
            return _try_open(folder) or _build(folder, entries, encoder)
    except OSError as error:
        cause = StorageError.writing(root, error)
        raise StorageError(f"{cause}. Set data.cache_dir to another folder for tokenized data") from None


def _try_open(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        return None


def _acquire(lock: int) -> None:
    """The system frees the lock when its holder dies, so that waiting needs no time limit."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.info("waiting for another process, which is tokenizing the same data")
        fcntl.flock(lock, fcntl.LOCK_EX)


def _build(folder: Path, entries: list[list[Source]], encoder: Encoder) -> Store:
    if folder.exists():
        log.warning("the tokenized data in %s is damaged, and is made again", folder)
        shutil.rmtree(folder)
    # Some shared file systems lock within a node only. Then each node builds, and the first to end wins.
    draft = folder.with_name(f"{folder.name}.draft-{socket.gethostname()}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        _write(StoreWriter(draft), entries, encoder)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Store(folder)


def _write(writer: StoreWriter, entries: list[list[Source]], encoder: Encoder) -> None:
    total, done = sum(source.size for entry in entries for source in entry), 0

    def chunks(entry: list[Source], report: Callable[[int], None]) -> Iterator[Chunk]:
        nonlocal done
        for source in entry:
            for chunk, position in source.chunks():
                report(done + position)
                yield chunk
            done += source.size

    with closing(Workers(encoder, worker_count(total))) as workers, show_progress(total) as report:
        for entry in entries:
            counts_before, faults_before = writer.counts.copy(), len(writer.faults)
            if not writer.add_entry(workers.encode(chunks(entry, report))):
                raise _nothing_to_learn(entry, writer.counts - counts_before, writer.faults[faults_before:])
        writer.finish()


def _nothing_to_learn(entry: list[Source], counts: Counter[str], faults: list[str]) -> DataError:
    name = entry[0].name + (f" (and {len(entry) - 1} more)" if len(entry) > 1 else "")
    if not counts["records"]:
        return DataError(f"{name} is empty: it has no records")
    reasons = "; ".join(f"{counts[key]} {words}" for key, words in COUNTS.items() if counts[key])
    lines = [f"{name} leaves no supervised token to train on. Of its {counts['records']} records: {reasons}"]
    if counts["cut_off"] or counts["overlong"]:
        lines.append("Raise data.max_seq_len.")
    if counts["unsupervised"]:
        lines.append("A chat needs an assistant's turn, and a text must not be blank.")
    return DataError("\n".join(lines + faults[:1]))
