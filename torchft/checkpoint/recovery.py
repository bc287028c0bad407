"""Chooses the checkpoint to resume from."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchft.checkpoint import upkeep
from torchft.checkpoint.data_files import writing
from torchft.checkpoint.manifest import MANIFEST, DamagedCheckpointError, damage
from torchft.checkpoint.store import Checkpoint, committed, open_checkpoint, set_aside
from torchft.errors import CheckpointError
from torchft.ranks import Ranks

logger = logging.getLogger(__name__)


def newest_good(directory: Path, ranks: Ranks) -> Checkpoint | None:
    """Collective. None only if the directory has never held a checkpoint."""
    folders, earlier_damage = {}, []
    with ranks.together(), _tidying(directory, ranks) as may_change:
        if may_change:
            upkeep.clear_leftovers(directory)
        if ranks.rank == 0:
            folders, earlier_damage = committed(directory), set_aside(directory)
    folders, earlier_damage = ranks.first((folders, earlier_damage))

    faults: dict[Path, str] = {}
    for step, folder in reversed(folders.items()):
        try:
            checkpoint = open_verified(folder, ranks)
            if checkpoint.step != step:
                raise damage(folder / MANIFEST, f"is that of step {checkpoint.step}")
        except DamagedCheckpointError as error:
            faults[folder] = str(error)
            continue
        with ranks.together(), _tidying(directory, ranks) as may_change:
            for damaged, fault in faults.items():
                moved = f", and kept as {upkeep.put_aside(damaged).name}" if may_change else ""
                logger.warning("%s. It is PASSED OVER%s. Going back to step %d", fault, moved, step)
        return checkpoint

    # They keep their names, so that mending a file is all it takes to resume.
    if reasons := [*faults.values(), *(f"{folder} was set aside as damaged" for folder in earlier_damage)]:
        raise CheckpointError(
            f"every checkpoint in {directory} is damaged:\n"
            + "".join(f"  {reason}\n" for reason in reasons)
            + "Restore one from a backup, or start again in another folder"
        )
    return None


def open_verified(folder: Path, ranks: Ranks) -> Checkpoint:
    """Collective. Each rank hashes its share of the files, and all come to the same verdict."""
    failure = None
    try:
        checkpoint = open_checkpoint(folder)
        checkpoint.verify(ranks.rank, ranks.size)
    except CheckpointError as error:
        failure = error
    for failure_on_some_rank in ranks.gather(failure):
        if failure_on_some_rank is not None:
            raise failure_on_some_rank
    return checkpoint


@contextmanager
def _tidying(directory: Path, ranks: Ranks) -> Iterator[bool]:
    """Whether this rank may change the directory: only rank 0, and not while another manager saves."""
    with writing(directory), ExitStack() as stack:
        yield (
            ranks.rank == 0
            and directory.is_dir()
            and stack.enter_context(upkeep.locked(directory, wait=False))
        )
