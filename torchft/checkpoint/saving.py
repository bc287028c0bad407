"""One save, from a snapshot to a committed checkpoint. It may run in a thread of its own."""

import hashlib
import json
import logging
import os
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from torchft import __version__
from torchft.checkpoint import upkeep
from torchft.checkpoint.data_files import write_tensors, writing
from torchft.checkpoint.index import INDEX, INDEX_SCHEMA, Piece, StoredTensor
from torchft.checkpoint.manifest import MANIFEST, FileEntry, Manifest
from torchft.checkpoint.snapshot import Snapshot
from torchft.checkpoint.store import Checkpoint, describe_file
from torchft.errors import CheckpointError, StorageError
from torchft.ranks import Ranks

logger = logging.getLogger(__name__)


def save_snapshot(
    snapshot: Snapshot,
    directory: Path,
    ranks: Ranks,
    *,
    step: int,
    score: float | None,
    metadata: Any,
    keep: int,
) -> Checkpoint:
    """Collective. Writes, commits and prunes, or fails on all ranks and leaves nothing behind."""
    _check_ranks_agree(snapshot, step, ranks)
    draft, checkpoint = upkeep.draft_folder(directory, step), None
    with ExitStack() as cleanup:
        with ranks.together(), writing(draft):
            if ranks.rank == 0:
                cleanup.enter_context(upkeep.drafting(directory, step))
        written = ranks.gather(write_tensors(snapshot, draft, ranks))
        with ranks.together(), writing(draft):
            if ranks.rank == 0:
                files = {name: entry for rank_files, _ in written for name, entry in rank_files.items()}
                _check_files_arrived(draft, files)
                _write_index(draft, snapshot, [piece for _, pieces in written for piece in pieces])
                manifest = Manifest(
                    step=step,
                    score=score,
                    saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
                    written_by={"torchft": __version__, "torch": str(torch.__version__)},
                    ranks=ranks.size,
                    files=files | {INDEX: describe_file(draft / INDEX)},
                    metadata=metadata,
                    parts=snapshot.parts,
                )
                _write_synced(draft / MANIFEST, manifest.sealed())
                checkpoint = Checkpoint(upkeep.commit(directory, step), manifest)
                upkeep.prune(directory, step, keep)
    checkpoint = ranks.first(checkpoint)
    assert checkpoint is not None
    return checkpoint


def _check_ranks_agree(snapshot: Snapshot, step: int, ranks: Ranks) -> None:
    """DCP takes whatever is not sharded for a replica, so what differs between ranks would be lost unseen."""
    tensors = sorted((name, str(tensor.dtype), tensor.shape) for name, tensor in snapshot.tensors.items())
    layout = _digest([step, sorted(snapshot.parts), tensors])
    values = {part: _digest(content) for part, content in snapshot.parts.items()}
    everyone = ranks.gather((layout, values))
    if any(other != layout for other, _ in everyone):
        raise CheckpointError(
            "the ranks are saving different steps, parts or tensors. Every rank must save the same ones, "
            "with tensors that differ between ranks as DTensors"
        )
    for part in values:
        if any(others[part] != values[part] for _, others in everyone):
            logger.warning('the ranks have different values in "%s": only those of rank 0 are saved', part)


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _check_files_arrived(draft: Path, files: dict[str, FileEntry]) -> None:
    present = set(os.listdir(draft))
    for name, entry in files.items():
        if name not in present or (draft / name).stat().st_size != entry.size:
            raise StorageError(
                f"rank 0 does not see {draft / name} as it was written. Checkpoints need a folder that "
                "all ranks share"
            )


def _write_index(draft: Path, snapshot: Snapshot, pieces: list[tuple[str, Piece]]) -> None:
    index = {name: StoredTensor.like(tensor) for name, tensor in snapshot.tensors.items()}
    for name, piece in pieces:
        index[name].pieces.append(piece)
    for name, tensor in index.items():
        if not tensor.is_whole():
            raise CheckpointError(f"the ranks' shards of {name} do not add up to the tensor")
    _write_synced(draft / INDEX, INDEX_SCHEMA.dump_json(index))


def _write_synced(path: Path, content: bytes) -> None:
    with writing(path), path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
