"""The chunked head against whole logits."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.llamas import (
    FUSED,
    PLAIN,
    assert_near,
    example,
    loss_and_gradients,
    padding,
    random_batch,
    random_llama,
)
from torchft.data.loader import build_micro_batch
from torchft.kernels.fused_loss import FusedLoss, chunk_rows

BATCH = random_batch(lengths=(540, 2, 530))
WITH_ROWS = {"train_tokens": sorted(set(BATCH.target_labels[:3].tolist()))}


def whole_log_probs(batch, head):
    return -F.cross_entropy(head.logits(), batch.target_labels, reduction="none")


def uneven(values):
    return (values * torch.linspace(-1, 2, len(values))).sum()


def chunked_cross_entropy(batch, head):
    return head.sum_over_logits(
        lambda logits, at: F.cross_entropy(logits, batch.target_labels[at], reduction="none")
    )


FORMS = {
    "loss_sum": (lambda b, head: 3 * head.loss_sum(), lambda b, head: -3 * whole_log_probs(b, head).sum()),
    "log_probs": (lambda b, head: uneven(head.log_probs()), lambda b, head: uneven(whole_log_probs(b, head))),
    "sum_over_logits": (chunked_cross_entropy, lambda b, head: -whole_log_probs(b, head).sum()),
}


@pytest.mark.parametrize(
    "options", [{}, {"tie_embeddings": True}, {"adapter": {}}, {"adapter": WITH_ROWS}], ids=str
)
@pytest.mark.parametrize("chunked, whole", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kernels", [PLAIN, FUSED], ids=["plain", "fused"])
def test_chunks_equal_whole_logits(chunked, whole, options, kernels):
    assert 2 * FusedLoss().chunk_rows < len(BATCH.row_nodes) < len(BATCH.target_nodes)
    llama = random_llama(n_layers=1, kernels=kernels, **options)
    expected = loss_and_gradients(llama, BATCH, whole)
    assert_near(loss_and_gradients(llama, BATCH, chunked), expected)
    with torch.no_grad():
        assert_near([llama(BATCH, chunked)], [expected["loss"]])


@pytest.mark.parametrize("objective", [FORMS["loss_sum"][0], chunked_cross_entropy])
def test_a_padding_batch_gives_every_weight_a_gradient_of_zero(objective):
    batch = padding()
    assert batch.example_ids == () and batch.nodes >= 2
    assert not any(value.any() for value in loss_and_gradients(random_llama(), batch, objective).values())


@pytest.mark.parametrize("scale, size", [(2.0**14, 0.1), (2.0**-8, 2.0**11)], ids=["tiny", "huge"])
def test_fp16_gradients_are_made_at_the_loss_scale(scale, size):
    """Unscaled, the first case's unlikely tokens would get no gradient, and the second would overflow."""
    torch.manual_seed(0)
    batch = random_batch(lengths=(200,), vocab_size=1)
    hidden = torch.full((len(batch.row_nodes), 4), size)
    weight = torch.tensor([0.0, 18.0 if size > 1 else -18.0])[:, None].expand(2, 4) / (4 * size)
    gradients = []
    for dtype in (torch.float16, torch.float32):
        leaf = weight.half().to(dtype).requires_grad_()
        (FusedLoss().loss_sum(hidden.half().to(dtype), leaf, batch) * scale).backward()
        gradients.append([leaf.grad[1]])
    assert_near(*gradients, 0.01)


def test_a_label_that_is_nearly_certain_keeps_its_small_gradient_in_bf16():
    """Three sequences predict it at each node. 1 - 0.999 would be lost if the softmax were rounded first."""
    batch = build_micro_batch([example(i, [0] * 9) for i in range(3)], share=True, seed=0)
    hidden = torch.ones(len(batch.row_nodes), 1, dtype=torch.bfloat16, requires_grad=True)
    FusedLoss().loss_sum(hidden, torch.tensor([[7.0], [0.0]]).bfloat16(), batch).backward()
    assert hidden.grad.flatten().tolist() == pytest.approx([-3 * 7 / (1 + torch.e**7)] * 8, rel=0.01)


@pytest.mark.parametrize("gib, vocab_size, rows", [(80, 128256, 4096), (24, 128256, 1024), (80, 32000, 8192)])
def test_chunks_grow_with_the_gpu(gib, vocab_size, rows):
    assert chunk_rows("cuda", gib * 2**30, vocab_size) == rows
    assert chunk_rows("cpu", gib * 2**30, vocab_size) == 512
