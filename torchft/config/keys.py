"""This module treats the schema as dotted keys: it lists them, parses their values and explains mistakes."""

import difflib
import json
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import tomli
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from torchft.config.objectives import PairLoss
from torchft.config.section import Section, Traits
from torchft.config.sections import Sections
from torchft.errors import ConfigError
from torchft.urls import without_credentials

# What other trainers call some keys.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "batch_size": "train.global_batch_size",
    "max_steps": "train.steps",
    "output_dir": "run.dir",
    "r": "adapter.rank",
}


@dataclass(frozen=True)
class Key:
    """A `Key` is one key of the config, such as "optimizer.lr", with its type, its help and its traits."""

    name: str
    field: FieldInfo
    traits: Traits

    @property
    def kinds(self) -> list[Any]:
        """The types that the key takes, with unions and constraints unwrapped."""
        return _unwrap(self.field.annotation)

    @property
    def choices(self) -> list[str]:
        """The values that the key, or an item of its list, is limited to. It is empty without a limit."""
        kinds = [item for kind in self.kinds for item in _items(kind)]
        return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]

    @property
    def default(self) -> str:
        """The key's default as TOML, or an empty text where there is none or it is worked out later."""
        if self.field.is_required() or self.field.default is None:
            return ""
        return json.dumps(self.field.default)

    @property
    def help(self) -> str:
        """The key's description for `--help` and the reference, with its choices."""
        choices = f" Choices: {', '.join(self.choices)}." if self.choices else ""
        return f"{self.field.description}{choices}"

    def parse(self, text: str) -> Any:
        """Parse a value typed on the command line. It is TOML, but text and simple lists need no quotes.

        So `1e-4` is a number, `0.9,0.95` a list of two, and `none` the default. What cannot be parsed is
        returned as text, for validation to refuse.
        """
        if text == "none" and text not in self.choices and type(None) in self.kinds:
            return None
        if text.startswith("{") and any(get_origin(kind) is dict for kind in self.kinds):
            with suppress(ValueError):
                return json.loads(text)
            return _toml_or_text(text)
        takes_list = any(get_origin(kind) is list for kind in self.kinds)
        if str in self.kinds and not (takes_list and text.startswith("[")):
            return text
        if takes_list:
            value = _toml_or_text(text)
            if isinstance(value, list):
                return value
            if any(str in _items(kind) for kind in self.kinds):
                return [text]
            return [_toml_or_text(item.strip()) for item in text.strip("[]").split(",")]
        return _toml_or_text(text.lower() if bool in self.kinds else text)


@contextmanager
def refusing_deep_nesting(subject: str) -> Iterator[None]:
    """Turn a `RecursionError` in the block into a `ConfigError` about `subject`, such as a file's name."""
    try:
        yield
    except RecursionError:
        raise ConfigError(f"{subject} has lists or tables that are nested too deeply") from None


def _unwrap(annotation: Any) -> list[Any]:
    """Return the types in an annotation, with unions opened and `Annotated` removed."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _unwrap(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [kind for member in get_args(annotation) for kind in _unwrap(member)]
    return [annotation]


def _items(kind: Any) -> list[Any]:
    """Return the types of a list's items, or `kind` itself if it is no list."""
    return _unwrap(get_args(kind)[0]) if get_origin(kind) is list else [kind]


def _toml_or_text(text: str) -> Any:
    """Parse `text` as a TOML value, or return it as it is if it is none."""
    try:
        return tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        return text


@cache
def all_keys() -> dict[str, Key]:
    """Return every key of the schema by its dotted name, in the schema's order."""
    keys = {}
    for section_name, section_field in Sections.model_fields.items():
        section: type[Section] = _unwrap(section_field.annotation)[0]
        for name, field in section.model_fields.items():
            key = f"{section_name}.{name}"
            keys[key] = Key(key, field, _traits_of(field, section))
    return keys


