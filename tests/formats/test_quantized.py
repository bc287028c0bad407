"""Models that are published in float8, MXFP4 or bitsandbytes' NF4."""

import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import FAMILIES, QWEN_MOE, RECORDS, write_family
from tests.support.models import DEBUG_MODEL
from tests.support.runs import assert_same_run, tiny_config, train
from torchft import Trainer, export, load_model
from torchft.distributed.fsdp import fsdp_groups
from torchft.distributed.mesh import Mesh
from torchft.errors import ConfigError, ModelError
from torchft.formats.quantized_weights import packed_words, unpacked_weights
from torchft.formats.source import open_source
from torchft.formats.weights import InMemoryWeights
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.model.args import Quantization
from torchft.model.linear import linears, packed_weights
from torchft.model.quantization import published_format
from torchft.precision import DTYPES, POLICIES
from torchft.pretrained.saved_model import open_saved

SKIPPED = ["model.layers.1.self_attn", "lm_head"]
CONFIGS = {
    "blocks": {"quant_method": "fp8", "weight_block_size": [8, 8], "modules_to_not_convert": SKIPPED},
    "tensor": {"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": SKIPPED},
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    | {"llm_int8_skip_modules": SKIPPED},
    "mxfp4": {"quant_method": "mxfp4"},
}
LORA = {"adapter.rank": 4, "train.steps": 2, "train.global_batch_size": 3}
PACKED, UNPACKED = ({"parallel.keep_packed": value} for value in (True, False))


def in_float8(name, weight, block):
    """A weight's tensors on disk, and transformers' dequantization of them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    *experts, rows, columns = weight.shape
    grid = (math.ceil(rows / block[0]), math.ceil(columns / block[1])) if block else ()
    scales = (torch.rand((*experts, *grid)) + 0.5) / 100
    codes = (weight.float() * 100).to(torch.float8_e4m3fn)
    # transformers dequantizes whole blocks only, so ragged ones are filled up for it.
    padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
    whole = torch.nn.functional.pad(codes.float(), padding)
    values = Fp8Dequantize(None)._dequantize_one(whole, scales, weight.dtype)[..., :rows, :columns]
    stored = {name: codes, f"{name}_scale_inv": scales}
    return stored | {name.replace("weight", "activation_scale"): torch.tensor(1.0)}, values


def in_nf4(name, weight, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, quant_type="nf4", **{"compress_statistics": True} | options)
    parts = {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
    return {name: codes} | parts, dequantize_4bit(codes, state)


def in_mxfp4(name, weight, exponents=(119, 124)):
    """Random codes, for experts' `weight` [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(*exponents, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=weight.dtype)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def same_bits(ours, theirs):
    as_bytes = (tensor.contiguous().view(torch.uint8) for tensor in (ours, theirs))
    return ours.shape == theirs.shape and torch.equal(*as_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("float8", (256, 128), {"block": (128, 128)}),
        ("float8", (200, 301), {"block": (128, 128)}),
        ("float8", (3, 20, 30), {"block": (8, 16)}),
        ("float8", (20, 30), {"block": None}),
        ("mxfp4", (3, 96, 10), {"exponents": (0, 255)}),
        ("nf4", (150, 192), {}),
        ("nf4", (150, 192), {"compress_statistics": False, "quant_storage": torch.bfloat16}),
        ("nf4", (150, 192), {"blocksize": 128}),
        ("nf4", (8, 48), {}),
    ],
)
def test_unpacking_equals_the_reference_bit_for_bit(format, shape, options, dtype):
    if (format, dtype) == ("mxfp4", "fp16"):
        options = {"exponents": (115, 140)}  # the reference's 2 ** exponent must be an fp16
    torch.manual_seed(0)
    quantize = {"float8": in_float8, "mxfp4": in_mxfp4, "nf4": in_nf4}[format]
    stored, expected = quantize("a.weight", torch.randn(shape).to(DTYPES[dtype]), **options)
    stored = {name: torch.atleast_1d(tensor) for name, tensor in stored.items()}
    quantization = Quantization(format, dtype, block=options.get("block"))
    weights = unpacked_weights(InMemoryWeights(stored), quantization)
    assert weights.shapes == {"a.weight": shape}
    assert same_bits(weights.read("a.weight"), expected)
    assert same_bits(weights.read("a.weight", slice(1, 3)), expected[1:3])

    words = packed_words(InMemoryWeights(stored), quantization)
    if shape == (8, 48):
        assert not words.shapes
        return
    words = words.read("a.weight")
    if format == "mxfp4":
        words, expected = words.mT, expected.mT
    words, expected = words.flatten(0, -2), expected.flatten(0, -2)
    weight_format, columns = published_format(quantization), expected.shape[1]
    code_book = weight_format.code_book(words.device)
    assert words.shape == weight_format.storage(*expected.shape)
    for compute in DTYPES.values():
        assert same_bits(weight_format.unpack(words, columns, compute), expected.to(compute))
        assert same_bits(
            weight_format.unpack_compiled(words, code_book, columns, compute), expected.to(compute)
        )


