"""The files of one tokenized dataset: written once, then memory-mapped."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from torchft.data.encoder import FAULTS_KEPT, Block
from torchft.data.prefixes import TOKEN, sort_sequences

_INDEX = np.dtype("<u4")
_DTYPES = {
    "tokens": TOKEN,
    "mask": np.dtype(bool),
    "lengths": _INDEX,
    "supervised": _INDEX,
    "starts": np.dtype("<i8"),
    "rank": _INDEX,
    "shared": _INDEX,
}


class Store:
    """Raises OSError or ValueError where the folder is missing or a file has not its size."""

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "facts.json").read_text())
        self.digest: str = facts["digest"]
        self.counts: Counter[str] = Counter(facts["counts"])
        self.faults: list[str] = facts["faults"]
        self.entry_sizes: list[int] = facts["entry_sizes"]  # the sequences of each entry of data.train
        arrays = {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=facts["items"][name]))
            for name, dtype in _DTYPES.items()
        }
        self.tokens, self.mask = arrays["tokens"], arrays["mask"]
        # One item a sequence.
        self.starts, self.lengths = arrays["starts"], arrays["lengths"]
        self.supervised, self.rank = arrays["supervised"], arrays["rank"]
        self.shared = arrays["shared"]  # by rank: the common prefix with the sequence before


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests = {name: hashlib.sha256() for name in ("tokens", "mask", "lengths")}
        self._entry_sizes: list[int] = []
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []

    def add_entry(self, blocks: Iterable[Block]) -> int:
        """Append the blocks of one entry of data.train. Returns how many sequences they held."""
        size = 0
        for block in blocks:
            for name in ("tokens", "mask", "lengths", "supervised"):
                self._append(name, np.asarray(getattr(block, name)))
            size += len(block.lengths)
            self.counts += block.counts
            self.faults = (self.faults + block.faults)[:FAULTS_KEPT]
        self._entry_sizes.append(size)
        return size

    def finish(self) -> None:
        starts = np.zeros(sum(self._entry_sizes) + 1, np.int64)
        np.cumsum(np.fromfile(self._folder / "lengths", _INDEX), out=starts[1:])
        rank, shared = sort_sequences(self._folder / "tokens", starts)
        for name, values in ("starts", starts), ("rank", rank), ("shared", shared):
            self._append(name, values)
        facts = {
            "digest": hashlib.sha256(b"".join(part.digest() for part in self._digests.values())).hexdigest(),
            "counts": self.counts,
            "faults": self.faults,
            "entry_sizes": self._entry_sizes,
            "items": {
                name: (self._folder / name).stat().st_size // dtype.itemsize
                for name, dtype in _DTYPES.items()
            },
        }
        (self._folder / "facts.json").write_text(json.dumps(facts))
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def _append(self, name: str, values: np.ndarray) -> None:
        content = values.astype(_DTYPES[name], copy=False).data
        if name in self._digests:
            self._digests[name].update(content)
        with (self._folder / name).open("ab") as file:
            file.write(content)
