"""The tags that enclose a model's reasoning, such as <think> and </think>."""

import re

_OPENING_TAG = re.compile(r"<think>|<thinking>|\[THINK\]")
_CLOSING_TAG = re.compile(r"</think>|</thinking>|\[/THINK\]")


def has_reasoning_tag(text: str) -> bool:
    """Return whether a text, such as a chat template, has a tag that opens or closes reasoning."""
    return bool(_OPENING_TAG.search(text) or _CLOSING_TAG.search(text))


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends with an opening tag, so that the reply starts inside the reasoning.

    DeepSeek-R1's chat template writes such prompts.
    """
    return any(not prompt[tag.end() :].strip() for tag in _OPENING_TAG.finditer(prompt))


def after_reasoning(text: str, starts_in_reasoning: bool = False) -> str:
    """Return the text that follows the reasoning, stripped. It is empty if the reasoning never ends."""
    *reasoning, answer = _CLOSING_TAG.split(text)
    if _OPENING_TAG.search(answer) or (starts_in_reasoning and not reasoning):
        return ""
    return answer.strip()
