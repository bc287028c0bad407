"""These `Weights` are computed as their rows are read: drawn at random, resized, merged or cast.

Most wrap other `Weights`, so that a chain of them loads or exports a model without ever holding it whole.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch

from torchft.errors import ModelError
from torchft.formats.weights import ALL_ROWS, Weights, overlaps, row_slices
from torchft.model.args import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, TOKEN_ROWS, ModelArgs
from torchft.model.build import initial_value
from torchft.model.quantization import WeightFormat
from torchft.model.targets import Lora
from torchft.precision import dtype_name, narrows


class RandomWeights:
    """`Weights` with the initial values of a new model or adapter, in fp32.

    Each tensor is drawn whole, from the seed and its name, so that any rows are the same on every rank.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], args: ModelArgs, seed: int) -> None:
        self.shapes = shapes
        self.dtypes = dict.fromkeys(shapes, torch.float32)
        self._draw = lru_cache(maxsize=1)(lambda name: initial_value(name, shapes[name], args, seed))

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return self._draw(name)[rows]


class ResizedWeights:
    """`Weights` whose embeddings and head have `vocab_size` rows. A new row is the mean of the old ones."""

    def __init__(self, weights: Weights, vocab_size: int) -> None:
        self._weights = weights
        self._means: dict[str, torch.Tensor] = {}
        self.dtypes = weights.dtypes
        self.shapes = {
            name: (vocab_size, shape[1]) if name in (EMBEDDING, PER_LAYER_EMBEDDING, HEAD) else shape
            for name, shape in weights.shapes.items()
        }

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return `rows` of a tensor, in which any row past the stored ones is their mean."""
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
        if start >= shape[0]:
            return new
        return torch.cat([self._weights.read(name, slice(start, shape[0])), new])


class MergedTokenRows:
    """`Weights` in which the rows that an adapter trained for the tokens `ids` are in their matrices.

    Those matrices, the embedding and the head, are then fp32, and the separate tensors of rows are gone.
    """

    def __init__(self, weights: Weights, ids: Sequence[int] | None) -> None:
        self._weights = weights
        self._ids = torch.tensor(ids or [], dtype=torch.int64)
        self._rows_of = {matrix: name for matrix, name in TOKEN_ROWS.items() if name in weights.shapes}
        self.shapes = {
            name: shape for name, shape in weights.shapes.items() if name not in TOKEN_ROWS.values()
        }
        self.dtypes = {name: weights.dtypes[name] for name in self.shapes}
        self.dtypes |= dict.fromkeys(self._rows_of, torch.float32)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return `rows` of a tensor, with any trained token's row in place of the base's."""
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
    """`Weights` that hold the starting values of the rows that an adapter trains for the tokens `ids`.

    They are those tokens' rows of the embedding and the head in `weights`, so that they change nothing yet.
    """

    def __init__(self, weights: Weights, shapes: Mapping[str, tuple[int, ...]], ids: Sequence[int]) -> None:
        self._weights = weights
        self._ids = ids
        self._matrices = {name: matrix for matrix, name in TOKEN_ROWS.items()}
        self.shapes = shapes
        self.dtypes = {name: weights.dtypes[self._matrices[name]] for name in shapes}

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return the base's row for each of the tokens `ids[rows]`, as [tokens, dim]."""
        matrix = self._matrices[name]
        return torch.cat([self._weights.read(matrix, slice(id_, id_ + 1)) for id_ in self._ids[rows]])


