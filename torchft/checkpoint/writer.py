"""One save, from a snapshot to a committed folder of ordinary DCP files. It may run in its own thread."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from torchft import __version__
from torchft.atomic_write import replacing
from torchft.checkpoint import store
from torchft.checkpoint.manifest import MANIFEST, FileEntry, Manifest
from torchft.checkpoint.snapshot import Snapshot
from torchft.checkpoint.store import Checkpoint, describe_file
from torchft.checkpoint.tensor_index import INDEX, INDEX_SCHEMA, Piece, StoredTensor, unwrap_dcp_errors
from torchft.distributed.ranks import Ranks
from torchft.errors import CheckpointError, StorageError
from torchft.torch_private import FileReader, StorageInfo

logger = logging.getLogger(__name__)

# Each file is hashed by one thread, so splitting into files lets threads and ranks verify in parallel.
FILE_BYTES = 512 * 2**20

_DCP_METADATA = ".metadata"


def save_snapshot(
    snapshot: Snapshot,
    directory: Path,
    ranks: Ranks,
    *,
    step: int,
    score: float | None,
    metadata: Any,
    prefix: str,
    prune: Callable[[Checkpoint], None],
) -> Checkpoint:
    """Write `snapshot` as the checkpoint of `step`, commit it, and call `prune` with it on rank 0.

    Every rank must call this. Each writes its own shards into one staging folder, and rank 0 then adds the
    index and the manifest. A failure is raised on all ranks, and leaves nothing behind.
    """
    _check_ranks_agree(snapshot, step, ranks)
    staged = store.staging_folder(directory, step)
    checkpoint = None
    with ExitStack() as cleanup:
        with ranks.sync_errors(), writing(staged):
            if ranks.rank == 0:
                cleanup.enter_context(store.staging(directory, step))
        written = ranks.all_gather(write_tensors(snapshot, staged, ranks))
        with ranks.sync_errors(), writing(staged):
            if ranks.rank == 0:
                files = {name: entry for rank_files, _ in written for name, entry in rank_files.items()}
                _check_files_arrived(staged, files)
                _write_index(staged, snapshot, [piece for _, pieces in written for piece in pieces])
                manifest = Manifest(
                    step=step,
                    score=score,
                    saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
                    written_by={"torchft": __version__, "torch": str(torch.__version__)},
                    ranks=ranks.size,
                    files=files | {INDEX: describe_file(staged / INDEX)},
                    metadata=metadata,
                    parts=snapshot.parts,
                )
                _write_synced(staged / MANIFEST, manifest.to_bytes())
                checkpoint = Checkpoint(store.commit(directory, step, prefix), manifest)
                prune(checkpoint)
    checkpoint = ranks.broadcast(checkpoint)
    assert checkpoint is not None
    return checkpoint


def replace_manifest(checkpoint: Checkpoint) -> None:
    """Write the manifest of a committed checkpoint again, in one rename."""
    with writing(checkpoint.path), replacing(checkpoint.path / MANIFEST) as staged:
        _write_synced(staged, checkpoint.manifest.to_bytes())


def _check_ranks_agree(snapshot: Snapshot, step: int, ranks: Ranks) -> None:
    """Refuse a save whose ranks differ in step, parts or tensors, and warn if their plain values differ.

    DCP assumes that unsharded values are replicated, so a difference would be lost silently.
    """
    tensors = sorted((name, str(tensor.dtype), tensor.shape) for name, tensor in snapshot.tensors.items())
    layout = _digest([step, sorted(snapshot.parts), tensors])
    values = {part: _digest(content) for part, content in snapshot.parts.items()}
    everyone = ranks.all_gather((layout, values))
    if any(other != layout for other, _ in everyone):
        raise CheckpointError(
            "the ranks are saving different steps, parts or tensors. Every rank must save the same ones, "
            "with tensors that differ between ranks as DTensors"
        )
    for part in values:
        if any(others[part] != values[part] for _, others in everyone):
            logger.warning('the ranks have different values in "%s": only those of rank 0 are saved', part)


def _digest(value: Any) -> bytes:
    """A hash of a JSON value, which is cheaper for the ranks to exchange than the value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _check_files_arrived(staged: Path, files: dict[str, FileEntry]) -> None:
    """Raise unless this rank sees, at its full size, each file that any rank has written."""
    present = set(os.listdir(staged))
    for name, entry in files.items():
        if name not in present or (staged / name).stat().st_size != entry.size:
            raise StorageError(
                f"rank 0 does not see {staged / name} as it was written. Checkpoints need a folder that "
                "all ranks share"
            )


def _write_index(staged: Path, snapshot: Snapshot, pieces: list[tuple[str, Piece]]) -> None:
    """Write tensors.json. `pieces` are those of all ranks, each with the name of its tensor."""
    index = {name: StoredTensor.like(tensor) for name, tensor in snapshot.tensors.items()}
    for name, piece in pieces:
        index[name].pieces.append(piece)
    for name, tensor in index.items():
        if not tensor.is_whole():
            raise CheckpointError(f"the ranks' shards of {name} do not add up to the tensor")
    _write_synced(staged / INDEX, INDEX_SCHEMA.dump_json(index))


