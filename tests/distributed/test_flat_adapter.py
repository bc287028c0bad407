"""An adapter in one flat buffer, against the same run under FSDP."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import assert_near
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config
from torchft import Trainer
from torchft.distributed.shards import local_shard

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


def trained_with_an_mlp_dropped_on_rank_1(folder, model):
    with Trainer(tiny_config(folder, model, LORA | {"parallel.replicate": 2, "train.steps": 1})) as trainer:
        mlp = trainer.model.blocks[0].mlp
        if trainer.rank == 1:
            mlp.forward = torch.zeros_like
        trainer.fit()
        return mlp.up_proj.lora_B.detach()


@pytest.mark.slow
def test_replicas_stay_equal_where_only_one_has_used_a_weight(tiny_model, tmp_path):
    first, second = run_ranks(2, trained_with_an_mlp_dropped_on_rank_1, tmp_path, tiny_model)
    assert first.any() and first.equal(second)


def test_a_weight_that_a_program_freezes_stays_as_it_is(tiny_model, tmp_path):
    with Trainer(tiny_config(tmp_path, tiny_model, LORA | {"train.steps": 2})) as trainer:
        first, second = (block.mlp.up_proj.lora_B for block in trainer.model.blocks[:2])
        steps = trainer.steps()
        first.requires_grad_(False)
        next(steps)
        assert second.any() and not first.any()
        trained_once = second.requires_grad_(False).clone()
        first.requires_grad_(True)
        next(steps)
        assert first.any() and second.equal(trained_once)


def test_after_a_forward_pass_a_state_dict_is_still_of_the_weights_that_train(tiny_model, tmp_path):
    with Trainer(tiny_config(tmp_path, tiny_model, LORA | {"precision.policy": "bf16-mixed"})) as trainer:
        layer = trainer.model.blocks[0].mlp.up_proj
        weight = layer.lora_B
        trainer.model.logits([1])
        assert layer.state_dict(keep_vars=True)["lora_B"] is weight
        trainer.model.logits([1])
        layer.load_state_dict({"lora_B": torch.ones_like(weight)}, strict=False)
        assert (weight == 1).all()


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
