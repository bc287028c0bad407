"""Writing a saved model as a Hugging Face folder or a PEFT adapter, a piece at a time, in one process."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from torchft.errors import UserError
from torchft.formats.hf_config import config_from_args
from torchft.formats.hf_weights import write_hf_weights
from torchft.formats.json_files import write_json
from torchft.formats.names import EMBEDDING, HEAD
from torchft.formats.peft_weights import write_peft_adapter
from torchft.formats.weights import Weights, overlay, rename
from torchft.precision import DTYPES
from torchft.runs.build import log_narrowing, main_dtype
from torchft.runs.card import model_card
from torchft.runs.derived import CastWeights, GrownWeights, MergedWeights
from torchft.runs.destination import check_destination, publishing
from torchft.runs.inputs import Inputs
from torchft.runs.saved import Overrides, SavedModel, open_saved

logger = logging.getLogger(__name__)


def export(
    path: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    merge: bool = False,
    best: bool = False,
    dtype: str | None = None,
    overrides: Overrides = None,
    replace: bool = False,
) -> Path:
    """Write what `open_saved` finds at `path` into the folder `to`.

    An adapter stays an adapter unless `merge` is set. `dtype` is "fp32", "bf16" or "fp16"; by default a model
    has its source's, and an adapter the one it was trained in. `replace` allows an earlier export in `to`.
    """
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"unknown dtype {dtype!r}: choose {', '.join(DTYPES)}")
    destination = Path(to).expanduser().resolve()
    check_destination(destination, replace=replace)
    saved = open_saved(path, overrides=overrides, best=best)
    inputs, target = saved.inputs, DTYPES[dtype] if dtype else None
    if any(place and place.folder.resolve() == destination for place in (inputs.source, inputs.adapter)):
        raise UserError(
            f"{destination} holds the weights that this export is made from: choose another folder"
        )

    as_adapter = inputs.config.adapter is not None and not merge
    if saved.checkpoint:
        logger.info(f"exporting step {saved.checkpoint.step}")
    with publishing(destination) as folder:
        if as_adapter:
            _write_adapter(folder, saved, target)
        else:
            _write_model(folder, saved, target)
        inputs.tokenizer.save(folder)
        (folder / "README.md").write_text(model_card(saved, as_adapter=as_adapter), encoding="utf-8")
    return destination


def _write_model(folder: Path, saved: SavedModel, dtype: torch.dtype | None) -> None:
    inputs, weights = saved.inputs, saved.weights
    if adapter := inputs.config.adapter:
        quantized = inputs.config.model.quantize is not None
        weights = MergedWeights(weights, adapter.alpha / adapter.rank, quantized=quantized)
    weights = _cast(weights, dict.fromkeys(weights.shapes, dtype) if dtype else dict(saved.source_dtypes))
    write_hf_weights(folder, weights)

    name = str(main_dtype(weights)).removeprefix("torch.")
    config = config_from_args(inputs.args, inputs.source.config) | _token_ids(inputs)
    write_json(folder / "config.json", config | {"dtype": name, "torch_dtype": name})
    _write_generation_config(folder, inputs)


def _write_adapter(folder: Path, saved: SavedModel, dtype: torch.dtype | None) -> None:
    inputs, config = saved.inputs, saved.inputs.config
    assert saved.trained and config.adapter
    saved.check_base()
    weights: Weights = GrownWeights(saved.trained, inputs.args.vocab_size)
    if inputs.args.vocab_size > inputs.source.args.vocab_size:
        # The base lacks the added tokens' rows, so even frozen embeddings travel with the adapter.
        matrices = [EMBEDDING] if inputs.args.tie_embeddings else [EMBEDDING, HEAD]
        if frozen := {name: name for name in matrices if name not in weights.shapes}:
            weights = overlay(weights, rename(saved.weights, frozen))
    if dtype:
        weights = _cast(weights, dict.fromkeys(weights.shapes, dtype))
    write_peft_adapter(folder, weights, config.adapter, inputs.source)
    _write_generation_config(folder, inputs)
    if config.model.init == "random" or inputs.source.is_meta:
        logger.info("this adapter's base is no Hugging Face folder: for transformers, export with --merge")


def _cast(weights: Weights, dtypes: dict[str, torch.dtype]) -> Weights:
    log_narrowing((weights.dtypes[name], dtypes[name]) for name in weights.shapes)
    return CastWeights(weights, dtypes)


def _token_ids(inputs: Inputs) -> dict[str, Any]:
    stops = inputs.stop_ids
    ids: dict[str, Any] = {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    if inputs.source.is_meta or inputs.config.model.tokenizer:
        ids["bos_token_id"] = inputs.tokenizer.bos_id
    return ids


def _write_generation_config(folder: Path, inputs: Inputs) -> None:
    """The source's sampling settings, stopping at the end-of-turn token that the model was trained on."""
    stale = ("_from_model_config", "transformers_version")
    kept = {key: value for key, value in inputs.source.generation.items() if key not in stale}
    write_json(folder / "generation_config.json", kept | _token_ids(inputs))
