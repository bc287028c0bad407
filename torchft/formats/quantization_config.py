"""This module reads the `quantization_config` of a config.json, which says how the weights are packed."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from torchft.errors import ModelError
from torchft.formats.hub import validate
from torchft.formats.tensor_names import from_multimodal
from torchft.model.args import Quantization

QUANTIZATION_KEYS = ("quantization_config", "quantization")  # the second is MLX's
_DTYPES = {"float32": "fp32", "float16": "fp16"}  # by config.json's name. Any other model unpacks to bf16


class _Settings(BaseModel):
    """The keys of a `quantization_config` that decide what the files hold, with transformers' defaults."""

    quant_method: str | None = None
    # Three names for the modules that are not packed.
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None

    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)  # None: one scale for a tensor

    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"


def read_quantization(values: dict[str, Any], text: dict[str, Any], file: Path) -> Quantization | None:
    """Return how a model's weights are packed, or None if they are not. Other methods are refused by name.

    `values` are those of its config.json, and `text` is the text model's part. `file` is for messages.
    """
    given = next((part[key] for part in (values, text) for key in QUANTIZATION_KEYS if part.get(key)), None)
    if given is None:
        return None
    settings = validate(_Settings, given, file) if isinstance(given, dict) else _Settings()
    dtype = next(
        (part[key] for part in (values, text) for key in ("dtype", "torch_dtype") if part.get(key)), ""
    )
    dtype = _DTYPES.get(str(dtype), "bf16")
    listed = settings.modules_to_not_convert or settings.ignored_layers or settings.llm_int8_skip_modules
    # Some lists have regular expressions, and others a shell's patterns.
    skipped = tuple(from_multimodal(name.replace("\\.", ".")).replace(".*", "*") for name in listed or ())

    method = _method(settings)
    if method == "fp8 in e4m3":
        return Quantization("float8", dtype, skipped, settings.weight_block_size)
    if method == "mxfp4":
        return Quantization("mxfp4", dtype, skipped)
    if method == "bitsandbytes in nf4":
        # bitsandbytes packs only nn.Linear modules, and since transformers 5 a model's experts are none.
        if not str(values.get("transformers_version", "4.")).startswith("4."):
            skipped += ("experts",)
        return Quantization("nf4", dtype, skipped)
    raise ModelError(
        f"{file} describes a pre-quantized model whose method torchft does not read: {method or given}. "
        "It reads fp8 in e4m3, mxfp4 and bitsandbytes in nf4. Give such a copy or the unquantized model; "
        'for QLoRA on that, set model.quantize = "nf4"'
    )


def _method(settings: _Settings) -> str | None:
    """Name the method of quantization, with its type of number if the method has several."""
    if settings.quant_method == "fp8":
        return f"fp8 in {settings.fmt}"
    if settings.quant_method == "bitsandbytes":
        return f"bitsandbytes in {settings.bnb_4bit_quant_type if settings.load_in_4bit else 'int8'}"
    return settings.quant_method
