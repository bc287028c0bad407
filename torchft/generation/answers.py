"""Finding the answer in a text: in its tags, in its last box or after `####`."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm|operatorname)\s*\{([^{}]*)\}")
_LATEX_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
# Two letters are mostly a product, as in xy, and a few longer words are functions.
_WORD = re.compile(r"\b(?:[Ii][st]|[Ss]o|[Ww]e|of|to)\b|\b(?!(?:sqrt|sin|cos|tan|log|exp)\b)[^\W\d_]{3,}")


def last_box(text: str) -> str | None:
    r"""Return what a text's last `\boxed{...}` holds: "" if it is never closed, and None without a box."""
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    inside = text[starts[-1] :]
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return inside[: brace.start()].strip()
    return ""


def final_answer(text: str) -> str:
    """Return what a worked solution marks as its answer, or else the whole text."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    if (boxed := last_box(text)) is not None:
        return boxed
    _, mark, marked = text.rpartition("####")
    is_last_line = "\n" not in marked.strip()  # GSM8K's mark is, and a heading in Markdown is not
    return (marked if mark and is_last_line else text).strip()


def unwrap_latex_text(text: str) -> str:
    r"""Return the text with `\text{east}` as `east`."""
    return _LATEX_TEXT.sub(r"\1", text)


def without_latex_text(text: str) -> str:
    r"""Return the text without units such as `\text{ cm}`."""
    return _LATEX_TEXT.sub(" ", text)


def is_prose(text: str) -> bool:
    """Return whether a text has words outside LaTeX's commands, and so is more than a formula."""
    return bool(_WORD.search(_LATEX_COMMAND.sub(" ", without_latex_text(text))))
