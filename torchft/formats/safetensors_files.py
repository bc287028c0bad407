"""Reading and writing safetensors files without holding them in memory."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from torchft.errors import ModelError
from torchft.formats.weights import ALL_ROWS, Weights, pieces, raw_bytes

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_BYTES_PER_MAPPING = 8 << 20


class SafetensorsFile:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._mapping: safe_open | None = None
        self._bytes_read = 0
        try:
            with safe_open(file, "pt") as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                self.shapes = {name: tuple(tensor.get_shape()) for name, tensor in slices.items()}
                codes = {name: tensor.get_dtype() for name, tensor in slices.items()}
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"cannot read {file} ({error}). "
                "If it is missing, cut short or a Git LFS pointer, download it again"
            ) from None
        for name, code in codes.items():
            if code not in _DTYPES:
                raise ModelError(
                    f"{file} holds {name} as {code}. torchft reads fp32, bf16 and fp16 weights, not "
                    'pre-quantized ones; for QLoRA, give the unquantized model and set model.quantize = "nf4"'
                )
        self.dtypes = {name: _DTYPES[code] for name, code in codes.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        mapping = self._mapping or safe_open(self._file, "pt")
        tensor = mapping.get_slice(name)[rows]
        # A mapping is dropped after a few megabytes, so that its pages leave this process with the tensors.
        self._bytes_read += tensor.nbytes
        self._mapping = mapping
        if self._bytes_read >= _BYTES_PER_MAPPING:
            self._mapping, self._bytes_read = None, 0
        return tensor


def byte_size(weights: Weights, name: str) -> int:
    return math.prod(weights.shapes[name]) * weights.dtypes[name].itemsize


def write_safetensors(file: Path, weights: Weights, names: Sequence[str]) -> None:
    """Write the tensors piece by piece. The library's own writer wants a whole file in memory."""
    names = sorted(names, key=lambda name: -weights.dtypes[name].itemsize)  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + byte_size(weights, name)
        header[name] = {
            "dtype": _CODES[weights.dtypes[name]],
            "shape": list(weights.shapes[name]),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for rows in pieces(weights.shapes[name]):
                out.write(raw_bytes(weights.read(name, rows)))
