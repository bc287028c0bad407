"""The formats in which a frozen weight can be held packed, in fewer bits than it is computed with.

A format is a subclass of `WeightFormat` and a row of `FORMATS`. Each linear layer has its own, or none, as
`Linear.format`. The model, the kernels, loading, the planner and export know a format by that class alone.
"""

import math
from abc import ABC, abstractmethod
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# Packed bytes are stored as words of this dtype, whatever their format. FSDP needs one floating dtype for all
# of a group, and a 16-bit one is unsafe: some bit patterns are NaNs, which CUDA's batched copy rewrites.
STORAGE_DTYPE = torch.float32


class WeightFormat(ABC):
    """A way to pack a weight, [rows, columns], into a smaller matrix of words, [rows, words].

    Each packed row holds all that is needed to unpack it, its scales included. Any slice of rows therefore
    stands alone, so that FSDP can shard a packed weight and loading can stream it, like any other.
    """

    name: str  # for messages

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


class NF4(WeightFormat):
    """4-bit NormalFloat, as in the QLoRA paper: 4.5 bits a weight, with the scales.

    A packed row is its 4-bit codes, two a byte, and then an fp32 scale for each block of 64 weights. A weight
    is `LEVELS[code] * scale`.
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
    _CODES_PER_WORD = 8

    def storage(self, rows: int, columns: int) -> tuple[int, int]:
        words_per_block = self.BLOCK // self._CODES_PER_WORD + 1  # the codes, and the scale
        return rows, self._blocks(columns) * words_per_block

    def pack(self, rows: Tensor) -> Tensor:
        """Scale each block by its largest magnitude, and round each weight to the nearest level."""
        padded = F.pad(rows.float(), (0, -rows.shape[1] % self.BLOCK))
        blocks = padded.unflatten(1, (-1, self.BLOCK)).contiguous()  # [rows, blocks, 64]
        scales = blocks.abs().amax(-1, keepdim=True)  # [rows, blocks, 1]
        scaled = blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)
        levels = self.code_book(rows.device)
        midpoints = (levels[1:] + levels[:-1]) / 2
        codes = torch.bucketize(scaled, midpoints, out_int32=True).to(torch.uint8).flatten(1)
        code_pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
        return torch.cat([code_pairs, scales.flatten(1).view(torch.uint8)], 1).view(STORAGE_DTYPE)

    def unpack(self, packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
        """Unpack a few rows at a time, so that the temporary indices and fp32 values stay small."""
        levels = self.code_book(packed.device)
        level_pairs = torch.cartesian_prod(levels, levels)  # [256, 2]: the two values in each possible byte
        weight = packed.new_empty(len(packed), columns, dtype=dtype)
        rows = _WEIGHTS_AT_A_TIME["cpu" if packed.is_cpu else "cuda"] // columns + 1
        for source, target in zip(packed.split(rows), weight.split(rows), strict=True):
            words, scales = self._codes_and_scales(source, columns)
            values = F.embedding(words.view(torch.uint8).int(), level_pairs).view(*scales.shape, self.BLOCK)
            target.copy_(values.mul_(scales[:, :, None]).flatten(1)[:, :columns])
        return weight

    def scratch_bytes(self, weights: int, device_type: str) -> int:
        """Count an int32 index for each pair of the weights in one piece, and an fp32 value for each one."""
        return min(weights, _WEIGHTS_AT_A_TIME[device_type]) * (2 + 4)

    def code_book(self, device: torch.device) -> Tensor:
        return _table_on(device, self.LEVELS)

    def unpack_compiled(
        self, packed: Tensor, code_book: Tensor | None, columns: int, dtype: torch.dtype
    ) -> Tensor:
        """Unpack elementwise, so that the compiler generates one kernel with no intermediate tensors."""
        assert code_book is not None
        words, scales = self._codes_and_scales(packed, columns)
        column = torch.arange(columns, device=words.device)
        # A 32-bit word holds eight codes: lowest byte first, and in each byte the upper four bits first.
        shifts = 4 * ((column.int() & 7) ^ 1)
        codes = (words[:, column // self._CODES_PER_WORD].view(torch.int32) >> shifts) & 15
        return (code_book[codes] * scales[:, column // self.BLOCK]).to(dtype)

    def _blocks(self, columns: int) -> int:
        return math.ceil(columns / self.BLOCK)

    def _codes_and_scales(self, packed: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """Split packed rows into the words with their codes, [rows, 8 * blocks], and their scales."""
        blocks = self._blocks(columns)
        return packed[:, :-blocks], packed[:, -blocks:]


# By the value of `model.quantize` or `distill.quantize`.
FORMATS: dict[str, WeightFormat] = {"nf4": NF4()}

# How many weights are unpacked at a time. More on a GPU, where each piece costs kernel launches.
_WEIGHTS_AT_A_TIME = {"cpu": 2**21, "cuda": 2**24}


@cache
@torch.inference_mode(False)  # or autograd could not save the cached tensor
def _table_on(device: torch.device, values: tuple[float, ...]) -> Tensor:
    """Copy constants to a device, once for each device."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
