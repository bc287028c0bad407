"""An adapter in one flat buffer, against the same run under FSDP."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import assert_near
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config
from torchft import Trainer
from torchft.checkpoint.snapshot import local_shard

LORA = {"adapter.rank": 4, "optimizer.lr": 0.01, "train.micro_batch_tokens": 64, "train.steps": 3}


def trained(folder, model, overrides, flat):
    with (
        patch("torchft.distributed.fsdp.has_flat_adapter", lambda *_: flat),
        Trainer(tiny_config(folder / str(flat), model, LORA | overrides)) as trainer,
    ):
        norms = [metrics.grad_norm for metrics in trainer.steps()]
        weights = [local_shard(weight) for weight in trainer.model.parameters() if weight.requires_grad]
        return [torch.tensor(norms), *weights]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["fp32", "bf16-mixed", "bf16-pure", "fp16-mixed"])
def test_every_bit_is_as_under_fsdp(policy, tiny_model, tmp_path):
    overrides = {"precision.policy": policy, "adapter.also_train": ["norm"], "data.eval_fraction": 0.02}
    assert_near(*(trained(tmp_path, tiny_model, overrides, flat) for flat in (True, False)), tolerance=0)


@pytest.mark.slow
def test_replicas_average_their_gradients_and_stay_equal(tiny_model, tmp_path):
    first, second = run_ranks(2, trained, tmp_path / "two", tiny_model, {"parallel.replicate": 2}, True)
    assert_near(first, second, tolerance=0)
    assert_near(first, trained(tmp_path / "one", tiny_model, {}, False), 1e-4)


def test_a_step_casts_the_adapter_once_and_sees_what_a_program_has_assigned(tiny_model, tmp_path):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.copy_.default and args[1].data_ptr() in addresses:
                sizes.append(args[1].numel())
            return operator(*args, **kwargs or {})

    with Trainer(tiny_config(tmp_path, tiny_model, LORA | {"precision.policy": "bf16-mixed"})) as trainer:
        steps, sizes = trainer.steps(), []
        next(steps)
        adapter = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        addresses = {weight.data_ptr() for weight in adapter.values()}
        with Casts():
            next(steps)
        assert sizes == [sum(weight.numel() for weight in adapter.values())]

        for name, weight in adapter.items():
            weight.data = torch.zeros_like(weight) if name.endswith("lora_B") else weight.data
        assert trainer.generate(["Hi"], max_tokens=1) and not trainer.model.blocks[0].mlp.up_proj.lora_B.any()
        trainer.model.logits([1])  # which leaves the copies that it computed with in the modules
        computed_with = trainer.model.blocks[0].mlp.up_proj.lora_B
        assert computed_with.dtype == torch.bfloat16 and not computed_with.any()