class MergedWeights:
    """`Weights` with an adapter merged into its base: an adapted layer is W + scale * B @ A, in fp32.

    `weights` holds both the base and the adapter. The W of a layer in `formats` is first rounded to its
    format, which is how training saw it. With DoRA, each row is then scaled to its trained magnitude.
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
        """Return `rows` of a tensor, as training computed with it: rounded to its format, and adapted."""
        weight = self._weights.read(name, rows).to(self.dtypes[name])
        if name in self._formats:
            weight_format = self._formats[name]
            weight = weight_format.unpack(weight_format.pack(weight), weight.shape[1], torch.float32)
        if name not in self._adapted:
            return weight
        change = self._change(name, rows)
        weight = torch.where(change == 0, weight, weight + change)  # adding zero would turn -0.0 into 0.0
        key = name.replace("weight", "lora_magnitude")
        if key not in self._weights.shapes:
            return weight
        magnitudes = self._weights.read(key, rows)  # DoRA's, [rows]
        # Rounded as the magnitudes were, so that an untrained adapter scales by exactly 1.
        norms = _row_norms(weight).to(magnitudes.dtype).float()
        return weight * (magnitudes.float() / norms.where(norms > 0, 1))[:, None]

    def _change(self, name: str, rows: slice) -> torch.Tensor:
        """Return `rows` of scale * B @ A for the weight `name`, as [rows, inputs] in fp32.

        Each expert has its own rows of A and of B. A dense layer is like one expert.
        """
        lora = self._adapted[name]
        a_name = name.replace("weight", "lora_A")  # [experts * rank, inputs]
        b_name = name.replace("weight", "lora_B")  # [experts * outputs, rank]
        experts = self._weights.shapes[a_name][0] // lora.rank
        outputs = self.shapes[name][0] // experts
        start, stop, _ = rows.indices(self.shapes[name][0])
        changes = []
        for expert, own_rows in overlaps(start, stop, outputs):
            first = expert * outputs
            A = self._weights.read(a_name, slice(expert * lora.rank, (expert + 1) * lora.rank))
            B = self._weights.read(b_name, slice(first + own_rows.start, first + own_rows.stop))
            changes.append(B.float() @ A.float())
        return torch.cat(changes).mul_(lora.scale)


class StartingMagnitudes:
    """`Weights` that hold DoRA's starting magnitudes: the lengths of the base's rows.

    At those values, DoRA changes nothing.
    """

    def __init__(
        self, base: Weights, shapes: Mapping[str, tuple[int, ...]], formats: Mapping[str, WeightFormat]
    ) -> None:
        self._base = MergedWeights(base, {}, formats)
        self.shapes = shapes
        self.dtypes = dict.fromkeys(shapes, torch.float32)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Return the lengths of `rows` of the base's weight that the magnitudes `name` belong to."""
        name = name.replace("lora_magnitude", "weight")
        pieces = row_slices(self._base.shapes[name], rows)
        return torch.cat([_row_norms(self._base.read(name, piece)) for piece in pieces])


def _row_norms(weight: torch.Tensor) -> torch.Tensor:
    """Return the length of each row of `weight` [rows, columns], as [rows] in fp32.

    The squares are summed in fp64, so that a length does not depend on which rows are read together.
    """
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float64).float()


class CastWeights:
    """`Weights` cast to `dtypes`, which has one for each tensor. An overflow of fp16 is an error."""

    def __init__(self, weights: Weights, dtypes: Mapping[str, torch.dtype]) -> None:
        self._weights = weights
        self.shapes = weights.shapes
        self.dtypes = dtypes

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        values = self._weights.read(name, rows)
        refuse_overflow(name, values, self.dtypes[name], "Export with --dtype bf16 or --dtype fp32")
        return values.to(self.dtypes[name])


class WatchedWeights:
    """`Weights` that call `on_read` before each read, which may end a long export by raising."""

    def __init__(self, weights: Weights, on_read: Callable[[], None]) -> None:
        self._weights = weights
        self._on_read = on_read
        self.shapes = weights.shapes
        self.dtypes = weights.dtypes

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        self._on_read()
        return self._weights.read(name, rows)


def refuse_overflow(name: str, values: torch.Tensor, dtype: torch.dtype, fix: str) -> None:
    """Raise an error that ends with `fix` if `dtype` is fp16 and `values` are too large for it."""
    if dtype == torch.float16 and narrows(values.dtype, dtype):
        largest = torch.stack(values.aminmax()).abs().max()
        if largest.to(dtype).isinf():
            raise ModelError(f"{name} holds {largest.item():.3g}, which overflows {dtype_name(dtype)}. {fix}")
