"""Runs the Python files in which a user names scorers, tools and environments, as FILE.py:NAME."""

import importlib.util
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torchft.errors import ConfigError
from torchft.seeds import derive_seed

logger = logging.getLogger(__name__)


class CodeFiles:
    """The user's files that a run has run. Each runs once, so that its tools and scorers share its globals.

    In both methods, `role` says what the file is needed for, such as "scorer", for messages.
    """

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def find(self, entry: str, role: str) -> Callable[..., Any]:
        """Return the function or class that `entry` names, as FILE.py:NAME."""
        file, _, name = entry.rpartition(":")
        found: Callable[..., Any] | None = getattr(self.module(file, role), name, None)
        if not callable(found):
            kind = "class" if role == "environment" else "function"
            raise ConfigError(f"{file} has no {kind} {name}, which is named as the {role}")
        return found

    def module(self, file: str, role: str) -> ModuleType:
        """Return a file as a module, and run it if it has not run yet."""
        if file not in self._modules:
            self._modules[file] = _run_file(Path(file), role)
        return self._modules[file]


def _run_file(file: Path, role: str) -> ModuleType:
    """Import a user's Python file as a module, under a name that no other module has."""
    if not file.is_file():
        raise ConfigError(f"there is no {role}'s file {file}: check the path")
    logger.info("running %s, for its %ss", file, role)
    spec = importlib.util.spec_from_file_location(f"_user_code_{derive_seed(str(file))}", file)
    if spec is None or spec.loader is None:
        raise ConfigError(f"the {role}'s file {file} is not a Python file: end its name in .py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if (folder := str(file.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # it may import its neighbours; last, so that they hide no package
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"the {role}'s file {file} failed with {type(error).__name__}: {error}") from error
    return module
