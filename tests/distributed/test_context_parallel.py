"""A micro-batch that ranks share gives the values and gradients of one that a rank has alone."""

import pytest
import torch
import torch.distributed as dist

from tests.support.llamas import (
    EXPERTS,
    FUSED,
    GEMMA,
    GPT_OSS,
    PLAIN,
    assert_near,
    example,
    loss_and_gradients,
    padding,
    random_batch,
    random_llama,
    set_recompute,
)
from tests.support.ranks import run_ranks
from torchft import UserError
from torchft.data.loader import build_micro_batch
from torchft.distributed.context_parallel import _WholeHead, with_slice
from torchft.model.head import Head
from torchft.model.moe import ExpertLoad

MODELS = {
    "fewer key heads than ranks": {"n_kv_heads": 1},
    "heads that do not divide": {"n_heads": 9, "n_kv_heads": 3, "kernels": PLAIN},
    "fewer heads than ranks": {"n_heads": 2, "n_kv_heads": 2},
    "groups across ranks": {"n_heads": 12, "n_kv_heads": 2, "adapter": {}, "quantize": True},
    "windows": GEMMA,
    "experts": EXPERTS,
    "sinks": GPT_OSS,
}


def every_output(batch, head):
    """Not a sum over targets, and through each of the head's methods."""
    labels, order = batch.target_labels, torch.arange(len(batch.target_labels)).cos()
    gates = head.hidden[:, 2].sigmoid()  # each rank's scores read some of these only

    def score(logits, targets):
        return logits.gather(1, labels[targets, None])[:, 0] * head.logits_of(targets)[:, 0] * gates[targets]

    per_target = head.log_probs() + head.hidden[:, 0] + head.logits()[:, 1]
    return (
        (per_target * order * batch.target_weights).sum().square()
        + head.sum_over_logits(score)
        + head.loss_sum()
    )


def check_slices():
    batches = {
        "a tree that does not divide": random_batch((9, 14, 5)),
        "targets on one rank": build_micro_batch([example(0, range(30), prompt=28)], share=False, seed=0),
        "fewer nodes than ranks": random_batch((4,), prefix=0),
        "padding": padding(),
    }
    assert batches["a tree that does not divide"].nodes % dist.get_world_size()
    for options in MODELS.values():
        llama = random_llama(**{"kernels": FUSED} | options)
        for number, batch in enumerate(batches.values()):
            llama.execution.recompute = "none"
            expected = loss_and_gradients(llama, batch, every_output)
            set_recompute(
                llama, "selective", tile_tokens=5, keep_attention=number == 0, offload_activations=True
            )
            found = loss_and_gradients(llama, with_slice(batch, dist.group.WORLD), every_output)
            # FSDP averages the ranks' gradients.
            dist.all_reduce(flat := torch.cat([x.flatten() for x in found.values()]), dist.ReduceOp.AVG)
            parts = flat.split([x.numel() for x in found.values()])
            assert_near(
                {name: x.view_as(found[name]) for name, x in zip(found, parts, strict=True)}, expected, 2e-4
            )

    batch, loads = batches["a tree that does not divide"], []
    for each in batch, with_slice(batch, dist.group.WORLD):
        load = ExpertLoad()
        llama(each, expert_load=load)
        loads.append(load.tokens)
    dist.all_reduce(loads[1])
    assert loads[0].equal(loads[1])
    with pytest.raises(UserError, match="only a slice"):
        llama(with_slice(batch, dist.group.WORLD), lambda _, head: head.logits_of(slice(0, 25)))
    return len(batches)


@pytest.mark.slow
def test_four_ranks_equal_one():
    assert run_ranks(4, check_slices) == [4] * 4


def test_every_method_of_a_head_answers_for_the_whole_micro_batch():
    assert {name for name in vars(Head) if not name.startswith("_")} <= vars(_WholeHead).keys()
