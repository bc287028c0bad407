"""The results of CUDA's attention operators, by the CPU's flash kernel in fp32, one sequence at a time.

What each operator's offsets, masks and windows mean is written here from torch's sources, and shares no code
with torchft.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

_SDPA = [f"_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")]
OPERATORS = {
    *_SDPA,
    *(f"{name}_backward" for name in _SDPA),
    *(f"_{kind}_attention_{way}" for kind in ("flash", "efficient") for way in ("forward", "backward")),
}

Split = Callable[[Tensor], list[Tensor]]


class _Call(NamedTuple):
    """How an operator lays its sequences out, and which keys their queries see."""

    by_query: Split  # into each sequence's view, [heads, queries, head_dim]
    by_key: Split  # the same, [kv_heads, keys, head_dim]
    log_sum_exps: Split  # [heads, queries or more]
    bias: Tensor | None = None  # [sequences, heads, queries, keys], or broadcast to that
    left: int | None = None  # how many keys before its own a query sees, if not all
    right: int | None = None  # how many after
    ends_align: bool = True  # whether the last query's own key is the last key, or the first's the first


def fill_in(name: str, arguments: dict[str, Any], results: list[Any]) -> None:
    """`results` start with the output and the log-sum-exps; or in backward, with the three gradients."""
    if arguments["dropout_p"]:
        raise NotImplementedError("the simulated GPU has no values for attention with dropout")
    describe = _flash if name.startswith("_flash") else _efficient if name.startswith("_efficient") else _sdpa
    call = describe(name, arguments)
    queries, keys, values = (
        call.by_query(arguments["query"]),
        *map(call.by_key, (arguments["key"], arguments["value"])),
    )
    sequences = enumerate(zip(queries, keys, values, strict=True))
    if not name.endswith("backward"):
        outputs, log_sum_exps = call.by_query(results[0]), call.log_sum_exps(results[1])
        for number, (q, k, v) in sequences:
            _forward(q, k, v, outputs[number], log_sum_exps[number], _options(call, number, q, k, arguments))
        return

    grads = call.by_query(arguments["grad_out" if "grad_out" in arguments else "grad_out_"])
    outputs, log_sum_exps = call.by_query(arguments["out"]), call.log_sum_exps(arguments["logsumexp"])
    targets = list(
        zip(call.by_query(results[0]), call.by_key(results[1]), call.by_key(results[2]), strict=True)
    )
    for number, (q, k, v) in sequences:
        saved = outputs[number], log_sum_exps[number][:, : q.shape[1]]
        _backward(grads[number], q, k, v, *saved, targets[number], _options(call, number, q, k, arguments))


def _flash(name: str, arguments: dict[str, Any]) -> _Call:
    """The tensors are [tokens, heads, head_dim] with offsets, and otherwise have a batch in front."""
    left, right = (arguments[f"window_size_{side}"] for side in ("left", "right"))
    left, right = (None if size is None or size < 0 else size for size in (left, right))
    right = 0 if arguments["is_causal"] else right
    if arguments["query"].ndim == 4:
        return _Call(_batch_of_tokens, _batch_of_tokens, list, None, left, right)
    queries = _spans(arguments["cum_seq_q"], arguments["max_q"])
    keys = _spans(arguments["cum_seq_k"], arguments["max_k"], arguments.get("seqused_k"))
    return _Call(
        lambda x: [x[span].transpose(0, 1) for span in queries],
        lambda x: [x[span].transpose(0, 1) for span in keys],
        lambda x: [x[:, span] for span in queries],
        left=left,
        right=right,
    )


def _efficient(name: str, arguments: dict[str, Any]) -> _Call:
    """The tensors are [batch, tokens, heads, head_dim]. With offsets the batch is 1."""
    mask_type, window = arguments["custom_mask_type"], arguments["window_size"]  # 1 and 2 are causal
    seen = window - 1 if window else None, 0 if mask_type else None, mask_type == 2
    if arguments["cu_seqlens_q"] is None:
        return _Call(_batch_of_tokens, _batch_of_tokens, list, arguments["bias"], *seen)
    queries = _spans(arguments["cu_seqlens_q"], arguments["max_seqlen_q"])
    keys = _spans(arguments["cu_seqlens_k"], arguments["max_seqlen_k"], arguments.get("seqlen_k"))
    return _Call(
        lambda x: [x[0, span].transpose(0, 1) for span in queries],
        lambda x: [x[0, span].transpose(0, 1) for span in keys],
        list,
        arguments["bias"],
        *seen,
    )


def _sdpa(name: str, arguments: dict[str, Any]) -> _Call:
    """The tensors are [batch, heads, tokens, head_dim]."""
    return _Call(
        list,
        list,
        lambda x: list(x.flatten(2)),
        arguments.get("attn_bias"),
        right=0 if arguments["is_causal"] else None,
        ends_align="flash" in name,
    )


def _batch_of_tokens(x: Tensor) -> list[Tensor]:
    return list(x.transpose(1, 2))


def _spans(offsets: Tensor, longest: int | None, used: Tensor | None = None) -> list[slice]:
    spans = [slice(start, stop) for start, stop in pairwise(offsets.tolist())]
    if used is not None:
        spans = [
            slice(span.start, span.start + count) for span, count in zip(spans, used.tolist(), strict=True)
        ]
    if longest and any(not 0 <= span.stop - span.start <= longest for span in spans):
        raise RuntimeError(
            f"a sequence is longer than the {longest} tokens that the attention kernel was told"
        )
    return spans


def _options(call: _Call, sequence: int, q: Tensor, k: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """The mask and the scale, as the CPU's kernel takes them."""
    options = {"dropout_p": 0.0, "is_causal": False, "scale": arguments["scale"]}
    queries, keys = q.shape[1], k.shape[1]
    own_key = torch.arange(queries)[:, None] + (keys - queries if call.ends_align else 0)
    if (
        call.bias is None
        and call.left is None
        and call.right == 0
        and (queries == keys or not call.ends_align)
    ):
        return options | {"is_causal": True}  # which needs no mask, however long the sequence
    ahead, mask = torch.arange(keys) - own_key, torch.zeros(queries, keys)
    if call.left is not None:
        mask[ahead < -call.left] = -torch.inf
    if call.right is not None:
        mask[ahead > call.right] = -torch.inf
    if call.bias is not None:
        mask = mask + call.bias[sequence if len(call.bias) > 1 else 0, None].float()
    return options | {"attn_mask": mask}


def _operands(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """A batch of one in fp32, with a key and a value for each query head."""
    return [x.float().repeat_interleave(len(q) // len(x), 0)[None] for x in (q, k, v)]


def _forward(q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sum_exps: Tensor, options: dict) -> None:
    if not (q.numel() and k.numel()):
        output.zero_()
        return
    found, found_log_sum_exps = aten._scaled_dot_product_flash_attention_for_cpu(
        *_operands(q, k, v), **options
    )
    output.copy_(found[0])
    if log_sum_exps.numel():  # they may not have been asked for
        log_sum_exps[:, : q.shape[1]] = found_log_sum_exps[0]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum_exps: Tensor,
    targets: tuple,
    options: dict,
) -> None:
    if not (q.numel() and k.numel()):
        for target in targets:
            target.zero_()
        return
    grad, output, log_sum_exps = (x.float().contiguous()[None] for x in (grad, output, log_sum_exps))
    found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *_operands(q, k, v), output, log_sum_exps, **options
    )
    for target, by_query_head in zip(targets, found, strict=True):
        target.copy_(by_query_head[0].unflatten(0, (len(target), -1)).sum(1))
