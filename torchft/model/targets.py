"""Decides which of a model's linear layers an adapter covers, and with what rank and scale."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar, get_args

import regex

from torchft.config import AdapterConfig
from torchft.config.sections import DeltaNetProjection
from torchft.errors import ConfigError
from torchft.model.args import ModelArgs

if TYPE_CHECKING:
    from torchft.model.transformer import Llama

T = TypeVar("T")

# The projections that some families keep as one matrix, and the separate ones that the other families have.
PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MATCH_SECONDS = 1  # for one name, which takes microseconds
_MOST_REPEATS = 10_000


class Lora(NamedTuple):
    """The size of one layer's adapter, which adds `scale * B @ A` to the layer's weight."""

    rank: int
    alpha: float
    scale: float  # alpha / rank, or with rsLoRA alpha / sqrt(rank)


@lru_cache(maxsize=4)
def bare_model(args: ModelArgs) -> "Llama":
    """Build a model on the meta device with no adapter, whose structure may be read but not changed."""
    # Imported here, so that a config without an adapter can be opened and refused without loading torch.
    import torch

    from torchft.model.architectures import new_model

    with torch.device("meta"):
        return new_model(args)


def linear_names(args: ModelArgs) -> list[str]:
    """List the module name of each layer that can take an adapter: every `Linear` that the model has."""
    from torchft.model.linear import named_linears

    return list(named_linears(bare_model(args)))


def kind_of(name: str) -> str:
    """Give the last part of a module's name, such as q_proj."""
    return name.rpartition(".")[2]


def in_moe(name: str) -> bool:
    """Tell whether a layer is a router or a projection of experts. PEFT adapts those as parameters."""
    return ".experts." in name or kind_of(name) == "gate"


def matches(pattern: str, name: str) -> bool:
    """Apply PEFT's rule: a pattern is a regular expression for the end of a name, from one of its dots on."""
    try:
        return _compiled(pattern).fullmatch(name, timeout=_MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise _unusable(pattern, "takes too long to match, as nested repeats such as (a+)+ do") from None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern:
    """Compile a user's pattern with the `regex` package, which has the time limit that `re` lacks."""
    # The package writes out counted repeats, such as a{9}, so large ones would exhaust the memory.
    repeats = math.prod(int(count) for count in regex.findall(r"\{0*([1-9]\d*)", pattern))
    if repeats > _MOST_REPEATS:
        raise _unusable(pattern, "repeats more than any layer's name could")
    try:
        return regex.compile(rf"(.*\.)?(?:{pattern})")
    except (regex.error, RecursionError) as error:
        raise _unusable(pattern, f"is not a regular expression ({error})") from None


def _unusable(pattern: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{pattern!r}, in adapter.targets, rank_pattern or alpha_pattern, {cause}. "
        "A pattern need only match the end of a name, as q_proj does"
    )


def first_match(patterns: Mapping[str, T], name: str, default: T) -> T:
    """Give the value of the first pattern that matches a layer's name, or else the default."""
    return next((value for pattern, value in patterns.items() if matches(pattern, name)), default)


def with_default_targets(config: AdapterConfig, args: ModelArgs) -> AdapterConfig:
    """Add DeltaNet's projections to an adapter whose targets are unset, if the model has such layers."""
    if "targets" in config.model_fields_set or "deltanet" not in args.mixers:
        return config
    return config.model_copy(update={"targets": [*config.targets, *get_args(DeltaNetProjection)]})


def adapted_layers(config: AdapterConfig, args: ModelArgs) -> dict[str, Lora]:
    """Find the layers that an adapter covers in one of torchft's models, by module name."""
    layers = layers_among(config, linear_names(args))
    if any(map(in_moe, layers)) and (config.dropout or config.dora):
        raise ConfigError(
            f"adapter.{'dora' if config.dora else 'dropout'} cannot be used on experts or their router. "
            'Turn it off, or set adapter.targets = ["q_proj", "k_proj", "v_proj", "o_proj"]'
        )
    return layers


def layers_among(config: AdapterConfig, names: list[str]) -> dict[str, Lora]:
    """Find which of the layers `names` an adapter covers, and refuse settings that fit none of them."""
    layers: dict[str, Lora] = {}
    used_targets: set[str] = set()
    for name in names:
        targets = _targets_for(name, config.targets)
        if targets:
            used_targets |= targets
            rank = first_match(config.rank_pattern, name, config.rank)
            alpha = first_match(config.alpha_pattern, name, config.alpha)
            layers[name] = Lora(rank, alpha, alpha / (rank**0.5 if config.rslora else rank))

    for target in config.targets:
        if target not in used_targets:
            raise _unused("targets", target, "layer of this model", example=names[-1])
    for key, patterns in ("rank_pattern", config.rank_pattern), ("alpha_pattern", config.alpha_pattern):
        for pattern in patterns:
            if not any(matches(pattern, name) for name in layers):
                raise _unused(key, pattern, "adapted layer", example=next(iter(layers)))
    return layers


def _targets_for(name: str, targets: Iterable[str]) -> set[str]:
    """Find the targets that name a layer. A fused projection is also named by naming all of its parts."""
    kind = kind_of(name)
    by_name = {target for target in targets if matches(target, name)}
    part_names = [name.removesuffix(kind) + part for part in PARTS.get(kind, ())]
    by_part = [{target for target in targets if matches(target, part)} for part in part_names]
    if not by_name and any(by_part) and not all(by_part):
        raise ConfigError(
            f"adapter.targets names only a part of {name}, which is one matrix in this model. "
            f"Name {kind}, or leave out {', '.join(PARTS[kind])}"
        )
    return by_name.union(*by_part)


def _unused(key: str, pattern: str, what: str, example: str) -> ConfigError:
    return ConfigError(f"adapter.{key} has {pattern!r}, which names no {what}. One is {example}")


def shortest_names(chosen: Iterable[str], among: Iterable[str]) -> list[str]:
    """Write targets that match the `chosen` layers and no others `among` the model's.

    Where all layers of a kind are chosen, that is the bare kind, such as q_proj. Others keep full names.
    """
    chosen = list(chosen)
    incomplete_kinds = {kind_of(name) for name in set(among).difference(chosen)}
    # A bare gate_proj would also match a part of a gate_up_proj that was not chosen.
    incomplete_kinds |= {part for fused in incomplete_kinds for part in PARTS.get(fused, ())}
    names = [name if kind_of(name) in incomplete_kinds else kind_of(name) for name in chosen]
    return list(dict.fromkeys(names))
