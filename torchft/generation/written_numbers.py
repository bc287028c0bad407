r"""Reading numbers as people write them: 1,200, 6{,}250, -.5, 5/8, \frac{5}{8}, 1 1/2, 3e-4 or 2 million."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from torchft.generation.answers import final_answer, is_prose, last_box, unwrap_latex_text

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Each rewrites other spellings into the one that _NUMBER reads. They apply in this order.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2013]", "-"),
        (r"\\?[$€£¥%°]|\^\{?\\circ\}?|\\[()\[\]]|\*\*(?!\d)|(?<![\w)])\*\*", ""),  # these change no value
        (r"\b([ckm]?m|in|ft|inches|feet|units)\^\{?[23]\}?", r"\1"),  # the 2 of cm^2 is part of a unit
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f'])(?=\d{3}(?!\d))", ","),
        (r"\\[,;! ]|\s+", " "),
        (r"\\[dt]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?([\d.,]+) ?\}|(\d))", r" \1\2/\3\4"),
        (r" ?(?:\\times|\\cdot|[\u00d7x*]) ?10\^\{?([-+]?\d{1,3})(?!\d)\}?", r"e\1"),
        (r"-  ?(?=[\d.,]+/)", "-"),  # the sign before what was a \frac
        (r"- -(?=[\d.,]+/)", ""),
    ]
]
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_GROUPED = r"\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+(?!/)|(?:,\d\d)+,\d{3})(?!\d)"  # the last as in India: 1,00,000
_DECIMAL = rf"(?:{_GROUPED}|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?"  # a minus sign that follows a word or a number is a hyphen
    rf"(?:(?P<whole>\d+) +(?=\d+/\d))?"
    rf"(?P<numerator>{_DECIMAL})(?: ?/ ?(?P<denominator>{_DECIMAL}))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
# Beside these, digits are only a part of a value: an exponent, a root, a multiple of pi, 4:30 or 1,5.
_BINDS_BEFORE = re.compile(
    r"(?:(?:\^|\w_|\w\*\*|/|\}\{|√|sqrt(?:\[\d\])?|\\(?:log|ln|sin|cos|tan)) ?[{(]? ?|(?<![\d,])\d+[,:])$"
)
_BINDS_AFTER = re.compile(r" ?(?:\^|_\{?\d|\}\{|[²³]|/? ?(?:\\pi|π|\\sqrt|√))|[abinrtyz]\b")
# In a sentence, these show that the last number is one term of a sum, or one item of a tuple.
_JOINS_BEFORE = re.compile(r"(?:(?:\d|\b[a-z]|\d[a-z]|[)}]) ?[-+*]|\\pm|[(\[][-\d., ]+,) ?$")
# So does another number just before it, as in "3 out of 4" or "2 hours 30 minutes", unless a verb says that
# it is the result.
_VERBS = "is|are|was|were|be|equals?|gives?|makes?|leaves?|gets?|has|have"
_NUMBER_BEFORE = re.compile(rf"\d(?:st|nd|rd|th)?,?(?: +(?!(?:{_VERBS})\b)[^\W\d_]+,?){{0,2}} +$")
_MONTH = (
    r"\b(?:January|February|March|April|May|June|July|August|September|October|November|December"
    r"|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b"
)
_MONTH_BEFORE = re.compile(rf"{_MONTH},? (?:of |the )?$")
_MONTH_AFTER = re.compile(rf"(?:st|nd|rd|th)? (?:of )?{_MONTH}")
# All that may stand around a plain number: `x =` or a sum that leads to it, a tag, and a unit.
_PLAIN_BEFORE = re.compile(r"(?:[a-zA-Z] ?=|(?:[^a-zA-Z]|\\times|\\cdot|\\div)*=|[a-zA-Z]{1,2}[: ]|\+)? *")
_PLAIN_AFTER = re.compile(r"(?: *[^\W\d_]{2}| +[gmsLh])? *[.!]?")


def last_number(text: str) -> Fraction | None:
    """Return the last number of a text's answer, or None if there is none or it is part of a formula."""
    if last_box(text) is not None:
        return plain_number(text)  # all that is in the box is the answer
    match = _last_match(_respelled(final_answer(text)))
    return _value(match) if match else None


def plain_number(text: str) -> Fraction | None:
    """Return the number that a text's answer is, or None if the answer is more, as a tuple or a date is."""
    answer = _respelled(final_answer(text))
    if not (match := _last_match(answer)):
        return None
    before = answer[: match.start()]
    after = answer[match.end() :]
    if is_prose(answer):
        is_joined = _JOINS_BEFORE.search(before) or _NUMBER_BEFORE.search(before)
        is_date = _MONTH_BEFORE.search(before) or _MONTH_AFTER.match(after)
        return None if is_joined or is_date else _value(match)
    return _value(match) if _PLAIN_BEFORE.fullmatch(before) and _PLAIN_AFTER.fullmatch(after) else None


def _respelled(text: str) -> str:
    """Rewrite the numbers of a text, such as LaTeX's fractions, into the spelling that `_NUMBER` reads."""
    text = _VULGAR_FRACTION.sub(
        lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("\u2044", "/"), text
    )
    # A line break must not join two numbers, as a space may.
    text = unwrap_latex_text(text).replace("\n", " ; ")
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def _last_match(text: str) -> re.Match[str] | None:
    """Find a text's last number. Return None if it is only a part of a value, as an exponent is."""
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    is_bound = _BINDS_BEFORE.search(text[: last.start()]) or _BINDS_AFTER.match(text, last.end())
    return None if is_bound else last


def _value(match: re.Match[str]) -> Fraction | None:
    """Compute the value of a number that `_NUMBER` has matched. It is None if it divides by zero."""

    def read(group: str, default: str) -> Fraction:
        return Fraction(Decimal(re.sub("[, ]", "", match[group] or default)))

    if not (denominator := read("denominator", "1")):
        return None
    value = (read("whole", "0") + read("numerator", "0") / denominator) * _SCALES.get(match["scale"], 1)
    return -value if match["minus"] else value
