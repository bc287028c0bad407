"""Writes a saved model as a Hugging Face folder, a PEFT adapter or a GGUF file, in one process."""

import logging
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchft.errors import UserError
from torchft.formats.hf_config import config_from_args, text_config
from torchft.formats.hub import PROCESSOR_FILES, write_json
from torchft.formats.ollama import modelfile, sample_prompt
from torchft.formats.peft_weights import write_peft_adapter
from torchft.formats.weight_files import with_expert_layout, with_vision, write_hf_weights
from torchft.formats.weights import Weights, rename
from torchft.generation.prompts import system_turns
from torchft.model.args import EMBEDDING, HEAD, TOKEN_ROWS
from torchft.model.linear import layer_formats
from torchft.model.targets import adapted_layers, bare_model
from torchft.precision import DTYPES
from torchft.pretrained.destination import (
    CARD,
    check_destination,
    check_gguf_destination,
    staged_export,
    staged_gguf,
)
from torchft.pretrained.loading import log_narrowing, main_dtype
from torchft.pretrained.model_card import merge_advice, model_card
from torchft.pretrained.rounding import needs_fp32
from torchft.pretrained.saved_model import Overrides, SavedModel, open_saved
from torchft.pretrained.spec import ModelSpec
from torchft.pretrained.transforms import CastWeights, MergedTokenRows, MergedWeights, ResizedWeights
from torchft.tokenizer.chat_template import ChatTemplate
from torchft.tokenizer.reply_spans import Render

logger = logging.getLogger(__name__)

# The dtypes of each format.
_FORMATS = {"hf": tuple(DTYPES), "gguf": (*DTYPES, "q8_0")}
# Whoever gives a name with one of these expects a file of that kind, and no folder.
_FILE_ENDINGS = (
    ".gguf",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".onnx",
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
)


def export(
    path: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str | None = None,
    merge: bool = False,
    best: bool = False,
    dtype: str | None = None,
    overrides: Overrides = None,
    replace: bool = False,
) -> Path:
    """Write what `open_saved` finds at `path` into the folder `to`, or as the file `to` if it ends in .gguf.

    In a folder an adapter stays an adapter unless `merge` is set. `dtype` is "fp32", "bf16" or "fp16"; by
    default a model has its source's, and an adapter the one it was trained in. A GGUF file is always merged,
    is "fp16" by default, and may also be "q8_0". Either default becomes "fp32" where it would erase most of
    the run's update. `replace` allows an earlier export at `to`.
    """
    if "://" in os.fspath(to):
        raise UserError(f"{to} is a URL: export to a local place, and upload that")
    destination = Path(to).expanduser().resolve()
    ending = destination.suffix.lower()
    format = format or ("gguf" if ending == ".gguf" else "hf")
    if format not in _FORMATS:
        raise UserError(f"unknown format {format!r}: choose {', '.join(_FORMATS)}")
    if dtype is not None and dtype not in _FORMATS[format]:
        raise UserError(
            f"unknown dtype {dtype!r} for the format {format}: choose {', '.join(_FORMATS[format])}"
        )
    if format == "gguf":
        if find_spec("gguf") is None:
            raise UserError("a GGUF file needs the gguf package: pip install 'torchft-trainer[gguf]'")
        check_gguf_destination(destination, replace=replace)
        _export_gguf(open_saved(path, overrides=overrides, best=best), destination, dtype, replace=replace)
        return destination
    if ending in _FILE_ENDINGS:
        raise UserError(
            f"{destination.name} is the name of a file, and this export is a folder: leave out {ending}. "
            "For one file, end the name in .gguf and give no other format"
        )
    check_destination(destination, replace=replace)
    export_folder(open_saved(path, overrides=overrides, best=best), destination, merge=merge, dtype=dtype)
    return destination


def export_folder(
    saved: SavedModel,
    destination: Path,
    *,
    merge: bool = False,
    dtype: str | None = None,
    last_step: int | None = None,
) -> None:
    """Write a Hugging Face folder or a PEFT adapter. If it is a run's result, `last_step` is the run's."""
    spec, target = saved.spec, DTYPES[dtype] if dtype else None
    if any(place and place.folder.resolve() == destination for place in (spec.source, spec.adapter)):
        raise UserError(
            f"{destination} holds the weights that this export is made from: choose another folder"
        )

    as_adapter = spec.config.adapter is not None and not merge
    _log_step(saved)
    with staged_export(
        destination, last_step or (saved.checkpoint.step if saved.checkpoint else None)
    ) as folder:
        if as_adapter:
            _write_adapter(folder, saved, target)
        else:
            _write_model(folder, saved, target)
        spec.tokenizer.save(
            folder, _own_end_of_turn(spec), model_type=None if as_adapter else spec.source.family
        )
        (folder / CARD).write_text(model_card(saved, as_adapter=as_adapter), encoding="utf-8")


def _log_step(saved: SavedModel) -> None:
    if saved.checkpoint:
        logger.info(f"exporting step {saved.checkpoint.step}")


def _merged(saved: SavedModel) -> Weights:
    config = saved.spec.config
    if config.adapter is None:
        return saved.weights
    layers = adapted_layers(config.adapter, saved.spec.args)
    weights = MergedTokenRows(saved.weights, config.adapter.train_tokens)
    return MergedWeights(weights, layers, layer_formats(bare_model(saved.spec.args), config.model.quantize))


