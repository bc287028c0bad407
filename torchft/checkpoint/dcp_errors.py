"""Makes torch.distributed.checkpoint fail like other code."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint.api import CheckpointException

from torchft.errors import TorchftError


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the first failed rank's own error in place of CheckpointException, which is not an Exception."""
    # DCP remarks on every call without a group. Not catch_warnings, which is unsafe in a thread.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)", UserWarning)
    try:
        yield
    except CheckpointException as failure:
        error, _ = failure.failures[min(failure.failures)]
        raise error from (None if isinstance(error, TorchftError) else failure)
