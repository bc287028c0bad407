"""Decoding passes that are recorded once, and replayed for every token of every later generation.

A recording holds the address of each tensor that it reads. So a pass is recorded in pieces, which end where
a layer's state is called, and the states run between them as plain calls. So recording never advances a
state, and the cache is free to grow, and to be gone while the model trains.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchft.model.execution import GraphRecorder, runs_user_code
from torchft.model.head import Head
from torchft.model.linear import linears
from torchft.model.state import BoundState, cached_batch
from torchft.model.transformer import Llama


class _HandOver:
    """A `_HandOver` is the fixed memory in which recorded pieces give a state its operands, and get its mix.

    The operands of each dtype lie side by side in one tensor, so that one kernel writes them all.
    """

    def __init__(self, operands: Sequence[Tensor], mixed_shape: tuple[int, ...]) -> None:
        """Allocate the fixed buffers between two CUDA graphs, through which a layer's KV cache is called.

        `operands`, such as q, k and v, give the shapes of the call's inputs, and `mixed_shape` that of one
        row of its result.
        """
        rows = len(operands[0])
        self.mixed = operands[0].new_zeros(rows, *mixed_shape)
        self._joined: dict[torch.dtype, Tensor] = {}  # each is [rows, the widths of its operands together]
        views = {}
        for dtype in dict.fromkeys(operand.dtype for operand in operands):
            widths = [operand[0].numel() for operand in operands if operand.dtype == dtype]
            self._joined[dtype] = operands[0].new_zeros(rows, sum(widths), dtype=dtype)
            views[dtype] = iter(self._joined[dtype].split(widths, 1))
        self.operands = [next(views[operand.dtype]).view(operand.shape) for operand in operands]

    def write(self, operands: Sequence[Tensor]) -> None:
        """Copy operands, each [rows, ...], to where `self.operands` shows them."""
        for dtype, joined in self._joined.items():
            torch.cat([x.reshape(len(x), -1) for x in operands if x.dtype == dtype], 1, out=joined)


class _RecordedPass:
    """A `_RecordedPass` is the decoder's pass over one token of each of `rows` sequences."""

    def __init__(self, llama: Llama, rows: int, recorder: GraphRecorder, device: torch.device) -> None:
        """Record one decoding step of `rows` sequences as CUDA graphs, cut at each layer's state.

        A state, such as a KV cache, changes with every token and so cannot be recorded. A hand-over is the
        fixed buffers that take its inputs from one graph, and its result to the next.
        """
        self._batch = cached_batch([0] * rows, [0] * rows, np.arange(rows)).to(device)
        self._hand_overs: dict[int, _HandOver] = {}  # by layer
        by_shapes: dict[Hashable, _HandOver] = {}  # layers of the same shapes use the same one
        mixed_shapes = [state.mixed_shape for state in llama.execution.new_states(llama.blocks)]

        def hand_over(cut: Callable[[], None], layer: int, *operands: Tensor) -> Tensor:
            """Stand in for a layer's state: end the piece, and let the next one read the state's result."""
            shapes = (mixed_shapes[layer], *((x.shape, x.dtype) for x in operands))
            if shapes not in by_shapes:  # only in the recorder's first call, which is not recorded
                by_shapes[shapes] = _HandOver(operands, mixed_shapes[layer])
            self._hand_overs[layer] = by_shapes[shapes]
            self._hand_overs[layer].write(operands)
            cut()
            return self._hand_overs[layer].mixed

        def forward(cut: Callable[[], None]) -> Tensor:
            stand_ins = [partial(hand_over, cut, layer) for layer in range(len(mixed_shapes))]
            return llama.model(self._batch, llama.execution, stand_ins)

        self._pieces, self._hidden = recorder.record(forward)

    def replay(
        self, llama: Llama, tokens: list[int], positions: list[int], states: Sequence[BoundState]
    ) -> Head:
        """Decode one token of each sequence: replay the CUDA graphs, and call the states between them.

        A state is a layer's KV cache or the like, and a hand-over is the fixed buffers of its inputs and
        result. The returned head gives logits for all recorded rows. Those after `tokens` mean nothing.
        """
        count = len(tokens)
        self._batch.tokens[:count].copy_(torch.tensor(tokens), non_blocking=True)
        self._batch.positions[:count].copy_(torch.tensor(positions), non_blocking=True)
        used_rows = {
            hand_over: ([operand[:count] for operand in hand_over.operands], hand_over.mixed[:count])
            for hand_over in set(self._hand_overs.values())
        }
        self._pieces[0]()
        for layer, (state, piece) in enumerate(zip(states, self._pieces[1:], strict=True)):
            operands, mixed = used_rows[self._hand_overs[layer]]
            mixed.copy_(state(*operands))
            piece()
        return llama.head(self._hidden, self._batch)


class Recordings:
    """`Recordings` holds a model's recorded passes: one for each power of two of sequences decoded."""

    def __init__(self, make_recorder: Callable[[], GraphRecorder], device: torch.device) -> None:
        self.make_recorder = make_recorder
        self._recorder = make_recorder()
        self._device = device
        self._passes: dict[int, _RecordedPass] = {}
        self._recorded_for: list[object] = []

    def forget_if_stale(self, llama: Llama) -> None:
        """Drop the recorded passes if the model is no longer what they were recorded on.

        A replay sees new values in a weight, but not a weight that has moved, as FSDP's may.
        """
        tensors = chain(llama.model.parameters(), llama.model.buffers())
        state: list[object] = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors]
        state += [(layer.lora_scale, layer.float8) for layer in linears(llama)]
        state += [llama.args, llama.execution.kernels.block]
        if state != self._recorded_for:
            self._passes.clear()
            self._recorded_for = state

    def decode(
        self, llama: Llama, tokens: list[int], positions: list[int], states: Sequence[BoundState]
    ) -> Head:
        """Decode one token of each sequence by replaying CUDA graphs, which are recorded at their first use.

        The sequences are padded to a power of two. The first rows of the returned head give the logits for
        `tokens`, until the next call overwrites them.
        """
        rows = 1 << (len(tokens) - 1).bit_length()
        if rows not in self._passes:
            with torch.inference_mode(False), torch.no_grad():  # later generations write into its tensors
                self._passes[rows] = _RecordedPass(llama, rows, self._recorder, self._device)
        return self._passes[rows].replay(llama, tokens, positions, states)


# They are kept beside the model and not in it, since graphs can be neither copied nor pickled.
_RECORDINGS: WeakKeyDictionary[Llama, Recordings] = WeakKeyDictionary()


def recordings_of(llama: Llama, device: torch.device) -> Recordings | None:
    """Return a model's CUDA graphs for decoding, without stale ones, or None if it cannot be recorded."""
    if llama.execution.kernels.graph is None or runs_user_code(llama):
        return None
    if llama not in _RECORDINGS or _RECORDINGS[llama].make_recorder is not llama.execution.kernels.graph:
        _RECORDINGS[llama] = Recordings(llama.execution.kernels.graph, device)
    _RECORDINGS[llama].forget_if_stale(llama)
    return _RECORDINGS[llama]
