"""The tags that enclose a model's reasoning, such as <think> and </think>."""

import re
from typing import NamedTuple

# Each way to open reasoning, with what closes it. These closing tags close nothing else.
_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",  # Gemma 4
}
_OPENING_TAG = re.compile("|".join(map(re.escape, _TAGS)))
_CLOSING_TAG = re.compile("|".join(map(re.escape, _TAGS.values())))
# Harmony, Inkling and Muse write reasoning as a message of its own, which ends as any other does.
_MESSAGES = {
    "<|channel|>analysis<|message|>": "<|end|>",
    "<|content_thinking|>": "<|end_message|>",
    "to=self<|message|>": "<|eom|>",
}
# Harmony, gpt-oss's format, puts each message of a reply on a channel. The answer is on the final one.
_CHANNEL = "<|channel|>"
_FINAL_MESSAGE = re.compile(r"<\|channel\|>final.*?<\|message\|>(.*?)(?:<\|end\|>|$)", re.DOTALL)


class Reasoning(NamedTuple):
    """The reasoning with which a reply starts."""

    text: str  # stripped, and without its tags
    opening: str  # the tag that opened it, in the reply or in the prompt
    is_closed: bool  # False if the reply ends inside it


def has_reasoning_tag(text: str) -> bool:
    """Return whether a text, such as a chat template, has a tag that opens or closes reasoning."""
    return bool(_OPENING_TAG.search(text) or _CLOSING_TAG.search(text)) or _CHANNEL in text


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends with an opening tag, so that the reply starts inside the reasoning.

    DeepSeek-R1's chat template writes such prompts.
    """
    return closing_tag_due(prompt) is not None


def closing_tag_due(prompt: str) -> str | None:
    """Return the tag that closes the reasoning which a prompt's last tag opens, or None if it opens none."""
    prompt = prompt.rstrip()
    return next((closing for opening, closing in _TAGS.items() if prompt.endswith(opening)), None)


def after_reasoning(text: str, starts_in_reasoning: bool = False) -> str:
    """Return the text that follows the reasoning, stripped. It is empty if the reasoning never ends."""
    if _CHANNEL in text:
        final = _FINAL_MESSAGE.search(text)
        return final[1].strip() if final else ""
    *reasoning, answer = _CLOSING_TAG.split(text)
    if _OPENING_TAG.search(answer) or (starts_in_reasoning and not reasoning):
        return ""
    return answer.strip()


def split_off_reasoning(
    reply: str, prompt: str = "", first_call: int | None = None
) -> tuple[Reasoning | None, str]:
    """Return the reasoning with which a reply starts, or None if it has none, and the rest of the reply.

    The reasoning is opened by the reply's first tag, or by the last of `prompt`. A closing tag alone also
    ends reasoning, unless it comes after `first_call`, the offset of a call whose arguments may spell it.
    """
    reply_start = reply.lstrip()
    prompt_end = prompt.rstrip()
    for opening, closing in (_TAGS | _MESSAGES).items():
        if reply_start.startswith(opening) or prompt_end.endswith(opening):
            text, closed, rest = reply_start.removeprefix(opening).partition(closing)
            return Reasoning(text.strip(), opening, is_closed=bool(closed)), rest
    for opening, closing in _TAGS.items():
        text, closed, rest = reply.partition(closing)
        if closed and opening not in text and (first_call is None or len(text) < first_call):
            return Reasoning(text.strip(), opening, is_closed=True), rest
    return None, reply
