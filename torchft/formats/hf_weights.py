"""The weights of a Hugging Face folder: one safetensors file, or shards and their index."""

from pathlib import Path

from pydantic import BaseModel

from torchft.errors import ModelError
from torchft.formats.hub import Location
from torchft.formats.json_files import read_json, validate, write_json
from torchft.formats.safetensors_files import SafetensorsFile, byte_size, write_safetensors
from torchft.formats.weights import Selection, Weights, rename

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9


class _Index(BaseModel):
    weight_map: dict[str, str]


def open_hf_weights(place: Location) -> Weights:
    # Where both exist, transformers too reads the single file.
    sharded = (place.folder / _INDEX).exists() and not (place.folder / _SINGLE_FILE).exists()
    weights = _open_shards(place) if sharded else _open_single_file(place)
    # Old files hold RoPE's frequencies, which follow from the config.
    return rename(
        weights, {name: name for name in weights.shapes if not name.endswith("rotary_emb.inv_freq")}
    )


def _open_single_file(place: Location) -> Weights:
    place.fetch([_SINGLE_FILE])
    if not (place.folder / _SINGLE_FILE).exists():
        raise ModelError(
            f"{place.name} has neither {_SINGLE_FILE} nor {_INDEX}. pytorch_model.bin is not read: "
            'load and save it once with transformers. To train from scratch, set model.init = "random"'
        )
    return SafetensorsFile(place.folder / _SINGLE_FILE)


def _open_shards(place: Location) -> Weights:
    index_file = place.folder / _INDEX
    homes = validate(_Index, read_json(index_file), index_file).weight_map
    files = sorted(set(homes.values()))
    place.fetch(files)
    shards = {file: SafetensorsFile(place.folder / file) for file in files}
    for name, file in homes.items():
        if name not in shards[file].shapes:
            raise ModelError(
                f"{index_file} says that {file} holds {name}, but it does not: download both again"
            )
    return Selection({name: (shards[file], name) for name, file in homes.items()})


def write_hf_weights(folder: Path, weights: Weights, shard_bytes: int = _SHARD_BYTES) -> None:
    sizes = {name: byte_size(weights, name) for name in weights.shapes}
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        write_safetensors(folder / _SINGLE_FILE, weights, shards[0])
        return
    homes: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, weights, names)
        homes |= dict.fromkeys(names, file)
    write_json(folder / _INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes})
