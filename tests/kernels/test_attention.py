"""Each attention kernel against a dense mask."""

from dataclasses import replace

import pytest
import torch

from tests.support.flash import FlashOnTheCpu, masked_attention
from tests.support.llamas import FUSED, loss_sum, random_batch, random_llama, replies
from torchft.kernels.attention import cpu_attention, flash_attention
from torchft.kernels.efficient_attention import EXTRA_ROWS, efficient_attention, workspace_rows
from torchft.model.attention import plain_attention
from torchft.model.batch import trace_paths

KERNELS = [plain_attention, cpu_attention, flash_attention, efficient_attention]
TREES = {
    "one": ([9], [0]),
    "unshared": ([5, 1, 40], [0, 0, 0]),
    "forks": ([20, 25, 25, 30, 18, 7, 9, 9], [0, 20, 25, 12, 15, 3, 0, 8]),
    "many": ([30, *[6, 9] * 15], [0, *[0, 4] * 15]),  # more than one call of the memory-efficient operator
}


def paths_and_mask(lengths, shared, window):
    paths, routes = trace_paths(lengths, shared)
    nodes = sum(lengths) - sum(shared)
    visible = torch.zeros(nodes, nodes, dtype=torch.bool)
    for route in routes:
        for position, node in enumerate(route):
            visible[node, route[: position + 1][-(window or 0) :]] = True
    return paths, visible


@pytest.mark.parametrize("lengths, shared", TREES.values(), ids=TREES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("window", [None, 1, 7, 26])
def test_kernels_equal_a_dense_mask(kernel, lengths, shared, window, monkeypatch):
    for module in "model", "kernels":
        monkeypatch.setattr(f"torchft.{module}.attention.WINDOW_TILE", 11)
    torch.manual_seed(0)
    paths, visible = paths_and_mask(lengths, shared, window)
    nodes = len(visible)
    assert paths.pairs(window) == visible.sum()
    grad, *inputs = (torch.randn(nodes, heads, 8, requires_grad=True) for heads in (6, 6, 2, 2))
    expected = masked_attention(*inputs, visible)[0]
    with FlashOnTheCpu():
        found = kernel(*inputs, paths, window)
        found_grads = torch.autograd.grad(found, inputs, grad)
    torch.testing.assert_close(
        [found, *found_grads], [expected, *torch.autograd.grad(expected, inputs, grad)]
    )


@pytest.mark.parametrize("tree, window", [("forks", None), ("forks", 7), ("unshared", 7), ("many", None)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sink_is_a_column_of_the_softmax_with_no_value(kernel, tree, window, monkeypatch):
    monkeypatch.setattr("torchft.model.attention.WINDOW_TILE", 11)
    torch.manual_seed(0)
    paths, visible = paths_and_mask(*TREES[tree], window)
    grad, q, k, v = (torch.randn(len(visible), heads, 8, requires_grad=True) for heads in (6, 6, 2, 2))
    sinks = (3 * torch.randn(len(visible), 6, 1)).requires_grad_()
    scores = torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(3, 1)) / 8**0.5
    exps = scores.exp() * visible[:, None]
    weights = exps / (exps.sum(-1, keepdim=True) + sinks.exp())
    expected = torch.einsum("qhk,khd->qhd", weights, v.repeat_interleave(3, 1))
    expected = [expected, *torch.autograd.grad(expected, [q, k, v, sinks], grad)]
    kept = []
    for _ in "computed", "kept":
        with FlashOnTheCpu():
            found = kernel(q, k, v, paths, window, kept, sinks)
            found_grads = torch.autograd.grad(found, [q, k, v, sinks], grad)
        torch.testing.assert_close([found, *found_grads], expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_gathered_keys_are_not_kept(kernel):
    paths, _ = trace_paths([51] * 20, [0] + [50] * 19)
    inputs = [torch.randn(70, 2, 32, requires_grad=True) for _ in range(3)]
    kept = []
    with FlashOnTheCpu(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), print):
        kernel(*inputs, paths)
    assert sum(kept) < 5 * inputs[0].numel()


@pytest.mark.parametrize("kernel", [flash_attention, efficient_attention])
def test_a_gpu_kernel_keeps_its_inputs_as_they_are_and_its_results_once(kernel):
    paths, saved, kept = trace_paths([32, 32], [0, 0])[0], [], []
    inputs = [torch.randn(64, heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    with FlashOnTheCpu() as operators:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            first = kernel(*inputs, paths, None, kept)
        again = kernel(*inputs, paths, None, kept)
        assert len(operators.calls) == 1
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in (first, again)))
    assert [x.data_ptr() for x in saved[:4]] == [x.data_ptr() for x in (*inputs, first)]
    assert sum(x.numel() for x in saved[4:]) <= 64 * 6


@pytest.mark.parametrize("lengths, calls", [([500, 400, 450], 1), ([600, *[3] * 40], 3)])
def test_short_paths_beside_a_long_one_do_not_swell_the_workspace(lengths, calls):
    paths, x = trace_paths(lengths, [0] * len(lengths))[0], torch.randn(sum(lengths), 1, 8)
    with FlashOnTheCpu() as operators:
        efficient_attention(x, x, x, paths)
    rows = [(len(call["cu_seqlens_q"]) - 1) * (call["max_seqlen_q"] + EXTRA_ROWS) for call in operators.calls]
    assert len(rows) == calls and max(rows) <= workspace_rows(len(x))


def test_plain_attention_never_allows_cudnn_and_leaves_the_switch_as_it_was():
    allowed, x = [], torch.randn(5, 2, 8)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    with Watch():
        plain_attention(x, x, x, trace_paths([5], [0])[0])
        replies(random_llama(dtype=torch.bfloat16), [[1, 2]], 2)
    assert allowed == [False] * 5 and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kernel", [flash_attention, plain_attention])
def test_no_value_is_read_in_a_training_pass(kernel):
    """The meta device has none, so a host-device sync would fail. It also checks the operators' shapes."""
    llama, batch = random_llama({"also_train": ["lm_head"]}, True, torch.bfloat16).to("meta"), random_batch()
    llama.execution.kernels = replace(FUSED, attention=kernel)
    llama(batch.to("meta"), loss_sum).backward()
    assert all(weight.grad.shape == weight.shape for weight in llama.parameters() if weight.requires_grad)