@pytest.mark.parametrize(("format", "error"), [("float8", 0.04), ("mxfp4", 0.15)])
def test_packing_for_the_kernels_checks_keeps_the_values_roughly(format, error):
    weight_format = published_format(Quantization(format, "fp32", block=(32, 32)))
    weight = torch.randn(40, 90, generator=torch.Generator().manual_seed(0))
    rounded = weight_format.unpack(weight_format.pack(weight), 90, torch.float32)
    assert 0 < (rounded - weight).norm() < error * weight.norm()


def write_quantized(folder, kind, settings=None, dtype=torch.bfloat16):
    """Write a quantized model, and beside it the one that the reference's dequantization makes of it."""
    plain = write_family(
        folder / "plain", {"intermediate_size": 128, "max_position_embeddings": 512} | (settings or {}), dtype
    )
    packed = shutil.copytree(plain, folder / "packed")
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight") or SKIPPED[0] in name:
            stored[name] = weight
            continue
        block = CONFIGS[kind].get("weight_block_size")
        parts, values = in_nf4(name, weight) if kind == "nf4" else in_float8(name, weight, block)
        stored |= parts
        tensors[name] = values.contiguous()
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    edit_config(packed, quantization_config=CONFIGS[kind])
    return packed, plain


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def losses(run_dir, source, settings, ranks=1):
    steps = train(tiny_config(run_dir, source, settings), ranks, train_data=RECORDS)
    return [metrics.loss for metrics in steps]


