"""Finding and reading a TOML file, and making the paths in it absolute."""

import glob
import os
from pathlib import Path
from typing import Any

import tomli

from torchft.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
_GLOB_KEYS = {"data.train", "data.eval"}
_PATH_KEYS = {"model.chat_template", "data.cache_dir", "checkpoint.init_from"}
_PATH_OR_HUB_KEYS = {"model.source", "model.tokenizer", "adapter.init_from"}


def shipped_configs() -> Path:
    """The train_configs folder: inside the package in a wheel, beside it in a clone."""
    inside = _PACKAGE / "train_configs"
    return inside if inside.is_dir() else _PACKAGE.parent / "train_configs"


def find_config(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    places = [path, shipped_configs() / path] if path.name == str(name) else [path]
    for place in places:
        if place.is_file():
            return place.absolute()
    shipped = ", ".join(sorted(file.name for file in shipped_configs().glob("*.toml")))
    raise ConfigError(f"there is no config file {name}. The shipped ones are: {shipped}")


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomli.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except (tomli.TOMLDecodeError, OSError) as error:
        raise ConfigError(f"cannot read {file} as TOML: {error}") from None


def default_run_dir(file: Path) -> str:
    """A run's own config.toml continues that run, wherever the folder is now."""
    in_a_run = file.name == "config.toml" and file.with_name("status.json").exists()
    return str(file.parent if in_a_run else Path("runs") / file.stem)


def anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make input paths absolute, starting from `folder`; run.dir starts from the working directory."""
    return {key: _anchor(key, value, folder) for key, value in values.items()}


def _anchor(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_anchor(key, item, folder) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "://" in value:
        return value
    if key == "run.dir":
        return os.path.abspath(os.path.expanduser(value))
    if key not in _GLOB_KEYS | _PATH_KEYS | _PATH_OR_HUB_KEYS:
        return value
    path = os.path.normpath(folder / os.path.expanduser(value))
    if os.path.exists(path):
        return path
    if key in _GLOB_KEYS:
        # Brackets in the folder's own name are not part of the pattern.
        return os.path.normpath(Path(glob.escape(str(folder))) / os.path.expanduser(value))
    is_hub_name = key in _PATH_OR_HUB_KEYS and not value.startswith((".", "~", "/"))
    return value if is_hub_name else path
