"""The formats in which a frozen weight can be held packed, in fewer bits than it is computed with.

A format is a subclass of `WeightFormat`. One that torchft rounds weights to is a row of `FORMATS`, and one
that models are published in is a case of `published_format`. Each linear layer has its own, or none, as
`Linear.format`. The model, the kernels, loading, the planner and export know a format by that class alone.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchft.model.args import Quantization
from torchft.precision import DTYPES, narrows

# Packed bytes are stored as words of this dtype, whatever their format. FSDP needs one floating dtype for all
# of a group, and a 16-bit one is unsafe: some bit patterns are NaNs, which CUDA's batched copy rewrites.
STORAGE_DTYPE = torch.float32
_WORD_BYTES = STORAGE_DTYPE.itemsize
_NIBBLES_PER_WORD = 2 * _WORD_BYTES
_FP32_FRACTION_BITS = 23
_FLOAT8_VALUES = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).tolist())

# How many weights are unpacked at a time. More on a GPU, where each piece costs kernel launches.
_WEIGHTS_AT_A_TIME = {"cpu": 2**21, "cuda": 2**24}


class WeightFormat(ABC):
    """A way to pack a weight, [rows, columns], into a smaller matrix of words, [rows, words].

    Each packed row holds all that is needed to unpack it, its scales included. Any slice of rows therefore
    stands alone, so that FSDP can shard a packed weight and loading can stream it, like any other.
    """

    name: str  # for messages
    is_published = False  # whether a layer is filled with its source's own codes, and not by `pack`

    @abstractmethod
    def storage(self, rows: int, columns: int) -> tuple[int, int]:
        """Give the shape, in words of `STORAGE_DTYPE`, that a weight of this size has once it is packed."""

    @abstractmethod
    def pack(self, rows: Tensor) -> Tensor:
        """Round some rows of a weight to this format: [rows, columns] -> [rows, words]."""

    @abstractmethod
    def unpack(self, packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
        """Recover the values of some packed rows: [rows, words] -> [rows, columns]."""

    def scratch_bytes(self, weights: int, device_type: str) -> int:
        """Tell the planner how much `unpack` allocates beside its result, for a matrix of `weights`."""
        return 0

    def code_book(self, device: torch.device) -> Tensor | None:
        """Give the value of each code, if `unpack_compiled` looks codes up.

        The kernels pass the table into their compiled graphs, which would otherwise copy it from the host.
        """
        return None

    def unpack_compiled(
        self, packed: Tensor, code_book: Tensor | None, columns: int, dtype: torch.dtype
    ) -> Tensor:
        """Compute `unpack` inside a compiled graph, where another formulation may be faster."""
        return self.unpack(packed, columns, dtype)


@dataclass(frozen=True, kw_only=True)
class ScaledCodes(WeightFormat):
    """A format whose packed row is a code for each weight, and then a scale for each block of weights.

    A weight is its code's value times its block's scale, computed in fp32.
    """

    is_published: bool = False
    # The dtypes that this product is rounded to, in turn. They are those that the weight would pass through
    # if it were unpacked once and held so, which makes both ways of holding it give the same values.
    roundings: tuple[torch.dtype, ...] = ()

    @abstractmethod
    def _values(self, packed: Tensor, columns: int) -> Tensor:
        """Compute the products with few operations: [rows, words] -> [rows, columns] in fp32."""

    @abstractmethod
    def _values_elementwise(self, packed: Tensor, code_book: Tensor, columns: int) -> Tensor:
        """Compute `_values` so that a compiler generates one kernel, with no intermediate tensors."""

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Make packed rows, [..., words], of their codes' bytes and their scales. Each is padded to words."""
        parts = [part.contiguous().view(torch.uint8) for part in (codes, scales)]
        padded = [F.pad(part, (0, -part.shape[-1] % _WORD_BYTES)) for part in parts]
        return torch.cat(padded, -1).view(STORAGE_DTYPE)

    def unpack(self, packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
        """Unpack a few rows at a time, so that the temporary indices and fp32 values stay small."""
        weight = packed.new_empty(len(packed), columns, dtype=dtype)
        rows = _WEIGHTS_AT_A_TIME["cpu" if packed.is_cpu else "cuda"] // columns + 1
        for source, target in zip(packed.split(rows), weight.split(rows), strict=True):
            values = self._values(source, columns)
            for rounding in self._roundings_before(dtype):
                values = values.to(rounding)
            target.copy_(values)
        return weight

    def scratch_bytes(self, weights: int, device_type: str) -> int:
        """Count an fp32 value for each weight in one piece, and two bytes for its index or its rounding."""
        return min(weights, _WEIGHTS_AT_A_TIME[device_type]) * (2 + 4)

    def unpack_compiled(
        self, packed: Tensor, code_book: Tensor | None, columns: int, dtype: torch.dtype
    ) -> Tensor:
        """Unpack quantized rows to [rows, columns] inside a compiled graph, rounded just as `unpack` does."""
        assert code_book is not None
        values = self._values_elementwise(packed, code_book, columns)
        for rounding in self._roundings_before(dtype):
            # Inductor leaves out a cast to 16 bits in the middle of a kernel, unless the bits are used.
            values = (values.to(rounding).view(torch.int16) | 0).view(rounding)
        return values.to(dtype)

    def _roundings_before(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """Leave out a last rounding that the cast to `dtype` does anyway."""
        return self.roundings[:-1] if self.roundings and self.roundings[-1] == dtype else self.roundings


class NF4(ScaledCodes):
    """4-bit NormalFloat, as in the QLoRA paper: 4.5 bits a weight, with the scales.

    A packed row is its 4-bit codes, two a byte and the upper half first, and then an fp32 scale for each
    block of 64 weights. A weight is `LEVELS[code] * scale`.
    """

    name = "NF4"
    BLOCK = 64
    # Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
    LEVELS = (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    )  # fmt: skip

    def storage(self, rows: int, columns: int) -> tuple[int, int]:
        words_per_block = self.BLOCK // _NIBBLES_PER_WORD + 1  # the codes, and the scale
        return rows, math.ceil(columns / self.BLOCK) * words_per_block

    def pack(self, rows: Tensor) -> Tensor:
        """Scale each block by its largest magnitude, and round each weight to the nearest level."""
        blocks = _in_blocks(rows, self.BLOCK)
        scales = blocks.abs().amax(-1, keepdim=True)  # [rows, blocks, 1]
        scaled = blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)
        codes = _nearest(scaled, self.code_book(rows.device)).flatten(1)
        return self.join(codes[:, 0::2] << 4 | codes[:, 1::2], scales.flatten(1))

    def code_book(self, device: torch.device) -> Tensor:
        return _table_on(device, self.LEVELS)

    def _values(self, packed: Tensor, columns: int) -> Tensor:
        """Decode packed NF4 rows to [rows, columns] in fp32: each code's level times its block's scale."""
        words, scales = self._codes_and_scales(packed, columns)
        levels = self.code_book(packed.device)
        level_pairs = torch.cartesian_prod(levels, levels)  # [256, 2]: the two values in each possible byte
        values = F.embedding(words.view(torch.uint8).int(), level_pairs).view(*scales.shape, self.BLOCK)
        return values.mul_(scales[:, :, None]).flatten(1)[:, :columns]

    def _values_elementwise(self, packed: Tensor, code_book: Tensor, columns: int) -> Tensor:
        """Decode packed NF4 rows to [rows, columns] by indexing alone, which compiles to one kernel."""
        words, scales = self._codes_and_scales(packed, columns)
        column = torch.arange(columns, device=words.device)
        # A 32-bit word holds eight codes: lowest byte first, and in each byte the upper four bits first.
        shifts = 4 * ((column.int() & 7) ^ 1)
        codes = (words[:, column // _NIBBLES_PER_WORD].view(torch.int32) >> shifts) & 15
        return code_book[codes] * scales[:, column // self.BLOCK]

    def _codes_and_scales(self, packed: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """Split packed rows into the words with their codes, [rows, 8 * blocks], and their scales."""
        blocks = math.ceil(columns / self.BLOCK)
        return packed[:, :-blocks], packed[:, -blocks:]


class MXFP4(ScaledCodes):
    """The 4-bit floats of the Microscaling formats, in which gpt-oss is published: 4.25 bits a weight.

    A packed row is its 4-bit codes, two a byte and the lower half first, and then a byte for each block of 32
    weights. A weight is `LEVELS[code] * 2 ** (byte - 127)`.
    """

    name = "MXFP4"
    BLOCK = 32
    LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

    def storage(self, rows: int, columns: int) -> tuple[int, int]:
        blocks = math.ceil(columns / self.BLOCK)
        return rows, self._code_words(columns) + math.ceil(blocks / _WORD_BYTES)

    def pack(self, rows: Tensor) -> Tensor:
        """Scale each block's largest magnitude into [4, 8), and round each weight to the nearest level."""
        blocks = _in_blocks(rows, self.BLOCK)
        largest = blocks.abs().amax(-1, keepdim=True)  # [rows, blocks, 1]
        exponents = ((largest.view(torch.int32) >> _FP32_FRACTION_BITS) - 2).clamp_min(0)
        magnitudes = _nearest(blocks.abs() / self._scales(exponents), self.code_book(rows.device)[:8])
        codes = (blocks.signbit().to(torch.uint8) << 3 | magnitudes).flatten(1)
        return self.join(codes[:, 1::2] << 4 | codes[:, 0::2], exponents.flatten(1).to(torch.uint8))

    def code_book(self, device: torch.device) -> Tensor:
        return _table_on(device, self.LEVELS)

    def _values(self, packed: Tensor, columns: int) -> Tensor:
        """Decode packed MXFP4 rows to [rows, columns] in fp32: each code's level times its block's scale."""
        words = self._code_words(columns)
        levels = self.code_book(packed.device)
        level_pairs = torch.cartesian_prod(levels, levels).flip(1)  # [256, 2]: the values in each byte
        values = F.embedding(packed[:, :words].view(torch.uint8).int(), level_pairs)
        values = values.view(len(packed), -1, self.BLOCK)
        exponents = packed[:, words:].view(torch.uint8)[:, : values.shape[1], None]
        return values.mul_(self._scales(exponents.int())).flatten(1)[:, :columns]

    def _values_elementwise(self, packed: Tensor, code_book: Tensor, columns: int) -> Tensor:
        """Decode packed MXFP4 rows to [rows, columns] by indexing alone, which compiles to one kernel."""
        column = torch.arange(columns, device=packed.device)
        codes = _bit_fields(packed, column, bits=4)
        exponents = _bit_fields(packed[:, self._code_words(columns) :], column // self.BLOCK, bits=8)
        return code_book[codes] * self._scales(exponents)

    def _code_words(self, columns: int) -> int:
        return math.ceil(columns / self.BLOCK) * self.BLOCK // _NIBBLES_PER_WORD

    @staticmethod
    def _scales(exponents: Tensor) -> Tensor:
        """Compute 2 ** (exponents - 127) exactly, by writing int32 `exponents` into the bits of an fp32."""
        smallest = 1 << (_FP32_FRACTION_BITS - 1)  # 2 ** -127 is subnormal
        return (exponents << _FP32_FRACTION_BITS).clamp_min(smallest).view(torch.float32)


@dataclass(frozen=True, kw_only=True)
class Float8(ScaledCodes):
    """8-bit floats with four bits of exponent (e4m3), and an fp32 scale for each `block` of a row's weights.

    A source shares a scale among many rows. Here each of them has a copy, so that it stands alone.
    """

    name = "float8"
    block: int | None = None  # None: the whole row

    def storage(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, math.ceil(columns / _WORD_BYTES) + math.ceil(columns / (self.block or columns))

    def pack(self, rows: Tensor) -> Tensor:
        """Scale each block's largest magnitude to the largest float8, and round each weight."""
        columns = rows.shape[1]
        blocks = _in_blocks(rows, self.block or columns)
        scales = blocks.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)).to(torch.float8_e4m3fn)
        return self.join(codes.flatten(1)[:, :columns], scales.flatten(1))

    def code_book(self, device: torch.device) -> Tensor:
        """Give all 256 values. Compiled code looks them up, since Triton has no e4m3 before Ada GPUs."""
        return _table_on(device, _FLOAT8_VALUES)

    def _values(self, packed: Tensor, columns: int) -> Tensor:
        """Decode packed float8 rows to [rows, columns] in fp32: each code's value times its block's scale."""
        words = math.ceil(columns / _WORD_BYTES)
        codes = packed[:, :words].view(torch.float8_e4m3fn)[:, :columns]
        values = _in_blocks(codes, self.block or columns)
        return values.mul_(packed[:, words:, None]).flatten(1)[:, :columns]

    def _values_elementwise(self, packed: Tensor, code_book: Tensor, columns: int) -> Tensor:
        column = torch.arange(columns, device=packed.device)
        scales = packed[:, math.ceil(columns / _WORD_BYTES) :]
        return code_book[_bit_fields(packed, column, bits=8)] * scales[:, column // (self.block or columns)]


# By the value of `model.quantize` or `distill.quantize`.
FORMATS: dict[str, WeightFormat] = {"nf4": NF4()}


@cache
def published_format(quantization: Quantization, held_as: torch.dtype = torch.float32) -> ScaledCodes:
    """Return the format that holds a quantized source's weights exactly as they are published.

    It unpacks to the values that a weight would have if it were unpacked once, and held in `held_as`.
    """
    dtype = DTYPES[quantization.dtype]
    roundings = [] if dtype == torch.float32 else [dtype]
    if narrows(dtype, held_as):
        roundings.append(held_as)
    if quantization.format == "float8":
        block = quantization.block[1] if quantization.block else None
        return Float8(is_published=True, roundings=tuple(roundings), block=block)
    kind = MXFP4 if quantization.format == "mxfp4" else NF4
    return kind(is_published=True, roundings=tuple(roundings))


def _in_blocks(rows: Tensor, block: int) -> Tensor:
    """Cut rows into blocks in fp32, with zeros after their ends: [rows, columns] -> [rows, blocks, block]."""
    values = rows.float()
    if rows.shape[1] % block:
        values = F.pad(values, (0, -rows.shape[1] % block))
    return values.unflatten(1, (-1, block)).contiguous()


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    """Give the index, as a byte, of the nearest of the ascending `levels` to each value."""
    midpoints = (levels[1:] + levels[:-1]) / 2
    return torch.bucketize(values, midpoints, out_int32=True).to(torch.uint8)


def _bit_fields(words: Tensor, index: Tensor, bits: int) -> Tensor:
    """Read each row of `words` as numbers of `bits` bits, the lowest first, and give those at `index`."""
    per_word = 8 * _WORD_BYTES // bits
    shifts = bits * (index.int() % per_word)
    return (words[:, index // per_word].view(torch.int32) >> shifts) & (2**bits - 1)


@cache
@torch.inference_mode(False)  # or autograd could not save the cached tensor
def _table_on(device: torch.device, values: tuple[float, ...]) -> Tensor:
    """Copy constants to a device, once for each device."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
