"""Which linear layers an adapter covers, and with what rank. Nothing here needs torch."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

import regex

from torchft.config import AdapterConfig
from torchft.errors import ConfigError
from torchft.model.args import ModelArgs

T = TypeVar("T")

PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MATCH_SECONDS = 1  # for one name, which takes microseconds
_MOST_REPEATS = 10_000


class Lora(NamedTuple):
    rank: int
    alpha: float
    scale: float


def linear_names(args: ModelArgs) -> list[str]:
    """The module name of each linear layer in the blocks."""
    qkv, gate_up = ((fused,) if args.fused_projections else parts for fused, parts in PARTS.items())
    attention = [f"self_attn.{name}" for name in (*qkv, "o_proj")]
    dense = [f"mlp.{name}" for name in (*gate_up, "down_proj")]
    sparse = ["mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return [
        f"model.layers.{layer}.{name}"
        for layer in range(args.n_layers)
        for name in attention + (sparse if args.has_experts(layer) else dense)
    ]


def kind_of(name: str) -> str:
    return name.rpartition(".")[2]


def in_moe(name: str) -> bool:
    """Whether it is a router or the experts' projection. PEFT adapts those as parameters, not as modules."""
    return ".experts." in name or kind_of(name) == "gate"


def matches(pattern: str, name: str) -> bool:
    """PEFT's rule for its patterns: a regular expression for the end of a name, from one of its dots on."""
    try:
        return _compiled(pattern).fullmatch(name, timeout=_MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise _unusable(pattern, "takes too long to match, as nested repeats such as (a+)+ do") from None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern:
    """The `regex` package has the time limit that `re` lacks. It writes out counted repeats, such as a{9}."""
    if math.prod(int(count) for count in regex.findall(r"\{0*([1-9]\d*)", pattern)) > _MOST_REPEATS:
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
    return next((value for pattern, value in patterns.items() if matches(pattern, name)), default)


def adapted_layers(config: AdapterConfig, args: ModelArgs) -> dict[str, Lora]:
    """By module name. A fused projection is adapted if a target names it, or all of its parts."""
    layers, unused = {}, dict.fromkeys(config.targets)
    for name in linear_names(args):
        parts = [name.removesuffix(kind_of(name)) + part for part in PARTS.get(kind_of(name), ())]
        by_name, *by_part = ([t for t in config.targets if matches(t, each)] for each in (name, *parts))
        if not by_name and any(by_part) and not all(by_part):
            raise ConfigError(
                f"adapter.targets names only a part of {name}, which is one matrix in this model. "
                f"Name {kind_of(name)}, or leave out {', '.join(PARTS[kind_of(name)])}"
            )
        for target in set(by_name).union(*by_part):
            unused.pop(target, None)
        if by_name or any(by_part):
            rank = first_match(config.rank_pattern, name, config.rank)
            alpha = first_match(config.alpha_pattern, name, config.alpha)
            layers[name] = Lora(rank, alpha, alpha / (rank**0.5 if config.rslora else rank))

    _refuse_unused("targets", unused, "layer of this model", linear_names(args)[-1])
    for key in "rank_pattern", "alpha_pattern":
        idle = [each for each in getattr(config, key) if not any(matches(each, name) for name in layers)]
        _refuse_unused(key, idle, "adapted layer", next(iter(layers)))
    if any(map(in_moe, layers)) and (config.dropout or config.dora):
        raise ConfigError(
            f"adapter.{'dora' if config.dora else 'dropout'} cannot be used on experts or their router. "
            'Turn it off, or set adapter.targets = ["q_proj", "k_proj", "v_proj", "o_proj"]'
        )
    return layers


def shortest_names(chosen: Iterable[str], among: Iterable[str]) -> list[str]:
    """Names for the `chosen` layers: a bare one, such as q_proj, where all of that kind are chosen."""
    chosen = list(chosen)
    in_part = {kind_of(name) for name in set(among).difference(chosen)}
    in_part |= {part for fused in in_part for part in PARTS.get(fused, ())}
    return list(dict.fromkeys(name if kind_of(name) in in_part else kind_of(name) for name in chosen))


def _refuse_unused(key: str, patterns: Iterable[str], what: str, example: str) -> None:
    for pattern in patterns:
        raise ConfigError(f"adapter.{key} has {pattern!r}, which names no {what}. One is {example}")
