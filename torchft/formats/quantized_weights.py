"""This module reads the weights of a model that is published in float8, MXFP4 or bitsandbytes' NF4.

On disk a packed weight is several tensors: its codes, and their scales. Here it is one again, under the name
and in the shape that it has in an unquantized copy of the model, and it can be read in two ways:

    unpacked   its values, in the model's dtype, as transformers' dequantization gives them
    packed     the same codes and scales as rows of a `WeightFormat`, whose words take the place of the inputs

Whatever renames an unquantized model's tensors, or moves their rows, therefore works on both.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from torchft.errors import ModelError
from torchft.formats.weights import ALL_ROWS, Weights, overlay, raw_bytes, rename
from torchft.model.args import Quantization
from torchft.model.quantization import MXFP4, NF4, STORAGE_DTYPE, published_format
from torchft.precision import DTYPES

_NF4_STATE = ".quant_state.bitsandbytes__nf4"


def unpacked_weights(stored: Weights, quantization: Quantization) -> Weights:
    """Return a folder's `stored` tensors as those of an unquantized copy of the model."""
    found = _find(stored, quantization)
    parts = {part for weight in found.values() for part in weight.parts}
    # Training does not round activations, so it has no use for the scales that float8 inference has for them.
    plain = [name for name in stored.shapes if name not in parts and not name.endswith("activation_scale")]
    return overlay(rename(stored, {name: name for name in plain}), _Unpacked(found))


def packed_words(stored: Weights, quantization: Quantization) -> Weights:
    """Return those of a folder's `stored` weights that can be held packed, as words of their format.

    The words are a row's codes and scales as raw bytes, viewed as 32-bit numbers, which is how a quantized
    layer holds its weight.
    """
    found = _find(stored, quantization)
    return _Packed({name: weight for name, weight in found.items() if weight.has_whole_rows})


class _StoredWeight(ABC):
    """One packed weight on disk: a matrix [outputs, inputs], or experts' [experts, outputs, inputs]."""

    shape: tuple[int, ...]
    parts: list[str]  # the names of the tensors that hold it
    has_whole_rows = True  # whether each row has scales of its own, as a `WeightFormat` needs
    is_transposed = False  # whether an unquantized copy has it as [experts, inputs, outputs]

    def __init__(self, stored: Weights, name: str, quantization: Quantization) -> None:
        self._stored = stored
        self._name = name
        self.format = published_format(quantization)
        self.dtype = DTYPES[quantization.dtype]

    @abstractmethod
    def words(self, start: int, stop: int) -> Tensor:
        """Return a range of the first dimension in the weight's format: [stop - start, ..., words]."""

    def values(self, start: int, stop: int) -> Tensor:
        """Return a range of the first dimension, unpacked: [stop - start, ..., inputs]."""
        words = self.words(start, stop)
        values = self.format.unpack(words.flatten(0, -2), self.shape[-1], self.dtype)
        return values.unflatten(0, words.shape[:-1])

    def oriented_shape(self, width: int) -> tuple[int, ...]:
        """Return the shape that an unquantized copy would have, if each output had `width` inputs."""
        *experts, outputs, _ = self.shape
        return (*experts, width, outputs) if self.is_transposed else (*experts, outputs, width)

    def _need(self, part: str, fits: bool, expected: str) -> None:
        """Raise an error unless the tensor `part`, which should be as `expected` says, `fits`."""
        if not fits:
            found = "missing"
            if part in self._stored.shapes:
                found = f"{self._stored.dtypes[part]} of shape {list(self._stored.shapes[part])}"
            raise ModelError(
                f"the {self.format.name} weight {self._name} cannot be read: {part} should be {expected}, "
                f"and is {found}. Download the model again, or give an unquantized copy"
            )


