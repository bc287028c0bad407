"""Weights that are computed as they are read: random, resized, quantized, merged, picked and cast."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch

from torchft.errors import ModelError
from torchft.formats.weights import ALL_ROWS, Weights, overlaps, row_slices
from torchft.model.args import EMBEDDING, HEAD, TOKEN_ROWS, ModelArgs
from torchft.model.build import initial_value
from torchft.model.quantization import WeightFormat
from torchft.model.targets import Lora
from torchft.precision import dtype_name, narrows


class RandomWeights:
    """Each tensor is drawn whole, from the seed and its name, so that any rows are the same on every rank."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], args: ModelArgs, seed: int) -> None:
        self.shapes = shapes
        self.dtypes = dict.fromkeys(shapes, torch.float32)
        self._draw = lru_cache(maxsize=1)(lambda name: initial_value(name, shapes[name], args, seed))

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return self._draw(name)[rows]


class ResizedWeights:
    """Extends the embedding and head to `vocab_size` rows. Each new row is the mean of the old ones."""

    def __init__(self, weights: Weights, vocab_size: int) -> None:
        self._weights = weights
        self._means: dict[str, torch.Tensor] = {}
        self.dtypes = weights.dtypes
        self.shapes = {
            name: (vocab_size, shape[1]) if name in (EMBEDDING, HEAD) else shape
            for name, shape in weights.shapes.items()
        }

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        shape = self._weights.shapes[name]
        start, stop, _ = rows.indices(self.shapes[name][0])
        if stop <= shape[0]:
            return self._weights.read(name, slice(start, stop))
        if name not in self._means:
            sums = [
                self._weights.read(name, piece).sum(0, dtype=torch.float64) for piece in row_slices(shape)
            ]
            self._means[name] = (torch.stack(sums).sum(0) / shape[0]).to(self.dtypes[name])
        new = self._means[name].expand(stop - max(start, shape[0]), -1)
        return (
            new if start >= shape[0] else torch.cat([self._weights.read(name, slice(start, shape[0])), new])
        )


class MergedTokenRows:
    """Puts the trained rows of the tokens `ids` into their matrices, which are then fp32."""

    def __init__(self, weights: Weights, ids: Sequence[int] | None) -> None:
        self._weights, self._ids = weights, torch.tensor(ids or [], dtype=torch.int64)
        self._rows_of = {matrix: name for matrix, name in TOKEN_ROWS.items() if name in weights.shapes}
        self.shapes = {
            name: shape for name, shape in weights.shapes.items() if name not in TOKEN_ROWS.values()
        }
        self.dtypes = {name: weights.dtypes[name] for name in self.shapes}
        self.dtypes |= dict.fromkeys(self._rows_of, torch.float32)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        values = self._weights.read(name, rows).to(self.dtypes[name])
        if name not in self._rows_of:
            return values
        start, stop, _ = rows.indices(self.shapes[name][0])
        inside = (start <= self._ids) & (self._ids < stop)
        if not inside.any():
            return values
        trained = self._weights.read(self._rows_of[name])[inside].float()
        return values.index_copy(0, self._ids[inside] - start, trained)


class StartingTokenRows:
    """The rows of the tokens `ids` at which they change nothing: those that the matrices have."""

    def __init__(self, weights: Weights, shapes: Mapping[str, tuple[int, ...]], ids: Sequence[int]) -> None:
        self._weights, self._ids = weights, ids
        self._matrices = {name: matrix for matrix, name in TOKEN_ROWS.items()}
        self.shapes = shapes
        self.dtypes = {name: weights.dtypes[self._matrices[name]] for name in shapes}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        matrix = self._matrices[name]
        return torch.cat([self._weights.read(matrix, slice(id_, id_ + 1)) for id_ in self._ids[rows]])


