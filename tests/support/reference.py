"""transformers and PEFT as the reference for models that go in and come out."""

import json
import logging
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

TOKENS = torch.randint(256, (48,), generator=torch.Generator().manual_seed(0))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": {},
    "llama 3.2": {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500_000.0, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "head_dim": 24, "sliding_window": 1024},
    "qwen2.5": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


@contextmanager
def no_warnings():
    """Fail on a Python warning, or on one in the log of transformers or PEFT."""
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("transformers", "peft")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    assert [record.getMessage() for record in records] == []


def reference_model(folder):
    """The folder in transformers, in fp32, loaded without a complaint."""
    import transformers

    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    _ = getattr(transformers, name)  # importing may warn
    auto = transformers.AutoModelForCausalLM if "Causal" in name else transformers.AutoModelForImageTextToText
    with no_warnings():
        model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def with_adapter(base, folder):
    from peft import PeftModel

    with no_warnings():
        return PeftModel.from_pretrained(base, folder)


def write_adapter(folder, base, resize=None, **options):
    """Save a PEFT adapter of `base` with every trainable weight moved. Returns PEFT's model."""
    from peft import LoraConfig, get_peft_model

    model = reference_model(base)
    torch.manual_seed(1)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
        model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    """Of our model or of theirs."""
    return model(tokens[None]).logits[0] if hasattr(model, "config") else model.logits(tokens)


def difference(one, other, tokens=TOKENS):
    """The largest difference of two models' logits, relative to the largest logit."""
    first, second = logits(one, tokens), logits(other, tokens)
    return ((first - second).abs().max() / second.abs().max()).item()


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_bits(one, other):
    assert one.keys() == other.keys() and one
    for name, tensor in one.items():
        assert (tensor.dtype, tensor.shape) == (other[name].dtype, other[name].shape), name
        assert tensor.flatten().view(torch.uint8).equal(other[name].flatten().view(torch.uint8)), name


def reference_of(llama, family="llama"):
    """A tiny Llama's base weights in transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    args, rope = llama.args, {"rope_type": "default", "rope_theta": llama.args.rope_theta}
    if scaling := args.rope_scaling:
        rope |= {"rope_type": "llama3", "original_max_position_embeddings": scaling.original_max_positions}
        rope |= {key: getattr(scaling, key) for key in ("factor", "low_freq_factor", "high_freq_factor")}
    config = AutoConfig.for_model(
        family,
        vocab_size=args.vocab_size,
        hidden_size=args.dim,
        intermediate_size=args.ffn_dim,
        num_hidden_layers=args.n_layers,
        num_attention_heads=args.n_heads,
        num_key_value_heads=args.n_kv_heads,
        head_dim=args.head_dim,
        rms_norm_eps=args.norm_eps,
        rope_parameters=rope,
        max_position_embeddings=131072,
        tie_word_embeddings=args.tie_embeddings,
    )
    reference = AutoModelForCausalLM.from_config(config)
    reference.load_state_dict({name: w for name, w in llama.state_dict().items() if "lora_" not in name})
    return reference


def reference_loss(reference, sequences, prompt):
    labels = [ids.masked_fill(torch.arange(len(ids)) < prompt, -100) for ids in sequences]
    losses = [
        reference(ids[None], labels=wanted[None]).loss for ids, wanted in zip(sequences, labels, strict=True)
    ]
    return sum(loss * (len(ids) - prompt) for loss, ids in zip(losses, sequences, strict=True))