def _traits_of(field: FieldInfo, section: type[Section]) -> Traits:
    """Return the traits in a key's annotation, with its section's in place of those that it leaves open.

    Traits say how torchft treats a config key: whether it is a path, whether a resume may change it, and so
    on.
    """
    traits = asdict(section.default_traits)
    for marker in field.metadata:
        if isinstance(marker, Traits):
            traits |= {name: value for name, value in asdict(marker).items() if value is not None}
    return Traits(**traits)


def keys_with(**traits: object) -> list[str]:
    """Return the names of the keys that have all these traits, as in `keys_with(resume="fixed")`."""
    return [
        key.name
        for key in all_keys().values()
        if all(getattr(key.traits, trait) == value for trait, value in traits.items())
    ]


def path_keys() -> list[str]:
    """Return the names of the keys whose values name files."""
    return [key.name for key in all_keys().values() if key.traits.path]


def unread_keys(objective: str, dpo_loss: str) -> dict[str, str]:
    """Return the keys that an objective does not read, each with the setting under which it would be read."""
    chosen = {objective, dpo_loss} if objective == "dpo" else {objective}
    unread = {}
    for key in all_keys().values():
        readers = key.traits.read_by
        if readers is None or chosen.intersection(readers):
            continue
        quoted = " or ".join(f'"{reader}"' for reader in readers)
        if readers[0] in get_args(PairLoss):
            unread[key.name] = f'train.objective = "dpo" with train.dpo_loss = {quoted}'
        else:
            unread[key.name] = f"train.objective = {quoted}"
    return unread


def find_key(name: str) -> Key:
    """Return the key of this dotted name, or raise an error that suggests the nearest one."""
    keys = all_keys()
    if name in keys:
        return keys[name]
    leaf = name.lower().rpartition(".")[2]
    same_leaf = [key for key in keys if key.endswith(f".{leaf}")]
    nearest = _SYNONYMS.get(leaf) or _nearest(name, same_leaf or keys)
    raise ConfigError(f"unknown config key {name}. Did you mean {nearest}?")


def _nearest(word: str, options: Iterable[str]) -> str:
    """Return the option whose spelling is closest to `word`, however far that is."""
    return difflib.get_close_matches(word.lower(), list(options), n=1, cutoff=0)[0]


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn sections into dotted keys, as {"run": {"seed": 1}} into {"run.seed": 1}, and refuse unknown ones.

    Dotted keys pass through. A section that is empty or None stays under its own name, since an empty
    [adapter] has a meaning.
    """
    sections = {key.partition(".")[0] for key in all_keys()}
    flat: dict[str, Any] = {}
    for name, table in values.items():
        if name in all_keys():
            flat[name] = table
        elif isinstance(table, Mapping) and table:
            flat |= {find_key(f"{name}.{key}").name: value for key, value in table.items()}
        elif name in sections:
            if table not in (None, {}):
                raise ConfigError(f"{name} is a section: put its keys under [{name}]")
            flat[name] = table
        elif isinstance(table, Mapping):
            raise ConfigError(f"unknown config section [{name}]. Did you mean [{_nearest(name, sections)}]?")
        else:
            flat[find_key(name).name] = table
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into sections, undoing `flatten`. None means the default, of a key or of a section."""
    tables: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, key = name.partition(".")
        if value is not None:
            tables.setdefault(section, {}).update({key: value} if key else {})
        elif not key:
            tables.pop(section, None)
    return tables


def explain(error: ValidationError) -> ConfigError:
    """Turn pydantic's error into a `ConfigError` with one line for each key that is wrong."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        name = ".".join(map(str, problem["loc"][:2]))
        reason = problem["msg"].removeprefix("Value error, ")
        if name not in all_keys():
            line = reason
        elif problem["type"] == "missing":
            line = f"{name} is required. {all_keys()[name].help}"
        else:
            value = without_credentials(repr(problem["input"]))
            line = f"{name} = {value}: {reason.replace('Input should', 'it should')}."
            if problem["type"] == "literal_error":
                line += f" Did you mean {_nearest(str(problem['input']), all_keys()[name].choices)!r}?"
        lines.setdefault(name, line)
    return ConfigError("\n".join(lines.values()))
