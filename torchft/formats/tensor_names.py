"""The names that a family's tensors have on disk, where they are not the model's own."""

from collections.abc import Collection

# Where a multimodal model keeps its text model: in files from transformers 4, and in transformers 5 itself.
_OLD_TEXT, TEXT = "language_model.", "model.language_model."
_VISION = tuple(
    f"{root}{part}." for root in ("", "model.") for part in ("vision_tower", "multi_modal_projector")
)


def is_vision(name: str) -> bool:
    return name.startswith(_VISION)


def from_multimodal(name: str) -> str:
    """Our name for a tensor of the text model."""
    return "model." + name.removeprefix(TEXT) if name.startswith(TEXT) else name.removeprefix(_OLD_TEXT)


def to_multimodal(name: str, like: Collection[str] = ()) -> str:
    """The reverse, in the style of the names in `like`, or else of transformers 5."""
    if any(other.startswith(_OLD_TEXT + "model.") for other in like):
        return _OLD_TEXT + name
    return name if name.startswith("lm_head.") else TEXT + name.removeprefix("model.")