def _write_synced(path: Path, content: bytes) -> None:
    """Write a small file, and return only once it is on the disk."""
    with writing(path), path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_tensors(
    snapshot: Snapshot, folder: Path, ranks: Ranks
) -> tuple[dict[str, FileEntry], list[tuple[str, Piece]]]:
    """Write and sync this rank's shards into `folder`. Every rank must call this.

    It returns the files that this rank wrote, and the pieces in them, each with the name of its tensor.
    """
    writer = _Writer(folder, snapshot, ranks.rank)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    with unwrap_dcp_errors(), torch.no_grad():
        dcp.save(
            snapshot.tensors,
            storage_writer=writer,
            planner=planner,
            process_group=ranks.group,
            no_dist=ranks.size == 1,
        )
    return writer.files, writer.pieces


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a StorageError that names `path` and the way on."""
    try:
        yield
    except OSError as error:
        problem = StorageError.writing(path, error)
        raise StorageError(f"{problem}. Earlier checkpoints are intact: fix that, and resume") from error


class _Writer(dcp.FileSystemWriter):
    """A storage writer for torch.distributed.checkpoint (DCP) that hashes and indexes what it writes.

    DCP plans which rank writes what, from the live tensors' shapes. The data comes from the snapshot's
    shards, so training may go on meanwhile.
    """

    def __init__(self, folder: Path, snapshot: Snapshot, rank: int) -> None:
        super().__init__(folder)
        self._folder = folder
        self._snapshot = snapshot
        self._own_rank = rank
        self.files: dict[str, FileEntry] = {}
        self.pieces: list[tuple[str, Piece]] = []

    def storage_meta(self) -> StorageMeta:
        # The default holds the path, which means nothing once the folder has moved.
        return StorageMeta()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Limit what this rank offers to write: its own shards, and on rank 0 the unsharded tensors."""
        if self._own_rank > 0:
            # Plain tensors all come from rank 0. DCP would mix the ranks' copies, which may have drifted.
            plan = replace(plan, items=[item for item in plan.items if item.type == WriteItemType.SHARD])
        with writing(self._folder):
            return super().prepare_local_plan(plan)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write this rank's items into synced files, and record each file's size and hash."""
        results = []
        for number, items in enumerate(self._split_into_files(plan.items)):
            path = self._folder / f"__{self._own_rank}_{number}.distcp"
            with writing(path), path.open("wb") as file, path.open("rb", buffering=0) as written:
                stream = _HashingStream(file)
                results += [self._write_item(item, path.name, stream, written) for item in items]
                os.fsync(file.fileno())
            self.files[path.name] = FileEntry(size=stream.size, sha256=stream.digest.hexdigest())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Write and record DCP's own `.metadata`, with which torch's tools can read the checkpoint."""
        with writing(self._folder / _DCP_METADATA):
            super().finish(metadata, results)
            self.files[_DCP_METADATA] = describe_file(self._folder / _DCP_METADATA)

    def _split_into_files(self, items: list[WriteItem]) -> list[list[WriteItem]]:
        """Group the items into files of about FILE_BYTES.

        No file mixes parts, so that reading the weights leaves the optimizer's files alone.
        """
        files: list[list[WriteItem]] = []
        file_part = None
        file_bytes = 0
        for item in items:
            part = self._snapshot.owners[item.index.fqn]
            if part != file_part or file_bytes >= FILE_BYTES:
                files.append([])
                file_part = part
                file_bytes = 0
            files[-1].append(item)
            file_bytes += self._snapshot.shards[item.index.fqn].nbytes
        return files

    def _write_item(self, item: WriteItem, file: str, stream: Any, written: BinaryIO) -> WriteResult:
        """Append one shard to `stream`, and record in `pieces` where its raw bytes begin.

        `stream` writes to the file named `file`, and `written` is that same file, open for reading.
        """
        shard = self._snapshot.shards[item.index.fqn].cpu().resolve_conj()
        # torch.save writes a tensor's whole storage, in memory order.
        if not shard.is_contiguous() or shard.untyped_storage().nbytes() != shard.nbytes:
            shard = shard.clone(memory_format=torch.contiguous_format)
        start = stream.size
        torch.save(shard, stream)
        stream.flush()
        if shard.numel():
            assert item.tensor_data is not None
            # torch.save writes a zip archive without compression, whose record data/0 is the raw bytes.
            written.seek(start)
            data_start = start + FileReader(written).get_record_offset("data/0")
            offsets = list(item.tensor_data.chunk.offsets)
            self.pieces.append((item.index.fqn, Piece(file, data_start, offsets, list(shard.shape))))
        return WriteResult(item.index, stream.size - start, StorageInfo(file, start, stream.size - start))


class _HashingStream:
    """A file wrapper that counts and hashes what is written through it.

    A failed write is raised only by `flush`, since torch.save would report it as "unexpected pos".
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None
        self.digest = hashlib.sha256()
        self.size = 0

    def write(self, data: memoryview) -> int:
        """Write, count and hash `data`. A failure is held for `flush`, or torch.save would hide it."""
        try:
            self.size += self._file.write(data)
            self.digest.update(data)
        except OSError as error:
            self._error = self._error or error
        return len(data)

    def flush(self) -> None:
        if self._error is not None:
            raise self._error
        self._file.flush()