class _Float8Weight(_StoredWeight):
    """`NAME` in e4m3, and in `NAME_scale_inv` a factor for each block of it, or for each whole matrix.

    The blocks at the lower and the right edge may be smaller than the others.
    """

    def __init__(self, stored: Weights, name: str, quantization: Quantization) -> None:
        """Find the scales of the float8 weight `name`, and check that there is one for each of its blocks."""
        super().__init__(stored, name, quantization)
        self.shape = tuple(stored.shapes[name])
        self._scales = f"{name}_scale_inv"
        self.parts = [name, self._scales]
        self._need(name, len(self.shape) in (2, 3), "a matrix")
        *experts, outputs, inputs = self.shape
        self._block_rows, block_columns = quantization.block or (outputs, inputs)
        self._grid = (*experts, math.ceil(outputs / self._block_rows), math.ceil(inputs / block_columns))
        found = stored.shapes.get(self._scales)
        # A matrix's single scale is stored with any number of dimensions, or none.
        fits = found is not None and _without_ones(found) == _without_ones(self._grid)
        fits = fits and stored.dtypes[self._scales] in DTYPES.values()
        self._need(self._scales, fits, f"floats of shape {list(self._grid)}")

    def words(self, start: int, stop: int) -> Tensor:
        """Return the rows (or experts) from `start` to `stop` as a packed layer holds them.

        Each row has its float8 codes, and then a copy of the scales of the blocks that it lies in.
        """
        codes = self._stored.read(self._name, slice(start, stop)).view(torch.uint8)
        grid = self._stored.read(self._scales).float().reshape(self._grid)
        if len(self.shape) == 2:
            scales = grid[torch.arange(start, stop) // self._block_rows]
        else:
            scales = grid[start:stop, torch.arange(self.shape[1]) // self._block_rows]
        return self.format.join(codes, scales)


class _Mxfp4Weight(_StoredWeight):
    """Experts' codes in `NAME_blocks`, [experts, outputs, blocks, 16], and exponents in `NAME_scales`."""

    is_transposed = True

    def __init__(self, stored: Weights, name: str, quantization: Quantization) -> None:
        """Find the codes and the scales of the experts' MXFP4 weight `name`, and check their shapes."""
        super().__init__(stored, name, quantization)
        self.parts = [f"{name}_blocks", f"{name}_scales"]
        codes, scales = self.parts
        shape = tuple(stored.shapes[codes])
        fits = len(shape) == 4 and shape[3] == MXFP4.BLOCK // 2 and stored.dtypes[codes] == torch.uint8
        self._need(codes, fits, "bytes of shape [experts, outputs, blocks, 16]")
        fits = tuple(stored.shapes.get(scales, ())) == shape[:3] and stored.dtypes[scales] == torch.uint8
        self._need(scales, fits, f"bytes of shape {list(shape[:3])}")
        self.shape = (*shape[:2], shape[2] * MXFP4.BLOCK)

    def words(self, start: int, stop: int) -> Tensor:
        codes, scales = (self._stored.read(part, slice(start, stop)) for part in self.parts)
        return self.format.join(codes.flatten(2), scales)


class _Nf4State(BaseModel):
    """What bitsandbytes stores about a weight, as JSON in a tensor of bytes."""

    shape: tuple[PositiveInt, PositiveInt]
    blocksize: Literal[64, 128, 256, 512, 1024, 2048, 4096]
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


class _Nf4Weight(_StoredWeight):
    """The codes of a flattened matrix in `NAME`, and a scale for each block of them in `NAME.absmax`.

    Nested scales are themselves quantized: each is a byte that picks a value of `nested_quant_map`, which is
    multiplied by its group's `nested_absmax`, and to which the state's `nested_offset` is added.
    """

    def __init__(self, stored: Weights, name: str, quantization: Quantization) -> None:
        """Find the tensors in which bitsandbytes stores the NF4 weight `name`, and check their shapes.

        A byte holds two codes. Nested scales are themselves quantized, to one of 256 values.
        """
        super().__init__(stored, name, quantization)
        try:
            self._state = _Nf4State.model_validate_json(bytes(raw_bytes(stored.read(name + _NF4_STATE))))
        except ValidationError:
            self._need(name + _NF4_STATE, False, "JSON that describes a matrix in blocks of 64 or more")
        self.shape = self._state.shape
        self.has_whole_rows = self.shape[1] % NF4.BLOCK == 0
        self.parts = [name, name + _NF4_STATE, f"{name}.quant_map"]

        weights = math.prod(self.shape)
        blocks = math.ceil(weights / self._state.blocksize)
        lengths = {"absmax": blocks}
        if self._state.nested_blocksize:
            lengths["nested_absmax"] = math.ceil(blocks / self._state.nested_blocksize)
            lengths["nested_quant_map"] = 256
        for suffix, length in lengths.items():
            part = f"{name}.{suffix}"
            self._need(part, tuple(stored.shapes.get(part, ())) == (length,), f"of shape [{length}]")
            self.parts.append(part)
        # For FSDP's sake, some copies store the codes' bytes as numbers of a wider dtype.
        self._itemsize = stored.dtypes.get(name, torch.uint8).itemsize
        length = math.ceil(weights / 2 / self._itemsize)
        self._need(name, tuple(stored.shapes.get(name, ())) == (length, 1), f"of shape [{length}, 1]")

    def words(self, start: int, stop: int) -> Tensor:
        blocks_a_row = self.shape[1] // NF4.BLOCK
        codes, scales = self._blocks(start * blocks_a_row, stop * blocks_a_row)
        return self.format.join(codes.view(stop - start, -1), scales.view(stop - start, -1))

    def values(self, start: int, stop: int) -> Tensor:
        """Unpack the blocks that the rows reach, since a block may run on from one row into the next."""
        inputs = self.shape[1]
        first, skipped = divmod(start * inputs, NF4.BLOCK)
        words = self.format.join(*self._blocks(first, math.ceil(stop * inputs / NF4.BLOCK)))
        flat = self.format.unpack(words, NF4.BLOCK, self.dtype).flatten()
        return flat[skipped : skipped + (stop - start) * inputs].view(-1, inputs)

    def _blocks(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return a range of the blocks of 64 weights: their codes, [blocks, 32], and scales, [blocks, 1]."""
        bytes_a_block = NF4.BLOCK // 2
        numbers_a_block = bytes_a_block // self._itemsize
        stop_number = min(stop * numbers_a_block, self._stored.shapes[self._name][0])
        numbers = self._stored.read(self._name, slice(start * numbers_a_block, stop_number))
        codes = numbers.flatten().view(torch.uint8)
        codes = torch.nn.functional.pad(codes, (0, -len(codes) % bytes_a_block))  # the last may be short

        index = torch.arange(start, stop) // (self._state.blocksize // NF4.BLOCK)  # of each one's scale
        scales = self._read("absmax")[index]
        if self._state.nested_blocksize:
            factors = self._read("nested_absmax")[index // self._state.nested_blocksize]
            scales = self._read("nested_quant_map")[scales.long()] * factors + self._state.nested_offset
        return codes.view(-1, bytes_a_block), scales.float()[:, None]

    def _read(self, suffix: str) -> Tensor:
        return self._stored.read(f"{self._name}.{suffix}")


def _find(stored: Weights, quantization: Quantization) -> dict[str, _StoredWeight]:
    """Find the packed weights among a folder's tensors, by the names that they have when unpacked."""
    if quantization.format == "float8":
        names = [name for name, dtype in stored.dtypes.items() if dtype == torch.float8_e4m3fn]
        return {name: _Float8Weight(stored, name, quantization) for name in names}
    kind, suffix = (_Mxfp4Weight, "_blocks") if quantization.format == "mxfp4" else (_Nf4Weight, _NF4_STATE)
    names = [name.removesuffix(suffix) for name in stored.shapes if name.endswith(suffix)]
    return {name: kind(stored, name, quantization) for name in names}


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class _Unpacked:
    """The `Weights` that are the values of packed ones."""

    def __init__(self, found: dict[str, _StoredWeight]) -> None:
        self._found = found
        self.shapes = {name: weight.oriented_shape(weight.shape[-1]) for name, weight in found.items()}
        self.dtypes = {name: weight.dtype for name, weight in found.items()}
        # Whoever wants a few of an expert's rows has to ask for the whole expert, and then asks again.
        self._unpack = lru_cache(maxsize=1)(lambda name, start, stop: found[name].values(start, stop))

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        start, stop, _ = rows.indices(self.shapes[name][0])
        values = self._unpack(name, start, stop)
        return values.mT if self._found[name].is_transposed else values


class _Packed:
    """The `Weights` that are packed ones' words."""

    def __init__(self, found: dict[str, _StoredWeight]) -> None:
        self._found = found
        self.dtypes = dict.fromkeys(found, STORAGE_DTYPE)
        self.shapes = {}
        for name, weight in found.items():
            _, words = weight.format.storage(*weight.shape[-2:])
            self.shapes[name] = weight.oriented_shape(words)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        start, stop, _ = rows.indices(self.shapes[name][0])
        words = self._found[name].words(start, stop)
        return words.mT if self._found[name].is_transposed else words
