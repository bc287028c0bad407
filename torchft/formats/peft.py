"""Reads and writes a PEFT adapter's settings and tensor names. Nothing here needs torch."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt
from safetensors import SafetensorError, safe_open

from torchft.config import AdapterConfig
from torchft.config.sections import BelowOne, LayerKind, Pattern
from torchft.errors import ModelError
from torchft.formats.hub import Location, locate, read_json, validate
from torchft.formats.source import ModelSource
from torchft.formats.tensor_names import from_multimodal, is_vision, to_multimodal
from torchft.model.args import EMBEDDING, HEAD, TOKEN_ROWS, ModelArgs
from torchft.model.targets import (
    adapted_layers,
    first_match,
    in_moe,
    kind_of,
    linear_names,
    matches,
    shortest_names,
)

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_WITH_PEFT = "Merge the adapter into its base with PEFT, and give the result as model.source"
# In the header of ADAPTER_WEIGHTS, since PEFT warns of a key that it does not know in ADAPTER_CONFIG.
BASE_FORMAT_KEY = "torchft_base_format"

_PREFIX = "base_model.model."
_OUR_ROWS, _PEFT_ROWS = ".tokens.rows", ".token_adapter.trainable_tokens_delta"  # rows, despite the name
_LORA_KEY = re.compile(r"(.*)\.(lora_A|lora_B|lora_magnitude|lora_embedding_[AB])(?:_vector)?(?:\.weight)?")
# An adapter from transformers 4 has a module for each expert: its stacked projection, and its place in that.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_STACKED = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}
_STACKED |= {"w1": _STACKED["gate_proj"], "w3": _STACKED["up_proj"], "w2": _STACKED["down_proj"]}

# Keys that do not change what the tensors compute. Any other that is turned on is refused.
_HARMLESS = {
    "auto_mapping",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "modules_to_tie",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base's weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class _Config(BaseModel):
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8.0
    lora_dropout: BelowOne = 0.0
    rank_pattern: dict[Pattern, PositiveInt] | None = None
    alpha_pattern: dict[Pattern, PositiveFloat] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        """Of a module or a parameter, by PEFT's name for it."""
        rank = first_match(self.rank_pattern or {}, name, self.r)
        return rank, first_match(self.alpha_pattern or {}, name, self.lora_alpha)

    def is_parameter(self, name: str) -> bool:
        return any(matches(re.escape(target), name) for target in self.target_parameters or [])

    @property
    def in_every_layer(self) -> list[str]:
        """The targets that PEFT would look for in all layers of any base."""
        narrowed = self.exclude_modules or self.layers_to_transform not in (None, [])
        return self.target_modules if isinstance(self.target_modules, list) and not narrowed else []


@dataclass(frozen=True)
class PeftAdapter(Location):
    """The tensors say what is adapted, since target_modules may be a pattern."""

    config: _Config
    layers: dict[str, tuple[int, float]]  # the rank and alpha, by our name for the module
    keys: dict[str, str]  # by our name for the tensor
    separate_experts: dict[str, list[list[str]]]  # for a stacked projection, each expert's modules
    vision_keys: list[str]
    vocab_size: int  # how many rows its embeddings have, or its tokens' rows need; 0 without either
    token_ids: list[int]  # of the tokens whose rows it holds, in the order of those rows
    quantize: Literal["nf4"] | None  # the form in which its base was held, if torchft has recorded that

    @property
    def base(self) -> str | None:
        return self.config.base_model_name_or_path

    @property
    def base_revision(self) -> str | None:
        return self.config.revision

    @property
    def unties(self) -> bool:
        """Whether PEFT gives the embedding or the head a copy that the other does not share."""
        copied = {kind_of(module) for module in self.config.modules_to_save or []}
        return len(copied & {"embed_tokens", "lm_head"}) == 1 and not self.config.ensure_weight_tying

    def settings(self, args: ModelArgs) -> AdapterConfig:
        """What makes this adapter on a base of `args`."""
        config, names = self.config, linear_names(args)
        layers = {name: self.layers[name] for name in names if name in self.layers}
        if not layers:
            raise ModelError(f"the adapter {self.name} does not fit its base, which lacks {min(self.layers)}")
        # Where PEFT would cover all layers, so do we. Tensors that are missing are then reported.
        whole = set(config.in_every_layer) & set(map(kind_of, layers)) if not args.n_experts else set()
        chosen = [name for name in names if name in layers or kind_of(name) in whole]

        def pattern(index: int, default: float) -> dict[str, Any]:
            by_value = defaultdict(list)
            for name, values in layers.items():
                by_value[values[index]].append(name)
            by_value.pop(default, None)
            return {key: value for value, group in by_value.items() for key in shortest_names(group, layers)}

        ends = {"embed_tokens": EMBEDDING, "lm_head": HEAD, "norm": "norm.weight"}
        settings = {
            "rank": config.r,
            "alpha": config.lora_alpha,
            "dropout": 0.0 if any(map(in_moe, layers)) else config.lora_dropout,
            "targets": shortest_names(chosen, names),
            "rank_pattern": pattern(0, config.r),
            "alpha_pattern": pattern(1, config.lora_alpha),
            "rslora": config.use_rslora,
            "dora": config.use_dora,
            "also_train": [part for part, end in ends.items() if any(key.endswith(end) for key in self.keys)],
            "train_tokens": self.token_ids or None,
        }
        return AdapterConfig.model_validate(settings)


