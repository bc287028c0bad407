"""A KV cache that FlashAttention reads: in decoding, in place and with one call for each block.

The flash operator of torch 2.11 takes no table of pages, but it takes any stretch of slots as a sequence's
keys. So each run of neighbouring slots is one of its sequences, whose queries are those of all the rows that
read the run: a shared prefix is read once. A row's results are then merged by their log-sum-exps.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchft.kernels.attention import flash_window
from torchft.model.kv_cache import GATHERED_TOKENS, KVCache, Reader, Slots, attention_weights, weighted_sums
from torchft.model.state import Decoding, Prefill, StatePass

WIDEST_HEAD = 256  # that flash can run. A layer with wider ones attends as the plain cache does
LONGEST_RUN = 1024  # slots. Longer runs are cut, so that a few long sequences still fill the GPU


class _Reading(NamedTuple):
    """A `_Reading` holds the arguments that tell flash which keys each sequence's queries attend to."""

    query_offsets: Tensor  # [sequences + 1]
    key_offsets: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int
    key_counts: Tensor  # [sequences]. Without these, a sequence's keys would run on to the next one's offset

    @classmethod
    def of(cls, step: StatePass, queries: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> "_Reading":
        """Describe sequences of so many `queries`, whose `counts` keys begin at `starts`."""
        return cls(
            step.on_device(np.append(0, np.cumsum(queries)), torch.int32),
            step.on_device(np.append(starts, (starts + counts).max()), torch.int32),
            int(queries.max()),
            int(counts.max()),
            step.on_device(counts, torch.int32),
        )


class _Spans(NamedTuple):
    """`_Spans` are some of a pass's spans, whose histories are copied out of the cache for one call."""

    tokens: slice  # of the pass
    slots: Tensor  # of the histories, end to end
    reading: _Reading


class _Merging(NamedTuple):
    """A `_Merging` describes a decoding pass that reads run by run. A visit is one row's to one run."""

    reading: _Reading
    visitors: Tensor  # [visits]: the row of each, in the order of the runs
    results: Tensor  # [rows, heads, most runs of a row]: where flash's output has each of a head's results
    padding: Tensor  # [rows, 1, most runs of a row]: 0, or -inf where a row has no more runs


class FlashCache(KVCache):
    """A `FlashCache` is a `KVCache` whose attention is FlashAttention's."""

    def prompts_reader(self, step: Prefill) -> Reader:
        if self.head_dim > WIDEST_HEAD:
            return super().prompts_reader(step)
        return partial(self._attend_to_histories, step.once(_spans_by_call, self.window))

    def decoding_reader(self, step: Decoding) -> Reader:
        if self.head_dim > WIDEST_HEAD:
            return super().decoding_reader(step)
        if reading := step.once(_one_run_a_row, self.window):
            return lambda q, sinks: _attend(q, *self._by_slot(), reading, None, sinks)
        return partial(self._attend_run_by_run, step.once(_merging, self.window, self.heads, self.kv_heads))

    def _reads_in_place(self, operand: Tensor) -> bool:
        return False  # not by the plain cache's means, for which the keys would be laid out otherwise

    def _write(self, slots: Slots, k: Tensor, v: Tensor) -> None:
        # FlashAttention 3 and 4 read whole tiles, and a weight of 0 would not hide another sequence's NaN.
        super()._write(slots, k, v.nan_to_num())

    def _by_slot(self) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each [slots, kv_heads, head_dim]."""
        return self._keys.flatten(0, 1), self._values.flatten(0, 1)

    def _attend_to_histories(self, calls: list[_Spans], q: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend from the queries of a pass over prompts to copies of their spans' histories."""
        outputs = []
        for tokens, slots, reading in calls:
            keys, values = (stored.index_select(0, slots) for stored in self._by_slot())
            window = self.window if self.window and self.window < reading.most_keys else None
            own_sinks = None if sinks is None else sinks[tokens]
            outputs.append(_attend(q[tokens], keys, values, reading, window, own_sinks))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_run_by_run(self, merging: _Merging, q: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend from each row's query to each of its runs, and merge the results."""
        # The heads that share a key head become queries of that head, so that its keys are read once.
        grouped = q.unflatten(1, (self.kv_heads, -1)).transpose(1, 2)  # [rows, heads of each, kv_heads, dim]
        queries = grouped.index_select(0, merging.visitors).flatten(0, 1)
        outputs, log_sum_exps = _flash(queries, *self._by_slot(), merging.reading, is_causal=False)
        shares = attention_weights(log_sum_exps.take(merging.results) + merging.padding, sinks)
        return weighted_sums(outputs.flatten(0, 1), merging.results, shares.to(q.dtype))


def _spans_by_call(step: Prefill, window: int | None) -> list[_Spans]:
    """Divide a pass's spans into calls whose histories have about `GATHERED_TOKENS` together."""
    runs = step.runs(window)
    slots = step.on_device(runs.slots)
    lengths = runs.lengths
    sizes = np.array(step.sizes)
    first_keys = np.append(0, np.cumsum(lengths))
    first_tokens = np.append(0, np.cumsum(sizes))
    _, first_spans = np.unique(first_keys[:-1] // GATHERED_TOKENS, return_index=True)
    calls = []
    for first, end in zip(first_spans, [*first_spans[1:], len(sizes)], strict=True):
        starts = first_keys[first:end] - first_keys[first]
        reading = _Reading.of(step, sizes[first:end], starts, lengths[first:end])
        tokens = slice(first_tokens[first], first_tokens[end])
        calls.append(_Spans(tokens, slots[first_keys[first] : first_keys[end]], reading))
    return calls


def _one_run_a_row(step: Decoding, window: int | None) -> _Reading | None:
    """Describe a decoding pass in which each row's tokens lie side by side, and so need no merging."""
    runs = step.runs(window).joined()
    if len(runs.starts) > len(step.rows):
        return None
    return _Reading.of(step, np.ones_like(runs.counts), runs.starts, runs.counts)


def _merging(step: Decoding, window: int | None, heads: int, kv_heads: int) -> _Merging:
    """Describe a decoding pass in which flash reads each distinct run once."""
    visits = step.runs(window).joined(LONGEST_RUN)
    group = heads // kv_heads
    identities = visits.starts << 32 | visits.counts  # one number for each distinct run
    order = np.argsort(identities, kind="stable")
    _, firsts, visitor_counts = np.unique(identities, return_index=True, return_counts=True)
    reading = _Reading.of(step, visitor_counts * group, visits.starts[firsts], visits.counts[firsts])

    places, is_visit = visits.by_sequence(np.argsort(order))  # [rows, most runs of a row]
    # Flash's output is [visits, group, kv_heads], and the model's heads are [kv_heads, group].
    within_visit = np.arange(heads).reshape(group, kv_heads).T.reshape(heads, 1)
    results = step.on_device(places[:, None] * heads) + step.on_device(within_visit)
    padding = step.on_device(np.where(is_visit, 0.0, -np.inf)[:, None], torch.float32)
    return _Merging(reading, step.on_device(visits.sequences[order]), results, padding)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, reading: _Reading, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Compute causal attention, where each sequence's last query belongs to its last key."""
    outputs, log_sum_exps = _flash(q, keys, values, reading, is_causal=True, window=window)
    if sinks is None:
        return outputs
    return (outputs * (log_sum_exps[..., None] - sinks).sigmoid()).to(q.dtype)


def _flash(
    q: Tensor, keys: Tensor, values: Tensor, reading: _Reading, is_causal: bool, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """Call flash. Returns its output, [queries, heads, head_dim], and log-sum-exps, [queries, heads]."""
    outputs, log_sum_exps, *_ = torch.ops.aten._flash_attention_forward.default(
        q.contiguous(),
        keys,
        values,
        reading.query_offsets,
        reading.key_offsets,
        reading.most_queries,
        reading.most_keys,
        dropout_p=0.0,
        is_causal=is_causal,
        return_debug_mask=False,
        seqused_k=reading.key_counts,
        **flash_window(window),
    )
    return outputs, log_sum_exps.T
