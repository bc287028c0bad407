"""A PEFT adapter's tensors, in and out."""

from pathlib import Path

from torchft.config import AdapterConfig
from torchft.errors import ModelError
from torchft.formats.json_files import write_json
from torchft.formats.names import EMBEDDING, HEAD
from torchft.formats.peft_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MERGE_WITH_PEFT,
    PeftAdapter,
    our_name,
    peft_config,
    peft_name,
)
from torchft.formats.safetensors_files import SafetensorsFile, write_safetensors
from torchft.formats.source import ModelSource
from torchft.formats.weights import Weights, rename, tie


def open_peft_weights(adapter: PeftAdapter, *, tied: bool) -> Weights:
    file = SafetensorsFile(adapter.folder / ADAPTER_WEIGHTS)
    weights = rename(file, {our_name(key): key for key in file.shapes})
    if not tied:
        return weights
    conflict = (
        f"{adapter.name} unties the embedding from the head (modules_to_save without ensure_weight_tying), "
        f"and torchft keeps them tied. {MERGE_WITH_PEFT}"
    )
    if adapter.unties:
        raise ModelError(conflict)
    return tie(weights, conflict)


def write_peft_adapter(folder: Path, weights: Weights, settings: AdapterConfig, source: ModelSource) -> None:
    names = {name: name for name in weights.shapes}
    if source.args.tie_embeddings and EMBEDDING in names:
        names[HEAD] = EMBEDDING  # PEFT wraps the two modules apart, and looks for both
    tensors = rename(weights, {peft_name(name): held for name, held in names.items()})
    write_safetensors(folder / ADAPTER_WEIGHTS, tensors, list(tensors.shapes))
    write_json(folder / ADAPTER_CONFIG, peft_config(settings, source, names))
