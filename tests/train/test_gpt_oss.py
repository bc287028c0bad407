"""gpt-oss beyond what test_families.py checks of every family: above all, with its experts in MXFP4."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.support.exports import edit_json
from tests.support.families import ON_EXPERTS, RECORDS, numbers_of, plain_loop, run_config
from tests.support.llamas import FUSED, PLAIN, assert_near, example
from tests.support.ranks import run_ranks
from tests.support.reference import (
    assert_same_bits,
    difference,
    logits,
    reference_model,
    tensors_in,
    with_adapter,
    write_adapter,
)
from tests.support.runs import train
from torchft import export, load_model
from torchft.data.loader import build_micro_batch
from torchft.errors import ModelError
from torchft.formats.expert_layouts import experts_to_disk
from torchft.formats.source import open_source
from torchft.formats.weights import InMemoryWeights
from torchft.model.build import initial_value, meta_model
from torchft.model.rope import rotation

pytestmark = pytest.mark.slow

NOT_PACKED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def folders(family, tmp_path_factory):
    """A model with random MXFP4 codes for experts, and a copy that transformers has unpacked."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    root = tmp_path_factory.mktemp("mxfp4")
    published, unpacked = (shutil.copytree(family("gpt_oss"), root / name) for name in ("packed", "unpacked"))
    codes, values = tensors_in(family("gpt_oss")), tensors_in(family("gpt_oss"))
    torch.manual_seed(0)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = codes.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(codes, published / "model.safetensors", {"format": "pt"})
    save_file(values, unpacked / "model.safetensors", {"format": "pt"})
    packing = {"quant_method": "mxfp4", "modules_to_not_convert": NOT_PACKED}
    edit_json(published / "config.json", quantization_config=packing)
    return published, unpacked


def test_any_prefix_tree_gives_each_sequence_transformers_logits(family):
    ours, theirs = load_model(family("gpt_oss"), device="cpu"), reference_model(family("gpt_oss"))

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(st.integers(0, 20), st.integers(2, 12)), min_size=2, max_size=5))
    def check(forks):
        """Each sequence takes some tokens of the one before, and adds some of its own."""
        sequences = [[]]
        for number, (shared, own) in enumerate(forks):
            sequences.append([*sequences[-1][:shared], *range(20 * number, 20 * number + own)])
        del sequences[0]
        batch = build_micro_batch([example(i, ids) for i, ids in enumerate(sequences)], share=True, seed=0)
        expected = [logits(theirs, torch.tensor(sequences[i][:-1])) for i in batch.example_ids]
        for kernels in PLAIN, FUSED:
            ours.execution.kernels = kernels
            with torch.no_grad():
                found = ours(batch)
            assert_near([found[batch.target_sequences == i] for i in range(len(sequences))], expected)

    check()


def test_qlora_rounds_attention_and_leaves_the_experts_as_they_are(folders, tmp_path):
    published, unpacked = folders
    options = {"model.quantize": "nf4", "adapter.rank": 4, "train.steps": 1}
    train(run_config(tmp_path / "run", published, options), train_data=RECORDS)
    ours = load_model(tmp_path / "run", device="cpu")
    block = ours.blocks[0]
    assert (block.mixer.q_proj.format.name, block.mlp.experts.gate_up_proj.format.name) == ("NF4", "MXFP4")
    merged = reference_model(export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert difference(ours, merged) < 1e-5 < difference(ours, reference_model(unpacked))


def test_an_adapter_trains_on_packed_experts_as_in_peft(folders, tmp_path):
    published, unpacked = folders
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": [*ON_EXPERTS, "router.weight"]}
    theirs = write_adapter(tmp_path / "start", unpacked, **targets)
    options = {"adapter.init_from": str(tmp_path / "start"), "parallel.keep_packed": True}
    config = run_config(tmp_path / "one", published, options)
    expected = pytest.approx(plain_loop(theirs, config), rel=1e-4)
    # Frozen sinks are constants in the tiles of a recomputed block.
    in_tiles = {"parallel.recompute": "full", "train.micro_batch_tokens": 32}
    on_three = config.replace({"run.dir": str(tmp_path / "three")} | in_tiles)
    assert numbers_of(run_ranks(3, lambda: train(on_three, train_data=RECORDS))[0]) == expected
    assert numbers_of(train(config, train_data=RECORDS)) == expected

    ours = load_model(tmp_path / "three", device="cpu")
    assert ours.blocks[0].mlp.experts.down_proj.format.name == "MXFP4"
    adapter = export(tmp_path / "three", tmp_path / "adapter")
    assert difference(ours, with_adapter(reference_model(unpacked), adapter)) < 1e-5
    merged = export(tmp_path / "three", tmp_path / "merged", merge=True)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    assert difference(ours, reference_model(merged)) < 1e-5


def test_a_full_run_starts_from_the_unpacked_experts_and_exports_them(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("torchft.formats.weights._PIECE_ELEMENTS", 2500)  # pieces that cut experts
    published, unpacked = folders
    train(run_config(tmp_path / "run", published, {"train.steps": 0}), train_data=RECORDS)
    assert_same_bits(tensors_in(export(tmp_path / "run", tmp_path / "export")), tensors_in(unpacked))


def test_a_random_model_starts_with_neutral_sinks(family):
    args = open_source(str(family("gpt_oss"))).args
    assert not initial_value("model.layers.0.self_attn.sinks", (args.n_heads,), args, seed=0).any()


def test_a_bias_of_another_shape_is_named(family, tmp_path):
    source = shutil.copytree(family("gpt_oss"), tmp_path / "source")
    tensors, name = tensors_in(family("gpt_oss")), "model.layers.1.mlp.experts.down_proj_bias"
    save_file(tensors | {name: tensors[name].T.contiguous()}, source / "model.safetensors")
    with pytest.raises(ModelError, match=f"1 unexpected .{name}"):
        load_model(source, device="cpu")


@pytest.mark.parametrize(
    "layers, experts, count", [(24, 32, 20_914_757_184), (36, 128, 116_829_156_672)], ids=["20b", "120b"]
)
def test_the_real_configs_give_transformers_tensors(public_data, tmp_path, layers, experts, count):
    """The config of 120b differs from that of 20b in these two numbers alone."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = json.loads((public_data / "current_configs/gpt-oss-20b.json").read_text())
    config |= {"num_hidden_layers": layers, "num_local_experts": experts}
    config["layer_types"] = config["layer_types"][:2] * (layers // 2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = open_source(str(tmp_path))
    ours = InMemoryWeights(dict(meta_model(source.args, None).named_parameters()))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    expected = {name: tuple(weight.shape) for name, weight in theirs.named_parameters()}
    assert experts_to_disk(ours, source, stacked=False).shapes == expected
    assert theirs.num_parameters() == count

    rope = type(theirs.model.rotary_emb)(theirs.config)  # off the meta device
    positions = torch.tensor([1, 100])
    expected_cos, _ = rope(torch.zeros(1), positions[None])
    torch.testing.assert_close(rotation(source.args, positions)[0][:, 0, :32], expected_cos[0])
