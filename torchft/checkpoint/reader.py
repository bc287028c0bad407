"""Reads single tensors of a checkpoint, in one process and without a model."""

import os
import weakref

import torch

from torchft.checkpoint.index import open_data, read_box, read_index
from torchft.checkpoint.store import Checkpoint


class TensorReader:
    """The tensors of one part, under their names within it. Verify the checkpoint first.

    The part's files stay open, so that reading goes on if a live run prunes the checkpoint.
    """

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        index = read_index(checkpoint, [part])
        self._folder = checkpoint.path
        self._tensors = {name.removeprefix(f"{part}."): tensor for name, tensor in index.items()}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.dtypes = {name: tensor.torch_dtype for name, tensor in self._tensors.items()}
        self._descriptors: dict[str, int] = {}
        for file in {piece.file for tensor in index.values() for piece in tensor.pieces}:
            self._descriptors[file] = open_data(self._folder / file)
            weakref.finalize(self, os.close, self._descriptors[file])

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        """The tensor, or a run of its rows. Only those rows' bytes are read."""
        shape = self.shapes[name]
        first, stop, _ = rows.indices(shape[0] if shape else 1)
        shape = (max(stop - first, 0), *shape[1:]) if shape else ()
        result = torch.empty(shape, dtype=self.dtypes[name], device="cpu")
        for piece in self._tensors[name].pieces:
            target, corner = result, []
            for dim, (offset, size) in enumerate(zip(piece.offsets, piece.sizes, strict=True)):
                start = offset - first if dim == 0 else offset
                target = target[(slice(None),) * dim + (slice(max(start, 0), max(start + size, 0)),)]
                corner.append(max(-start, 0))
            if target.numel():
                read_box(self._folder / piece.file, self._descriptors[piece.file], piece, corner, target)
        return result
