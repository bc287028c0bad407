"""Decoding passes that are recorded once, and replayed for every token of every later generation.

A recording holds the address of each tensor that it reads. So a pass is recorded in pieces, which end where
attention begins, and attention runs between them as plain calls. The KV cache is then free to grow, and to
be gone while the model trains.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchft.model.attention import Attend
from torchft.model.execution import GraphRecorder, runs_user_code
from torchft.model.head import Head
from torchft.model.kv_cache import cached_batch
from torchft.model.linear import linears
from torchft.model.transformer import Llama


class _RecordedPass:
    """The decoder's pass over one token of each of `rows` sequences."""

    def __init__(self, llama: Llama, rows: int, recorder: GraphRecorder, device: torch.device) -> None:
        args, weight = llama.args, llama.lm_head.weight
        self._batch = cached_batch([0] * rows, [0] * rows, np.arange(rows)).to(device)
        # All blocks hand over to attention, and take its output, in the same tensors.
        self._qkv = weight.new_zeros(rows, args.n_heads + 2 * args.n_kv_heads, args.head_dim)
        self._attended = weight.new_zeros(rows, args.n_heads, args.head_dim)
        self._heads = [args.n_heads, args.n_kv_heads, args.n_kv_heads]

        def forward(cut: Callable[[], None]) -> Tensor:
            def hand_over(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                torch.cat([q, k, v], 1, out=self._qkv)
                cut()
                return self._attended

            return llama.model(self._batch, llama.execution, [hand_over] * len(llama.blocks))

        self._pieces, self._hidden = recorder.record(forward)

    def replay(self, llama: Llama, tokens: list[int], positions: list[int], caches: Sequence[Attend]) -> Head:
        """The head of all its rows. Those after `tokens` are spare, and mean nothing."""
        count = len(tokens)
        self._batch.tokens[:count].copy_(torch.tensor(tokens), non_blocking=True)
        self._batch.positions[:count].copy_(torch.tensor(positions), non_blocking=True)
        (q, k, v), attended = self._qkv[:count].split(self._heads, 1), self._attended[:count]
        self._pieces[0]()
        for attend, piece in zip(caches, self._pieces[1:], strict=True):
            attended.copy_(attend(q, k, v))
            piece()
        return llama.head(self._hidden, self._batch)


class Recordings:
    """A model's recorded passes: one for each power of two of sequences that it has decoded."""

    def __init__(self, make_recorder: Callable[[], GraphRecorder], device: torch.device) -> None:
        self.make_recorder, self._recorder, self._device = make_recorder, make_recorder(), device
        self._passes: dict[int, _RecordedPass] = {}
        self._recorded_for: list[object] = []

    def forget_if_stale(self, llama: Llama) -> None:
        """A replay sees new values in a weight, but not a weight that has moved, as FSDP's may."""
        tensors = chain(llama.model.parameters(), llama.model.buffers())
        state: list[object] = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors]
        state += [(layer.lora_scale, layer.float8) for layer in linears(llama)]
        state += [llama.args, llama.execution.kernels.block]
        if state != self._recorded_for:
            self._passes.clear()
            self._recorded_for = state

    def decode(self, llama: Llama, tokens: list[int], positions: list[int], caches: Sequence[Attend]) -> Head:
        """A head whose first rows are those of `tokens`. The next pass overwrites it."""
        rows = 1 << (len(tokens) - 1).bit_length()
        if rows not in self._passes:
            with torch.inference_mode(False), torch.no_grad():  # later generations write into its tensors
                self._passes[rows] = _RecordedPass(llama, rows, self._recorder, self._device)
        return self._passes[rows].replay(llama, tokens, positions, caches)


# They are kept beside the model and not in it, since graphs can be neither copied nor pickled.
_RECORDINGS: WeakKeyDictionary[Llama, Recordings] = WeakKeyDictionary()


def recordings_of(llama: Llama, device: torch.device) -> Recordings | None:
    """The model's recordings that hold for its weights as they are now. None if it cannot be recorded."""
    if llama.execution.kernels.graph is None or runs_user_code(llama):
        return None
    if llama not in _RECORDINGS or _RECORDINGS[llama].make_recorder is not llama.execution.kernels.graph:
        _RECORDINGS[llama] = Recordings(llama.execution.kernels.graph, device)
    _RECORDINGS[llama].forget_if_stale(llama)
    return _RECORDINGS[llama]
