"""The last lines of a run: where the result is, and what to type next."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from torchft.config import Config


def closing_lines(config: Config, finished: bool) -> str:
    run = Path(config.run.dir)
    if not finished:
        return f"The run is in {_short(run)}. The same command resumes it."
    prompt = config.eval.prompts[0] if config.eval.prompts else "Hello"
    talk = f"To talk to it: {_program()} {shlex.join(['generate', _short(run), '--prompt', prompt])}"
    if (run / "export").is_dir():
        result = "Hugging Face model" if config.adapter is None else "PEFT adapter"
        return f"The {result} is in {_short(run / 'export')}\n{talk}"
    return f"The checkpoints are in {_short(run / 'checkpoints')}\n{talk}"


def _program() -> str:
    """How to start torchft from the user's shell, where run_train.sh has activated nothing."""
    script = Path(sys.executable).with_name("torchft")
    if shutil.which("torchft") == str(script):
        return "torchft"
    if script.exists():
        return shlex.quote(_short(script))
    clone = shlex.quote(str(Path(__file__).parents[2]))
    return f"PYTHONPATH={clone} {shlex.quote(sys.executable)} -m torchft"


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