def _export_gguf(saved: SavedModel, destination: Path, dtype: str | None, *, replace: bool) -> None:
    from torchft.formats.gguf import GgufModel  # these import the optional package
    from torchft.formats.gguf_tokenizer import add_tokenizer, opening_space

    spec, render = saved.spec, _renderer(saved.spec)
    model = GgufModel(spec.source.family, spec.args)
    prompt, system = sample_prompt(render) if render else None, _system_prompt(spec)
    add_tokenizer(model.writer, spec.tokenizer, spec.args.vocab_size, spec.stop_ids, prompt, system)
    text = modelfile(
        destination.name,
        render,
        bos=spec.tokenizer.decode(spec.tokenizer.start_ids),
        system=system,
        stops=[spec.tokenizer.decode([id_]) for id_ in spec.stop_ids],
        space=opening_space(spec.tokenizer, prompt),
    )
    _log_step(saved)
    weights = _merged(saved)
    if dtype is None:
        dtype = "fp32" if needs_fp32(saved, weights, dict.fromkeys(weights.shapes, torch.float16)) else "fp16"
    with staged_gguf(destination, text, replace=replace) as file:
        model.write(file, weights, dtype)


def _system_prompt(spec: ModelSpec) -> str:
    """The text that a served chat gets if it has no system turn, as in training. It may be empty."""
    turns = system_turns(spec.config.data, None)
    if turns:
        spec.chat.encode_prompt([*turns, {"role": "user", "content": "Hi"}])  # refuses to drop it
    return "".join(turn["content"] for turn in turns)


def _renderer(spec: ModelSpec) -> Render | None:
    template = spec.tokenizer.templates.get("default")
    variables = spec.tokenizer.template_tokens | spec.tokenizer.template_args
    return ChatTemplate(template, variables, spec.config.data.template_date).render if template else None


def _write_model(folder: Path, saved: SavedModel, dtype: torch.dtype | None) -> None:
    spec, weights = saved.spec, _merged(saved)
    if dtype is None and needs_fp32(saved, weights, saved.source_dtypes):
        dtype = torch.float32
    weights = _cast(weights, dict.fromkeys(weights.shapes, dtype) if dtype else dict(saved.source_dtypes))
    name, source = str(main_dtype(weights)).removeprefix("torch."), spec.source
    described = text_config(source.config)
    if source.is_multimodal and spec.config.model.init == "pretrained":
        saved.check_base()
        weights, described = with_vision(weights, source), source.config
        for file in PROCESSOR_FILES:
            if (source.folder / file).exists():
                shutil.copyfile(source.folder / file, folder / file)
    write_hf_weights(folder, with_expert_layout(weights, source) if spec.args.n_experts else weights)

    config = config_from_args(spec.args, described) | _token_ids(spec)
    if "text_config" in config:
        text = {key: value for key, value in config["text_config"].items() if not key.endswith("dtype")}
        config["text_config"] = text | _token_ids(spec)
    write_json(folder / "config.json", config | {"dtype": name, "torch_dtype": name})
    _write_generation_config(folder, spec)


def _write_adapter(folder: Path, saved: SavedModel, dtype: torch.dtype | None) -> None:
    spec, config = saved.spec, saved.spec.config
    assert saved.trained and config.adapter
    saved.check_base()
    weights: Weights = ResizedWeights(saved.trained, spec.args.vocab_size)
    trained_ids = config.adapter.train_tokens or []
    if set(range(spec.source.args.vocab_size, spec.args.vocab_size)) - set(trained_ids):
        # Neither the base nor the adapter has those added tokens' rows, so the whole matrices go along.
        matrices = [EMBEDDING] if spec.args.tie_embeddings else [EMBEDDING, HEAD]
        names = [name for name in [*weights.shapes, *matrices] if name not in TOKEN_ROWS.values()]
        weights = rename(MergedTokenRows(saved.weights, trained_ids), {name: name for name in names})
    if dtype:
        weights = _cast(weights, dict.fromkeys(weights.shapes, dtype))
    write_peft_adapter(folder, weights, config.adapter, spec.source, config.model.quantize)
    _write_generation_config(folder, spec)
    if config.model.init == "random" or spec.source.is_meta:
        logger.info("this adapter's base is not a Hugging Face model: for transformers, export with --merge")
    if advice := merge_advice(saved):
        logger.info(advice)


def _cast(weights: Weights, dtypes: dict[str, torch.dtype]) -> Weights:
    log_narrowing((weights.dtypes[name], dtypes[name]) for name in weights.shapes)
    return CastWeights(weights, dtypes)


def _own_end_of_turn(spec: ModelSpec) -> str | None:
    """The user's own end-of-turn token. It becomes eos_token, the only one at which some tools stop."""
    model, added = spec.config.model, spec.tokenizer.backend.get_added_tokens_decoder()
    # An ordinary token would get other ids around it once it was named.
    token = next((added[id_].content for id_ in spec.stop_ids[:1] if id_ in added), None)
    return token if model.chat_template or token in model.add_tokens else None


def _token_ids(spec: ModelSpec) -> dict[str, Any]:
    stops = spec.stop_ids
    ids: dict[str, Any] = {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    if spec.source.is_meta or spec.config.model.tokenizer:
        ids["bos_token_id"] = spec.tokenizer.bos_id
    return ids


def _write_generation_config(folder: Path, spec: ModelSpec) -> None:
    """The source's sampling settings, stopping at the end-of-turn token that the model was trained on."""
    stale = ("_from_model_config", "transformers_version")
    kept = {key: value for key, value in spec.source.generation.items() if key not in stale}
    write_json(folder / "generation_config.json", kept | _token_ids(spec))
