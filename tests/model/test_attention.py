"""Each attention kernel against a dense mask, and the check that chooses among them."""

import logging
from itertools import pairwise

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import ARGS, assert_near, loss_sum, random_batch, random_llama
from torchft.model import tuning
from torchft.model.attention import cpu_attention, flash_attention, plain_attention
from torchft.model.paths import trace_paths

aten, CPU = torch.ops.aten, torch.device("cpu")
TREES = {
    "one": ([9], [0]),
    "unshared": ([5, 1, 40], [0, 0, 0]),
    "forks": ([20, 25, 25, 30, 18, 7, 9, 9], [0, 20, 25, 12, 15, 3, 0, 8]),
}


def masked_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v), weights, k, v


class FlashOnTheCpu(TorchDispatchMode):
    """The two CUDA operators as their schemas and FlashAttention's README define them."""

    def __init__(self, align_to_last_key=True):
        super().__init__()
        self.align_to_last_key = align_to_last_key

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in (aten._flash_attention_forward.default, aten._flash_attention_backward.default):
            return operator(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        q, k, v = given["query"], given["key"], given["value"]
        assert given["is_causal"] and given["dropout_p"] == 0 and not kwargs
        visible = []
        spans = [[b - a for a, b in pairwise(given[f"cum_seq_{side}"].tolist())] for side in "qk"]
        assert given["cum_seq_q"].dtype == given["cum_seq_k"].dtype == torch.int32
        assert [max(spans[0]), max(spans[1])] == [given["max_q"], given["max_k"]] and min(spans[0]) > 0
        for queries, keys in zip(*spans, strict=True):
            visible.append(torch.ones(queries, keys).tril((keys - queries) * self.align_to_last_key))
        out, weights, keys, values = masked_attention(q, k, v, torch.block_diag(*visible).bool())
        if "grad_out" not in given:
            return out.contiguous(), *(torch.empty(0) for _ in range(4))
        grad = given["grad_out"]
        grad_weights = torch.einsum("qhd,khd->hqk", grad, values) - (grad * given["out"]).sum(-1).T[..., None]
        grad_scores = weights * grad_weights / q.shape[2] ** 0.5
        by_key = torch.einsum("hqk,qhd->khd", grad_scores, q), torch.einsum("hqk,qhd->khd", weights, grad)
        grad_q = torch.einsum("hqk,khd->qhd", grad_scores, keys)
        return grad_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in by_key)


@pytest.mark.parametrize("lengths, shared", TREES.values(), ids=TREES)
@pytest.mark.parametrize("kernel", [plain_attention, cpu_attention, flash_attention])
def test_kernels_equal_a_dense_mask(kernel, lengths, shared):
    torch.manual_seed(0)
    paths, routes = trace_paths(lengths, shared)
    nodes = sum(lengths) - sum(shared)
    visible = torch.zeros(nodes, nodes, dtype=torch.bool)
    for route in routes:
        for position, node in enumerate(route):
            visible[node, route[: position + 1]] = True
    assert paths.pairs == visible.sum()
    grad, *inputs = (torch.randn(nodes, heads, 8, requires_grad=True) for heads in (6, 6, 2, 2))
    expected = masked_attention(*inputs, visible)[0]
    with FlashOnTheCpu():
        found = kernel(*inputs, paths)
        found_grads = torch.autograd.grad(found, inputs, grad)
    assert_near([found, *found_grads], [expected, *torch.autograd.grad(expected, inputs, grad)])


@pytest.mark.parametrize("kernel", [plain_attention, cpu_attention, flash_attention])
def test_gathered_keys_are_not_kept(kernel):
    paths, _ = trace_paths([51] * 20, [0] + [50] * 19)
    inputs = [torch.randn(70, 2, 8, requires_grad=True) for _ in range(3)]
    kept = []
    with FlashOnTheCpu(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), print):
        kernel(*inputs, paths)
    assert sum(kept) < 5 * inputs[0].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_check_passes_right_kernels(dtype):
    with FlashOnTheCpu():
        assert tuning.kernel_fault(flash_attention, ARGS, CPU, dtype) is None
    llama = random_llama()
    tuning.choose_attention(llama, CPU, dtype)
    assert llama.attention is cpu_attention


def test_the_check_catches_a_mask_aligned_to_the_first_key():
    with FlashOnTheCpu(align_to_last_key=False):
        assert "differ" in tuning.kernel_fault(flash_attention, ARGS, CPU, torch.bfloat16)


def test_a_kernel_that_cannot_run_gives_way_to_sdpa(monkeypatch, caplog):
    monkeypatch.setattr(tuning, "cpu_attention", flash_attention)
    llama = random_llama()
    with caplog.at_level(logging.INFO, "torchft"):
        tuning.choose_attention(llama, CPU, torch.bfloat16)
    assert llama.attention is plain_attention and "cannot run here" in caplog.text


@pytest.mark.parametrize("kernel", [flash_attention, plain_attention])
def test_no_value_is_read_in_a_training_pass(kernel):
    """The meta device has none, so a host-device sync would fail. It also checks the operators' shapes."""
    llama, batch = random_llama({"also_train": ["lm_head"]}, True, torch.bfloat16).to("meta"), random_batch()
    llama.attention = kernel
    llama(batch.to("meta"), loss_sum).backward()
    assert all(weight.grad.shape == weight.shape for weight in llama.parameters() if weight.requires_grad)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch")
@torch.no_grad()
def test_no_tensor_is_left_on_the_host_in_a_cuda_forward():
    llama, batch = random_llama({}, True, torch.bfloat16), random_batch()
    llama.attention = flash_attention

    def on_cuda(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    with FakeTensorMode():
        weights = {name: on_cuda(weight) for name, weight in llama.named_parameters()}
        loss = torch.func.functional_call(llama, weights, (batch._map(on_cuda), loss_sum))
    assert loss.is_cuda and loss.dtype == torch.float32
