"""How a rank tells of its failure, so that the cause is shown first and only once."""

import json
import os
import re
import socket
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torchft.cli import exit_codes
from torchft.errors import TorchftError, UserError

# Set for the ranks of `torchft launch`, which prints their failure itself.
LAUNCHER_PID = "TORCHFT_LAUNCHER_PID"
# How long a rank that only heard of a failure leaves the floor to the rank that had it.
_BYSTANDER_SECONDS = 2


@dataclass(frozen=True)
class Ending:
    """An exit code, and what to tell the user."""

    code: int
    message: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


STOPPED_EARLY = Ending(exit_codes.STOPPED, "stopped before training began; the same command starts again")


def report_file(error_file: str) -> Path:
    """One file for all ranks of a node, in the folder that torchrun makes for each attempt."""
    return Path(error_file).parents[1] / "torchft.json"


def report_error(error: Exception) -> int:
    """Tell of an error unless another rank of this node has. Returns the exit code."""
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    who = f"rank {os.environ.get('RANK')} (on {socket.gethostname()})" if several else "training"
    lost = _lost_contact(error) if several else None
    if lost or re.match(r"rank \d+: ", str(error)):
        time.sleep(_BYSTANDER_SECONDS)
    if lost:
        message = f"{who} lost contact with another rank, which died or outlasted parallel.timeout_seconds"
        detail = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(lost)))[0]  # without source line and advice
        ending = Ending(exit_codes.CRASHED, f"error: {message} ({detail})")
    elif isinstance(error, UserError):
        ending = Ending(exit_codes.MISTAKE, f"error: {error}")
    elif isinstance(error, TorchftError):
        ending = Ending(exit_codes.CRASHED, f"error: {error}")
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        ending = Ending(exit_codes.CRASHED, f"error: {who} crashed:\n{trace}")
    return report(ending)


def report(ending: Ending) -> int:
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", os.devnull)
    speak = True
    if error_file != os.devnull:
        draft = Path(error_file).with_name("draft.json")
        try:
            draft.write_text(ending.to_json())
            os.link(draft, report_file(error_file))  # whole or not at all, and only the first succeeds
            speak = os.environ.get(LAUNCHER_PID) != str(os.getppid())
        except FileExistsError:
            speak = False
        except OSError:
            pass  # the disk may be the very trouble
    if speak:
        print(ending.message, file=sys.stderr, flush=True)
    return ending.code


def _lost_contact(error: BaseException | None) -> BaseException | None:
    """The error of torch.distributed behind this one, if there is one. gloo's have no class of their own."""
    while error is not None:
        from_torch = type(error).__module__ == "torch.distributed"
        if from_torch or (type(error) is RuntimeError and "gloo/transport" in str(error)):
            return error
        error = error.__cause__
    return None
