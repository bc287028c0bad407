"""Gemma 4's config.json: the published sizes, both spellings of their heads, and what is refused."""

import copy
import json

import gguf
import pytest
import torch

from tests.support.data import chat, learned, open_tokenizer, stock_template
from torchft.errors import ModelError
from torchft.formats.hf_config import args_from_config, config_from_args
from torchft.model.policy import automatic_policy, policy_fault
from torchft.model.targets import bare_model
from torchft.precision import POLICIES, DtypeSupport


def size(dim, ffn_dim, layers, heads, kv_heads, **others):
    sizes = {"hidden_size": dim, "intermediate_size": ffn_dim, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "gemma4_text", "final_logit_softcapping": 30.0} | sizes | others


LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SIZES = {
    "E2B": size(1536, 6144, 35, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True)
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "E4B": size(2560, 10240, 42, 8, 2, num_kv_shared_layers=18),
    "12B": size(3840, 15360, 48, 16, 8, num_global_key_value_heads=1, model_type="gemma4_unified_text")
    | LARGE,
    "26B-A4B": size(2816, 2112, 30, 16, 8, num_global_key_value_heads=2) | LARGE | EXPERTS,
    "31B": size(5376, 21504, 60, 32, 16, num_global_key_value_heads=4) | LARGE,
}


def args_of(config):
    return args_from_config(config, "config.json")


def their_config(config):
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(config))


def assert_same_tensors(args, text_config):
    """transformers has `layer_scalar` as a buffer, and the experts with three dimensions."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(their_config(text_config))
    ours, theirs = (
        {
            name.removesuffix(".weight"): (x.shape[:-1].numel(), x.shape[-1])
            for name, x in model.state_dict().items()
        }
        for model in (bare_model(args), theirs)
    )
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_each_size_has_transformers_tensors(name):
    assert_same_tensors(args_of(SIZES[name]), SIZES[name])


@pytest.mark.slow
def test_the_published_config_of_the_26b_opens(public_data):
    config = json.loads((public_data / "current_configs/gemma-4-26b-a4b.json").read_text())
    assert_same_tensors(args_of(config), config["text_config"])


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_an_export_means_the_same_to_transformers_and_to_llama_cpps_converter(name):
    args = args_of(SIZES[name])
    as_saved = json.loads(their_config(SIZES[name]).to_json_string(use_diff=False))
    assert "per_layer_config" in as_saved and args_of(as_saved) == args
    for source in SIZES[name], as_saved:
        exported = config_from_args(args, source)
        assert args_of(exported) == args_of(their_config(exported).to_dict()) == args
        # What the converter reads. It would apply an outer partial_rotary_factor to the sliding layers.
        assert exported["global_head_dim"] == 512 and "partial_rotary_factor" not in exported
        assert exported["layer_types"] == as_saved["layer_types"]
        assert exported["num_kv_shared_layers"] == as_saved["num_kv_shared_layers"]
        assert exported["rope_parameters"] == as_saved["rope_parameters"]
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, args.n_layers)
    for tensor in bare_model(args).state_dict():
        if not tensor.endswith(("router.scale", "per_expert_scale")):  # the converter names those itself
            assert known.get_name(tensor, try_suffixes=[".weight"]), tensor


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 40}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "num_global_key_value_heads"),
        ({"per_layer_config": {"05": {"head_dim": 512}}}, "per_layer_config must have"),
        ({"per_layer_config": {"05": {"intermediate_size": 8}}}, "intermediate_size"),
        (
            {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 8},
            "hidden_size_per_layer_input",
        ),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named):
    with pytest.raises(ModelError, match=named):
        args_of(SIZES["E4B"] | changes)


def test_the_layers_that_borrow_keys_and_values_cache_nothing():
    model = bare_model(args_of(SIZES["E2B"]))
    sizes = [state.size(torch.bfloat16).per_token for state in model.execution.new_states(model.blocks)]
    assert sizes == [1024, 1024, 1024, 1024, 2048] * 3 + [0] * 20


def test_fp16_is_refused_and_never_chosen():
    args = args_of(SIZES["E4B"])
    t4 = DtypeSupport.of_nvidia("T4", (7, 5))
    assert automatic_policy(args, t4).name == "fp32"
    assert "overflow" in policy_fault(POLICIES["fp16-mixed"], args, t4)


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_the_real_templates_supervise_just_the_replies(template):
    """A tool's answer lies inside the model's turn, and v10 opens the last reply with an empty thought."""
    marks = [
        "<|turn>",
        "<turn|>",
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
    ]
    tokenizer = open_tokenizer(template=stock_template(template), add_tokens=marks)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    with_tool = chat("Q", "A")
    with_tool["messages"][1:1] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "name": "f", "content": "answer"},
    ]
    assert learned([chat("Q1", "A1", "Q2", "A2"), with_tool], tokenizer) == [
        ["A1<turn|>", "A2<turn|>"],
        ["<|tool_call>call:f{a:1}<tool_call|><|tool_response>", "A<turn|>"],
    ]