class MergedWeights:
    """Merges an adapter into its base: each adapted layer's weight is W + scale * B @ A, in fp32.

    The weight of a layer in `formats` is first rounded to its format, which is how training saw it.
    """

    def __init__(
        self, weights: Weights, layers: Mapping[str, Lora], formats: Mapping[str, WeightFormat]
    ) -> None:
        self._weights = weights
        self.shapes = {name: shape for name, shape in weights.shapes.items() if ".lora_" not in name}
        self._formats = {f"{name}.weight": weight_format for name, weight_format in formats.items()}
        self._adapted = {f"{name}.weight": lora for name, lora in layers.items()}
        self.dtypes = {name: weights.dtypes[name] for name in self.shapes}
        self.dtypes |= dict.fromkeys([*self._formats, *self._adapted], torch.float32)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        weight = self._weights.read(name, rows).to(self.dtypes[name])
        if name in self._formats:
            weight_format = self._formats[name]
            weight = weight_format.unpack(weight_format.pack(weight), weight.shape[1], torch.float32)
        if name not in self._adapted:
            return weight
        change = self._change(name, rows)
        weight = torch.where(change == 0, weight, weight + change)  # adding zero would turn -0.0 into 0.0
        if (key := name.replace("weight", "lora_magnitude")) not in self._weights.shapes:
            return weight
        magnitudes = self._weights.read(key, rows)
        # Rounded as the magnitudes were, so that an untrained adapter scales by exactly 1.
        norms = _row_norms(weight).to(magnitudes.dtype).float()
        return weight * (magnitudes.float() / norms.where(norms > 0, 1))[:, None]

    def _change(self, name: str, rows: slice) -> torch.Tensor:
        """Each expert has its own rows of A and of B. A dense layer is like one expert."""
        (rank, _, scale), A, B = self._adapted[name], *(name.replace("weight", f"lora_{x}") for x in "AB")
        start, stop, _ = rows.indices(self.shapes[name][0])
        size, changes = self.shapes[name][0] * rank // self._weights.shapes[A][0], []
        for expert, own in overlaps(start, stop, size):
            down = self._weights.read(A, slice(expert * rank, (expert + 1) * rank))
            up = self._weights.read(B, slice(expert * size + own.start, expert * size + own.stop))
            changes.append(up.float() @ down.float())
        return torch.cat(changes).mul_(scale)


class StartingMagnitudes:
    """DoRA's magnitudes, at which it changes nothing: the lengths of the base's rows."""

    def __init__(
        self, base: Weights, shapes: Mapping[str, tuple[int, ...]], formats: Mapping[str, WeightFormat]
    ) -> None:
        self._base = MergedWeights(base, {}, formats)
        self.shapes, self.dtypes = shapes, dict.fromkeys(shapes, torch.float32)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        name = name.replace("lora_magnitude", "weight")
        pieces = row_slices(self._base.shapes[name], rows)
        return torch.cat([_row_norms(self._base.read(name, piece)) for piece in pieces])


def _row_norms(weight: torch.Tensor) -> torch.Tensor:
    """Summed in fp64, so that they do not depend on which rows are read together."""
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float64).float()


class CastWeights:
    def __init__(self, weights: Weights, dtypes: Mapping[str, torch.dtype]) -> None:
        self._weights = weights
        self.shapes = weights.shapes
        self.dtypes = dtypes

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        values = self._weights.read(name, rows)
        refuse_overflow(name, values, self.dtypes[name], "Export with --dtype bf16 or --dtype fp32")
        return values.to(self.dtypes[name])


class WatchedWeights:
    """Calls `on_read` before each read, which may end a long export by raising."""

    def __init__(self, weights: Weights, on_read: Callable[[], None]) -> None:
        self._weights, self._on_read = weights, on_read
        self.shapes, self.dtypes = weights.shapes, weights.dtypes

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        self._on_read()
        return self._weights.read(name, rows)


def refuse_overflow(name: str, values: torch.Tensor, dtype: torch.dtype, fix: str) -> None:
    if dtype == torch.float16 and narrows(values.dtype, dtype):
        largest = torch.stack(values.aminmax()).abs().max()
        if largest.to(dtype).isinf():
            raise ModelError(f"{name} holds {largest.item():.3g}, which overflows {dtype_name(dtype)}. {fix}")