def assert_same_tensors(first, second):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[name], theirs[name]) for name in ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family", "settings", "packed_layers"),
    [
        ("blocks", QWEN_MOE, {}, 8),
        ("tensor", FAMILIES["mistral3"], {}, 10),
        ("nf4", {}, {"adapter.dora": True}, 10),
    ],
)
def test_packed_or_not_a_run_and_its_merge_are_the_unquantized_copys(
    tmp_path, kind, family, settings, packed_layers
):
    packed, plain = write_quantized(tmp_path, kind, family)
    settings = LORA | settings
    expected = losses(tmp_path / "a", plain, settings)
    assert losses(tmp_path / "b", packed, settings) == expected
    assert losses(tmp_path / "c", packed, settings | PACKED) == pytest.approx(expected, abs=1e-5)
    assert not packed_weights(load_model(tmp_path / "b"))
    held = load_model(tmp_path / "c")
    assert len(packed_weights(held)) == packed_layers
    for ours, theirs in zip(linears(held), linears(load_model(plain)), strict=True):
        assert same_bits(ours.dense_weight(torch.float32), theirs.weight)

    merged = export(tmp_path / "b", tmp_path / "merged", merge=True)
    assert_same_tensors(merged, export(tmp_path / "a", tmp_path / "expected", merge=True))
    assert "quantization" not in (merged / "config.json").read_text()
    adapter = export(tmp_path / "c", tmp_path / "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(packed)


@pytest.fixture(scope="module")
def nf4(tmp_path_factory):
    return write_quantized(tmp_path_factory.mktemp("nf4"), "nf4")


@pytest.mark.slow
def test_a_partly_packed_model_trains_on_three_ranks_and_resumes_packed(nf4, tmp_path):
    packed, plain = nf4
    settings = LORA | {"precision.policy": "bf16-mixed", "parallel.reshard_after_forward": True}
    expected = losses(tmp_path / "plain", plain, settings)
    assert losses(tmp_path / "ranks", packed, settings | PACKED, 3) == pytest.approx(expected, abs=0.02)

    losses(tmp_path / "whole", packed, LORA | PACKED)
    config = tiny_config(tmp_path / "resumed", packed, LORA | PACKED)
    train(config, stop_at=1, train_data=RECORDS)
    train(config, train_data=RECORDS)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
def test_all_weights_train_from_the_unpacked_values_and_teach_as_trained(nf4, tmp_path):
    packed, plain = nf4
    settings = {"train.steps": 2, "train.global_batch_size": 2}
    assert losses(tmp_path / "a", packed, settings) == losses(tmp_path / "b", plain, settings)
    with pytest.raises(ConfigError, match=r"keep_packed.*they all train"):
        losses(tmp_path / "c", packed, PACKED)

    def taught_by(teacher, **options):
        distill = settings | {"train.objective": "distill", "distill.teacher": str(teacher), "train.steps": 1}
        return losses(tmp_path / f"student-{teacher.name}", None, distill | options)

    assert taught_by(packed) == pytest.approx(taught_by(plain), abs=1e-5)
    rounded = {"distill.quantize": "nf4"}
    assert taught_by(tmp_path / "a", **rounded) == taught_by(tmp_path / "b", **rounded)


@pytest.mark.slow
def test_qlora_does_not_round_a_4_bit_source_again(nf4, tmp_path):
    packed, plain = nf4
    with Trainer(tiny_config(tmp_path, packed, LORA | {"model.quantize": "nf4"})) as trainer:
        pairs = list(zip(linears(trainer.model), linears(load_model(plain)), strict=True))
        assert all(ours.format for ours, _ in pairs)
        kept = [same_bits(ours.dense_weight(torch.float32), theirs.weight) for ours, theirs in pairs]
    assert kept == [True] * 7 + [False] * 4 + [True] * 3  # the source has left one attention unpacked


@pytest.mark.slow
def test_the_planner_keeps_weights_packed_only_where_that_makes_them_fit(tmp_path):
    shape = {"dim": 4096, "ffn_dim": 14336, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
    quantization = Quantization("nf4", "bf16", skipped=("self_attn",))
    args = replace(open_source(str(DEBUG_MODEL)).args, **shape, quantization=quantization)
    config = tiny_config(tmp_path, DEBUG_MODEL, LORA | {"precision.policy": "bf16-mixed"})
    policy = POLICIES["bf16-mixed"]

    def plan(gib, settings):
        return Plan.of(Job(config.replace(settings), args, policy, 1, "cuda", 512, gib * 2**30))

    roomy, tight = plan(24, {}), plan(6, {})
    assert [each.settings["parallel.keep_packed"] for each in (roomy, tight)] == [False, True]
    assert tight.fits and tight.usage.weights < 0.5 * roomy.usage.weights
    # On several ranks, the unpacked attention is gathered a block at a time, like the packed MLP.
    model = tight.job.model
    groups = fsdp_groups(model, policy, Mesh.of(config.parallel, 2), False, True, False)
    assert not groups.root & {layer.weight for layer in linears(model)}


@pytest.mark.slow
@pytest.mark.skipif("TORCHFT_TEST_DATA" not in os.environ, reason="needs public files")
def test_qwen3_32b_in_float8_is_planned_packed_for_48_gib(tmp_path):
    file = Path(os.environ["TORCHFT_TEST_DATA"]) / "current_configs" / "qwen3-32b-fp8.json"
    shutil.copy(file, tmp_path / "config.json")
    config, args = tiny_config(tmp_path, tmp_path, LORA), open_source(str(tmp_path)).args
    plan = Plan.of(Job(config, args, POLICIES["bf16-mixed"], 1, "cuda", 2048, 48 * 2**30))
    assert plan.fits and plan.job.keeps_packed
    assert 31.2e9 < plan.usage.weights < 36.5e9  # 31.2 billion are packed, and 1.6 are not


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 in e5m2"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes in fp4"),
        ({"group_size": 64, "bits": 4}, ".*group_size"),
    ],
)
def test_other_methods_are_refused_by_name_from_the_config_alone(tmp_path, settings, named):
    shutil.copy(DEBUG_MODEL / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ModelError, match=f"does not read: {named}"):
        open_source(str(tmp_path))


@pytest.mark.slow
def test_files_that_disagree_with_their_config_are_named(nf4, tmp_path):
    folder = shutil.copytree(nf4[0], tmp_path / "copy")
    edit_config(folder, quantization_config=CONFIGS["nf4"] | {"llm_int8_skip_modules": None})
    with pytest.raises(ModelError, match=r"says that model\.layers\.1\.self_attn\.q_proj\.weight is packed"):
        open_saved(folder, overrides=PACKED).open()
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight.nested_absmax"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"up_proj\.weight\.nested_absmax should be .* and is missing"):
        load_model(folder)
