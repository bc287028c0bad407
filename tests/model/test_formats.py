"""A new weight format is one class and a row of a table. Two toy formats show it."""

import pytest
import torch

from tests.support.llamas import (
    COMPILED,
    EXPERTS,
    FUSED,
    PLAIN,
    assert_near,
    loss_and_gradients,
    pack_weights,
    random_batch,
    random_llama,
)
from tests.support.reference import TOKENS, reference_model
from tests.support.runs import tiny_config
from torchft import Trainer
from torchft.kernels import compile
from torchft.model.linear import named_linears
from torchft.model.quantization import FORMATS, NF4, STORAGE_DTYPE, WeightFormat
from torchft.pretrained.export import export


class Int8(WeightFormat):
    """A byte for each weight, and then the row's scale."""

    name = "int8"

    def storage(self, rows, columns):
        return rows, columns // 4 + 1

    def pack(self, rows):
        scales = rows.float().abs().amax(1, keepdim=True) / 127
        codes = (rows / scales).round().to(torch.int8)
        return torch.cat([codes.view(STORAGE_DTYPE), scales], 1)

    def unpack(self, packed, columns, dtype):
        return (packed.view(torch.int8)[:, :columns] * packed[:, -1:]).to(dtype)


class Signs(Int8):
    """It is so coarse that a weight which had escaped it would show in any comparison."""

    name = "signs"

    def pack(self, rows):
        return super().pack(as_signs(rows))


def as_signs(weight):
    return weight.float().sign() * weight.float().abs().amax(1, keepdim=True) / 4


MIXED = {
    "model.layers.0.self_attn.q_proj": Int8(),
    "model.layers.0.self_attn.v_proj": NF4(),  # k_proj, which shares their input, stays dense
    "model.layers.0.mlp.down_proj": Signs(),
    "model.layers.1.mlp.experts.gate_up_proj": Signs(),
}


@pytest.mark.parametrize("kernels", [PLAIN, FUSED, pytest.param(COMPILED, marks=pytest.mark.slow)])
def test_layers_in_different_formats_train_as_dense_ones_with_the_rounded_weights(kernels, monkeypatch):
    monkeypatch.setattr(compile, "BACKEND", "aot_eager")
    options = EXPERTS | {"dense_layers": (0,), "adapter": {"targets": [".*"]}}
    packed, dense = random_llama(kernels=kernels, **options), random_llama(kernels=PLAIN, **options)
    pack_weights(packed, MIXED)
    for name, weight_format in MIXED.items():
        layer = named_linears(dense)[name]
        rounded = weight_format.unpack(weight_format.pack(layer.weight), layer.in_features, torch.float32)
        layer.weight.data.copy_(rounded)
    assert_near(loss_and_gradients(packed, random_batch()), loss_and_gradients(dense, random_batch()), 1e-4)


@pytest.mark.slow
def test_a_row_of_the_table_is_loaded_trained_and_merged(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "nf4", Signs())  # under a name that the config takes
    options = {"adapter.rank": 2, "adapter.dora": True, "model.quantize": "nf4", "train.steps": 2}
    reference = reference_model(tiny_model)
    for name, weight in reference.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = as_signs(weight.data)

    with Trainer(tiny_config(tmp_path / "run", tiny_model, options)) as trainer:
        with torch.no_grad():
            before = trainer.model.logits(TOKENS)
        trainer.fit()
        with torch.no_grad():
            after = trainer.model.logits(TOKENS)
    merged = reference_model(export(tmp_path / "run", tmp_path / "merged", merge=True, dtype="fp32"))
    assert_near([before, after], [each(TOKENS[None]).logits[0] for each in (reference, merged)], 1e-4)
    assert not after.allclose(before, atol=1e-3)
