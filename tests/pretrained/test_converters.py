"""Exports as llama.cpp's converters and vLLM read them.

Those programs are not run. Their rules are applied here, with the converter's own table of tensor names and
its reader of special tokens, which are in the gguf package.
"""

import json
import re

import gguf
import pytest
import torch

from tests.support.families import FAMILIES
from tests.support.reference import difference, tensors_in, write_adapter
from tests.support.runs import tiny_config
from torchft.formats.hf_config import text_config
from torchft.formats.tensor_names import is_untrained
from torchft.pretrained.export import export
from torchft.pretrained.loading import open_adapter_weights
from torchft.pretrained.saved_model import load_model
from torchft.pretrained.spec import open_spec

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], "LLAMA"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GEMMA3"),
    **dict.fromkeys(["olmo2", "olmo3"], "OLMO2"),
    **dict.fromkeys(["mistral3", "ministral3"], "MISTRAL3"),
    "qwen3_moe": "QWEN3MOE",
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], "QWEN35"),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], "QWEN35MOE"),
}
SCALED = {
    "rsLoRA": {"use_rslora": True},
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
}


def read_json(file):
    return json.loads(file.read_text())


def as_looked_up(name):
    """The converter stacks the experts' matrices first, and names Mixtral's as Mistral's files do."""
    name = name.replace(".dt_bias", ".dt_proj.bias")
    name = re.sub(r"\.experts\.\d+", ".experts", name.replace("language_model.", ""))
    name = name.replace("_proj_bias", "_proj.bias")
    if name.endswith(("experts.gate_up_proj", "experts.gate_up_proj.bias")):  # it parts gpt-oss's
        name = name.replace("gate_up_proj", "gate_proj")
    return re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_converter_finds_in_an_export_what_it_finds_in_the_source(family, tmp_path, name):
    from transformers import AutoConfig, AutoTokenizer

    source, folder = family(name), export(family(name), tmp_path / "out")
    theirs, ours = (AutoConfig.from_pretrained(each) for each in (source, folder))
    assert ours.architectures == theirs.architectures
    theirs, ours = (each.get_text_config().to_dict() for each in (theirs, ours))
    rewritten = {"_name_or_path", "eos_token_id", "dtype", "transformers_version"}
    assert {key for key in theirs.keys() - rewritten if theirs[key] not in (None, ours[key])} == set()

    layers = text_config(read_json(folder / "config.json"))["num_hidden_layers"]
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[ARCHITECTURES.get(name, name.upper())], layers)
    names = {as_looked_up(key) for key in tensors_in(folder) if not is_untrained(key)}
    unknown = [key for key in names if not table.get_name(key, try_suffixes=(".weight", ".bias"))]
    assert len(unknown) == (3 if name == "qwen3_moe" else 0)  # its dense layer, which no real one has

    # It knows a byte-level vocabulary by the ids of a text, and Phi-4's by the name of its class.
    text = "\n \t 3 33 333 🚀 ......!!!! I've been 'told he's there"
    assert AutoTokenizer.from_pretrained(folder).encode(text) == AutoTokenizer.from_pretrained(source).encode(
        text
    )
    assert (read_json(folder / "tokenizer_config.json")["tokenizer_class"] == "GPT2Tokenizer") == (
        name == "phi3"
    )
    special = gguf.SpecialVocab(folder, load_merges=True)
    assert special.chat_template and special.special_token_ids["eos"] == 258


def test_phis_adapter_names_no_class_since_no_config_would_overrule_it(family, tmp_path):
    write_adapter(tmp_path / "adapter", family("phi3"), target_modules=["o_proj"])
    settings = read_json(export(tmp_path / "adapter", tmp_path / "out") / "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize("options", SCALED.values(), ids=SCALED)
def test_lora_alpha_alone_gives_an_adapters_scale(tiny_model, tmp_path, options):
    theirs = write_adapter(tmp_path / "adapter", tiny_model, target_modules=["q_proj", "v_proj"], **options)
    folder = export(tmp_path / "adapter", tmp_path / "out")
    config, tensors = read_json(folder / "adapter_config.json"), tensors_in(folder)
    assert config["use_rslora"] is False and "alpha_pattern" not in config
    layers = [key.removesuffix(".lora_A.weight") for key in tensors if "lora_A" in key]
    for layer in layers:
        A, B = (tensors[f"{layer}.lora_{x}.weight"] for x in "AB")
        expected = theirs.get_submodule(layer).get_delta_weight("default")
        torch.testing.assert_close(config["lora_alpha"] / len(A) * B @ A, expected)
    assert len(layers) == 4 and difference(load_model(folder, device="cpu"), theirs) < 1e-5

    # The settings that it was trained with take it back as it was.
    first = open_spec(tiny_config("run", tiny_model, {"adapter.init_from": str(tmp_path / "adapter")}))
    again = open_spec(first.config.replace({"adapter.init_from": str(folder)}))
    before, after = (open_adapter_weights(spec.adapter, spec) for spec in (first, again))
    assert again.config.adapter.rslora
    for name in before.shapes:
        torch.testing.assert_close(after.read(name), before.read(name))