def open_adapter(name: str) -> PeftAdapter:
    """Open a folder or hub name."""
    place = locate(name)
    file = place.folder / ADAPTER_CONFIG
    if not file.exists():
        raise ModelError(f"{name} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    values = read_json(file)
    _refuse_options(values, file)
    config, (shapes, header) = validate(_Config, values, file), _read_header(place)

    keys, layers, vision, separate = {}, {}, [], set()
    for key in shapes:
        lora = _LORA_KEY.fullmatch(tensor := key.removeprefix(_PREFIX))
        if is_vision(tensor):
            vision.append(key)
        elif lora is None:
            keys[from_multimodal(tensor).replace(_PEFT_ROWS, _OUR_ROWS)] = key
        elif _EXPERT.fullmatch(lora[1]):
            separate.add(lora[1])
        else:
            target = _target_of(lora[1], shapes, config)
            layers[module := _our_module(target)] = config.rank_and_alpha(target)
            keys[f"{module}.{lora[2]}"] = key
    stacks = _stack_modules(separate)
    layers |= {
        module: _stacked_settings(stack, module, config, place, shapes) for module, stack in stacks.items()
    }

    if others := set(map(kind_of, layers)) - set(get_args(LayerKind)):
        raise ModelError(
            f"{name} has target_modules {', '.join(sorted(others))}. torchft adapts only "
            f"{', '.join(get_args(LayerKind))}"
        )
    if not layers:
        raise ModelError(f"{place.folder / ADAPTER_WEIGHTS} holds no LoRA tensors")
    if config.lora_dropout and any(map(in_moe, layers)):
        logger.warning(f"{file} sets lora_dropout, which is turned off: an adapter on experts can have none")
    separate_experts = {
        module: [[_PREFIX + part for part in parts] for parts in stack] for module, stack in stacks.items()
    }
    token_ids = _token_ids(config, file)
    if token_ids and keys.keys().isdisjoint(TOKEN_ROWS.values()):
        raise ModelError(
            f"{file} sets trainable_token_indices = {token_ids}, but the adapter has no such rows"
        )
    sizes = [shapes[keys[matrix]][0] for matrix in (EMBEDDING, HEAD) if matrix in keys]
    return PeftAdapter(
        place.name,
        place.folder,
        place.revision,
        config,
        layers,
        keys,
        separate_experts,
        vision,
        vocab_size=max([*sizes, max(token_ids, default=-1) + 1]),
        token_ids=token_ids,
        quantize="nf4" if header.get(BASE_FORMAT_KEY) == "nf4" else None,
    )


def with_one_alpha(settings: AdapterConfig) -> AdapterConfig:
    """The settings as an export has them: every layer is scaled by one alpha, divided by its own rank.

    llama.cpp's converter reads lora_alpha and nothing else. So rsLoRA's scale goes into that, and whatever
    still differs between layers goes into their B matrices.
    """
    alpha = settings.alpha * settings.rank**0.5 if settings.rslora else settings.alpha
    return settings.model_copy(update={"alpha": alpha, "alpha_pattern": {}, "rslora": False})


def peft_config(settings: AdapterConfig, source: ModelSource, names: Collection[str]) -> dict[str, Any]:
    """The adapter_config.json for the tensors of these `names`. It holds few keys, so old PEFTs read it.

    `settings` are from `with_one_alpha`.
    """
    layers = adapted_layers(settings, source.args)
    modules = [name for name in layers if not in_moe(name)]
    whole = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    if source.is_multimodal:  # whose vision tower has layers of the same short names
        modules = [to_multimodal(name) for name in modules]
        whole = [to_multimodal(name) if name.endswith("norm") else kind_of(name) for name in whole]
    else:
        modules, whole = shortest_names(modules, linear_names(source.args)), list(map(kind_of, whole))
    targets = {name: _peft_target(name, source) for name in layers}
    optional = {
        "target_parameters": [target for name, target in targets.items() if in_moe(name)],
        "rank_pattern": {
            re.escape(targets[n]): lora.rank for n, lora in layers.items() if lora.rank != settings.rank
        },
        "trainable_token_indices": {
            kind_of(matrix.removesuffix(".weight")): settings.train_tokens
            for matrix, rows in TOKEN_ROWS.items()
            if rows in names
        },
        "use_dora": settings.dora,
        "ensure_weight_tying": source.args.tie_embeddings and "lm_head" in whole,
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": source.revision,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
        "use_rslora": False,
        "lora_dropout": settings.dropout,
        "target_modules": modules,
        "modules_to_save": sorted(set(whole)) or None,
        "bias": "none",
        "inference_mode": True,
    } | {key: value for key, value in optional.items() if value}


def peft_names(names: Collection[str], source: ModelSource) -> dict[str, str]:
    """PEFT's key for each of our tensors."""
    keys = {}
    for name in names:
        key = to_multimodal(name) if source.is_multimodal else name
        # PEFT wraps the experts once for each parameter, so the first of two ends up inside.
        inside = name.replace(".gate_up_proj.", ".down_proj.") in names
        key = key.replace(".experts.gate_up_proj.", ".experts.base_layer." if inside else ".experts.")
        key = key.replace(".experts.down_proj.", ".experts.")
        if key.endswith(_OUR_ROWS):
            keys[name] = _PREFIX + key.replace(_OUR_ROWS, _PEFT_ROWS)
        else:
            ending = "_vector" if key.endswith("magnitude") else ".weight"
            keys[name] = _PREFIX + key.removesuffix(".weight") + ending
    return keys


def _token_ids(config: _Config, file: Path) -> list[int]:
    given = config.trainable_token_indices or []
    first, *others = given.values() if isinstance(given, dict) else [given]
    if any(ids != first for ids in others):
        raise ModelError(
            f"{file} has other trainable_token_indices for the head than for the embedding, and torchft "
            f"trains the same tokens in both. {MERGE_WITH_PEFT}"
        )
    return first


def _peft_target(name: str, source: ModelSource) -> str:
    """The module or parameter that PEFT adapts for one of our layers."""
    if kind_of(name) == "gate":
        return f"{name}.weight"
    return to_multimodal(name) if source.is_multimodal else name


def _target_of(holder: str, keys: Collection[str], config: _Config) -> str:
    """The module or parameter that is adapted by the LoRA tensors under `holder`."""
    if holder.endswith(".experts.base_layer"):
        return holder.removesuffix("base_layer") + "gate_up_proj"
    if holder.endswith(".experts"):
        alone = f"{_PREFIX}{holder}.base_layer.lora_A.weight" not in keys
        return holder + (
            ".gate_up_proj" if alone and config.is_parameter(f"{holder}.gate_up_proj") else ".down_proj"
        )
    return f"{holder}.weight" if config.is_parameter(f"{holder}.weight") else holder


def _our_module(target: str) -> str:
    return from_multimodal(target).removesuffix(".weight").replace(".block_sparse_moe.", ".mlp.")


def _stack_modules(modules: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each stacked projection, each expert's modules in order."""
    found: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for module in modules:
        experts, number, kind = _EXPERT.findall(module)[0]
        stacked, place = _STACKED[kind]
        found[f"{_our_module(experts)}.{stacked}"][int(number)][place] = module
    return {
        name: [[module for _, module in sorted(parts.items())] for _, parts in sorted(by_expert.items())]
        for name, by_expert in found.items()
    }


def _stacked_settings(
    stack: list[list[str]], name: str, config: _Config, place: Location, shapes: dict[str, list[int]]
) -> tuple[int, float]:
    """The rank and alpha of the one adapter that does what those of the separate experts do."""
    count, modules = (
        2 if name.endswith("gate_up_proj") else 1,
        [module for parts in stack for module in parts],
    )
    settings = set(map(config.rank_and_alpha, modules))
    sizes = {tuple(tuple(shapes.get(f"{_PREFIX}{m}.lora_{x}.weight", ())) for x in "AB") for m in modules}
    if len(settings) > 1 or len(sizes) > 1 or () in min(sizes) or len(modules) != count * len(stack):
        raise ModelError(
            f"{place.name} does not adapt all parts of {name} alike, and torchft has them as one matrix. "
            f"{MERGE_WITH_PEFT}"
        )
    rank, alpha = settings.pop()
    return count * rank, alpha * (count**0.5 if config.use_rslora else count)


def _refuse_options(values: dict[str, Any], file: Path) -> None:
    def implemented(key: str, value: Any) -> bool:
        if key in _CHOICES:
            return value in _CHOICES[key]
        # `is`, because 0 can be a choice and equals False.
        return key in _HARMLESS or key in _Config.model_fields or value is False or value in (None, [], {})

    if refused := [f"{key} = {value!r}" for key, value in values.items() if not implemented(key, value)]:
        raise ModelError(
            f"{file} sets {', '.join(refused)}, which torchft does not implement. {MERGE_WITH_PEFT}"
        )


def _read_header(place: Location) -> tuple[dict[str, list[int]], dict[str, str]]:
    """The tensors' shapes, and the file's metadata."""
    place.fetch([ADAPTER_WEIGHTS])
    try:
        with safe_open(place.folder / ADAPTER_WEIGHTS, "numpy") as opened:
            shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
            return shapes, opened.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"cannot read {ADAPTER_WEIGHTS} of {place.name} ({error}). Download it again; "
            "if there is only adapter_model.bin, load and save the adapter once with PEFT"
        ) from None
