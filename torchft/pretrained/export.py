"""Writes a saved model as a Hugging Face folder, a PEFT adapter or a GGUF file, in one process."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchft.errors import StorageError, UserError
from torchft.formats.families import config_from_args, text_config
from torchft.formats.hub import PROCESSOR_FILES, read_json, write_json
from torchft.formats.ollama import modelfile, sample_prompt
from torchft.formats.peft_weights import write_peft_adapter
from torchft.formats.weight_files import with_expert_layout, with_vision, write_hf_weights
from torchft.formats.weights import Weights, rename
from torchft.model.args import EMBEDDING, HEAD, TOKEN_ROWS
from torchft.model.targets import adapted_layers
from torchft.precision import DTYPES
from torchft.pretrained.loading import log_narrowing, main_dtype
from torchft.pretrained.model_card import merge_advice, model_card
from torchft.pretrained.replies import system_turns
from torchft.pretrained.saved_model import Overrides, SavedModel, open_saved
from torchft.pretrained.spec import ModelSpec
from torchft.pretrained.transforms import CastWeights, MergedTokenRows, MergedWeights, ResizedWeights
from torchft.run_dir import EXPORT_RECORD
from torchft.tokenizer.chat_template import ChatTemplate
from torchft.tokenizer.reply_spans import Render

logger = logging.getLogger(__name__)

# The dtypes of each format.
_FORMATS = {"hf": tuple(DTYPES), "gguf": ("fp16", "bf16", "q8_0")}
_PARTIAL = ".torchft-partial"
# A folder does not load without one of these, so they are deleted first and moved in last.
_ENTRY_FILES = ("config.json", "adapter_config.json")


def export(
    path: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str = "hf",
    merge: bool = False,
    best: bool = False,
    dtype: str | None = None,
    overrides: Overrides = None,
    replace: bool = False,
) -> Path:
    """Write what `open_saved` finds at `path` into the folder `to`, or with `format="gguf"` the file `to`.

    In a folder an adapter stays an adapter unless `merge` is set. `dtype` is "fp32", "bf16" or "fp16"; by
    default a model has its source's, and an adapter the one it was trained in. A GGUF file is always merged,
    and is "fp16" (the default), "bf16" or "q8_0". `replace` allows an earlier export at `to`.
    """
    if format not in _FORMATS:
        raise UserError(f"unknown format {format!r}: choose {', '.join(_FORMATS)}")
    if dtype is not None and dtype not in _FORMATS[format]:
        raise UserError(
            f"unknown dtype {dtype!r} for the format {format}: choose {', '.join(_FORMATS[format])}"
        )
    destination = Path(to).expanduser().resolve()
    if format == "gguf":
        _check_gguf_destination(destination, replace=replace)
        saved = open_saved(path, overrides=overrides, best=best)
        with _staged_file(modelfile_path(destination)) as text, _staged_file(destination) as file:
            text.write_text(_modelfile(destination.name, saved.spec), encoding="utf-8")
            _write_gguf(file, saved, dtype or "fp16")
            _check_gguf_destination(destination, replace=replace)  # again, since writing may take minutes
        return destination
    if destination.suffix == ".gguf":
        logger.warning(f"{destination} will be a folder: for a GGUF file, give --format gguf")
    check_destination(destination, replace=replace)
    export_folder(open_saved(path, overrides=overrides, best=best), destination, merge=merge, dtype=dtype)
    return destination


def export_folder(
    saved: SavedModel, destination: Path, *, merge: bool = False, dtype: str | None = None
) -> None:
    spec, target = saved.spec, DTYPES[dtype] if dtype else None
    if any(place and place.folder.resolve() == destination for place in (spec.source, spec.adapter)):
        raise UserError(
            f"{destination} holds the weights that this export is made from: choose another folder"
        )

    as_adapter = spec.config.adapter is not None and not merge
    _log_step(saved)
    with staged_export(destination, saved.checkpoint.step if saved.checkpoint else None) as folder:
        if as_adapter:
            _write_adapter(folder, saved, target)
        else:
            _write_model(folder, saved, target)
        spec.tokenizer.save(folder, _own_end_of_turn(spec))
        (folder / "README.md").write_text(model_card(saved, as_adapter=as_adapter), encoding="utf-8")


def modelfile_path(gguf_file: Path) -> Path:
    """Named after the GGUF file, so that several can share a folder."""
    return gguf_file.with_suffix(".Modelfile")


def _log_step(saved: SavedModel) -> None:
    if saved.checkpoint:
        logger.info(f"exporting step {saved.checkpoint.step}")


def _merged(saved: SavedModel) -> Weights:
    config = saved.spec.config
    if config.adapter is None:
        return saved.weights
    layers = adapted_layers(config.adapter, saved.spec.args)
    weights = MergedTokenRows(saved.weights, config.adapter.train_tokens)
    return MergedWeights(weights, layers, quantized=config.model.quantize is not None)


def _write_gguf(file: Path, saved: SavedModel, dtype: str) -> None:
    from torchft.formats.gguf import GgufModel  # these import the optional package
    from torchft.formats.gguf_tokenizer import add_tokenizer

    spec = saved.spec
    model = GgufModel(spec.source.family, spec.args, dtype)
    render = _renderer(spec)
    prompt = sample_prompt(render) if render else None
    add_tokenizer(model.writer, spec.tokenizer, spec.args.vocab_size, spec.stop_ids, prompt)
    _log_step(saved)
    model.write(file, _merged(saved))


def _modelfile(gguf_name: str, spec: ModelSpec) -> str:
    return modelfile(
        gguf_name,
        _renderer(spec),
        bos=spec.tokenizer.decode(spec.tokenizer.start_ids),
        system="".join(turn["content"] for turn in system_turns(spec.config.data, None)),
        stops=[spec.tokenizer.decode([id_]) for id_ in spec.stop_ids],
    )


def _renderer(spec: ModelSpec) -> Render | None:
    template = spec.tokenizer.templates.get("default")
    variables = spec.tokenizer.template_tokens | spec.tokenizer.template_args
    return ChatTemplate(template, variables, spec.config.data.template_date).render if template else None


def _write_model(folder: Path, saved: SavedModel, dtype: torch.dtype | None) -> None:
    spec, weights = saved.spec, _merged(saved)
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


def _check_gguf_destination(file: Path, *, replace: bool) -> None:
    if find_spec("gguf") is None:
        raise UserError("--format gguf needs the gguf package: pip install 'torchft-trainer[gguf]'")
    if file.suffix != ".gguf" or not file.name.isprintable():
        raise UserError(f"{file.name!r} is no name for a GGUF file: give a printable one that ends in .gguf")
    for target in file, modelfile_path(file):
        if target.is_dir():
            raise UserError(f"{target} is a folder: give another name")
        if target.exists() and not replace:
            raise UserError(f"{target} exists: give another name, or --replace to replace it")


@contextmanager
def _staged_file(file: Path) -> Iterator[Path]:
    """Yield a name to write under. That file becomes `file` if the block succeeds."""
    partial = file.with_name(f".{file.name}{_PARTIAL}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    except OSError as error:
        raise StorageError.writing(file, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def check_destination(folder: Path, *, replace: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file: give a new or empty folder")
    if not replace and any(file.name != _PARTIAL for file in folder.iterdir()):
        raise UserError(f"{folder} is not empty: give a new folder, or --replace to replace an export in it")
    _refuse_overwriting(folder, set(_ENTRY_FILES))


@contextmanager
def staged_export(folder: Path, step: int | None = None) -> Iterator[Path]:
    """Yield an empty folder whose files become `folder`'s if the block succeeds."""
    # An existing folder may be a mount point or a shell's working directory, so it is never renamed.
    exists = folder.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)  # left by an export that was killed
        partial.mkdir(parents=True)
        yield partial
        names = {file.name for file in partial.iterdir()}
        write_json(partial / EXPORT_RECORD, {"files": sorted(names), "step": step})
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if exists:
            _move_in(partial, folder, names)
        else:
            partial.rename(folder)
    except OSError as error:
        raise StorageError.writing(folder, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_in(partial: Path, folder: Path, names: set[str]) -> None:
    _refuse_overwriting(folder, names)
    for name in sorted(_exported(folder), key=lambda name: name not in _ENTRY_FILES):
        (folder / name).unlink()
    for name in [EXPORT_RECORD, *sorted(names, key=lambda name: name in _ENTRY_FILES)]:
        (partial / name).replace(folder / name)


def _exported(folder: Path) -> set[str]:
    listed = read_json(folder / EXPORT_RECORD).get("files", []) if (folder / EXPORT_RECORD).exists() else []
    return {file.name for file in folder.iterdir() if file.name in listed}


def _refuse_overwriting(folder: Path, names: set[str]) -> None:
    if theirs := sorted(name for name in names - _exported(folder) if (folder / name).exists()):
        raise UserError(
            f"{folder} holds {', '.join(theirs)}, which no export wrote. "
            "Move that away, or export to another folder"
        )
