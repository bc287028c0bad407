"""Reads the columns that say whether a record is to be learned: its label and its weight."""

import reprlib
import zlib
from collections import Counter, defaultdict

from torchft.data.columns import how_to_ignore, list_columns
from torchft.errors import BadRecordError, UnreadColumnError
from torchft.tokenizer.messages import Fields

_BOOLEANS = {"true": True, "false": False}
_LABELS = _BOOLEANS | dict.fromkeys(["1", "yes", "good", "desirable"], True)
_LABELS |= dict.fromkeys(["0", "-1", "no", "bad", "undesirable"], False)
_WEIGHT_KEYS = ("weight", "sample_weight", "loss_weight")

# A note on a labelled record starts with this. It holds the label and short hashes of the prompt and reply,
# which are enough to tell one text from several, and keep the kinds of note few.
_LABELLED = "labelled:"
_PROMPT_HASHES = 7
_REPLY_HASHES = 61
# These two note whether a reply only says what its label does, as "No" does beside false.
_SAYS_LABEL = "reply says its label"
_SAYS_MORE = "reply says more than its label"

ASK_ABOUT_LABEL = (
    'To learn the class, name the columns, as in data.prompt = "{text}" and data.completion = "{label}". '
    "To leave out the records that are marked as bad, write their labels as false, and the others as true. "
    f"To learn every record without it, {how_to_ignore('label')}"
)


def read_label(fields: Fields) -> bool:
    """Return whether a labelled record's reply is good, by its column `kto_tag` or `label`."""
    key = "kto_tag" if "kto_tag" in fields else "label"
    if key not in fields:
        raise BadRecordError(
            "KTO needs the column label, true for a good reply and false for a bad one. "
            f"The columns are: {list_columns(fields)}"
        )
    if (label := _LABELS.get(_spelling(fields[key]))) is None:
        raise BadRecordError(f"{key} must be true or false, or 1 or 0, not {reprlib.repr(fields[key])}")
    return label


def take_label(unread: Fields, exchange: tuple[str, str] | None, notes: set[str]) -> bool:
    """Pop a label that the objective does not read, and return False if it marks the record as bad.

    `exchange` is the record's prompt and last reply. A text has none, and its label is usually its class. Nor
    has a pair, whose label often numbers the side that was preferred. What `labels_may_be_classes` needs to
    know of the record is added to `notes`.
    """
    if "kto_tag" in unread:
        is_good = read_label(unread)
        del unread["kto_tag"]
        return is_good
    if "label" not in unread:
        return True
    value = unread.pop("label")
    label = _spelling(value)
    if exchange and label in _LABELS:
        said = _LABELS.get(_spelling(exchange[1]).rstrip("."))
        notes.add(_SAYS_LABEL if said == _LABELS[label] else _SAYS_MORE)
    if label in _BOOLEANS:
        return _BOOLEANS[label]
    if exchange and label in _LABELS:
        prompt, reply = (zlib.crc32(text.strip().encode(errors="replace")) for text in exchange)
        notes.add(f"{_LABELLED}{label}:{prompt % _PROMPT_HASHES}:{reply % _REPLY_HASHES}")
        return _LABELS[label]
    if exchange and label == _spelling(exchange[1]):
        return True  # it is a class, and the reply teaches it
    raise UnreadColumnError(
        f"its label, {reprlib.repr(value)}, may be a class, and nothing would learn it. {ASK_ABOUT_LABEL}",
        "label",
    )


def labels_may_be_classes(counts: Counter[str]) -> bool:
    """Return whether an entry's labels, which each read as good or bad, together look like classes.

    They do if they are -1, 0 and 1, if every reply only says its label, or if each label goes with one reply,
    whatever the prompt. `counts` has the notes that `take_label` made on the entry's records.
    """
    if counts["labelled_bad"] and counts[_SAYS_LABEL] and not counts[_SAYS_MORE]:
        return True
    prompts = defaultdict(set)  # this and the next: by label, the hashes that were seen with it
    replies = defaultdict(set)
    for note in counts:
        if note.startswith(_LABELLED):
            _, label, prompt, reply = note.split(":")
            prompts[label].add(prompt)
            replies[label].add(reply)
    if replies.keys() == {"-1", "0", "1"}:
        return True
    return len(replies) > 1 and all(len(replies[x]) == 1 and len(prompts[x]) > 1 for x in replies)


def take_weight(unread: Fields) -> bool:
    """Pop the record's weight, and return False if it is 0. A value that is no number is left unread."""
    is_learned = True
    for key in _WEIGHT_KEYS:
        spelled = _spelling(unread.get(key))
        number = spelled.replace(",", ".")  # a decimal comma
        scale = 100 if number.endswith("%") else 1
        try:
            weight = float(_BOOLEANS.get(number, number.removesuffix("%"))) / scale
        except ValueError:
            continue
        if weight not in (0, 1):
            raise UnreadColumnError(
                f"its {key} is {spelled}, and a record is either learned (1) or not (0). To draw some "
                "records more often, put them in a file of their own, and set data.weights. To learn every "
                f"record alike, {how_to_ignore(key)}",
                key,
            )
        del unread[key]
        is_learned = is_learned and weight == 1
    return is_learned


def _spelling(value: object) -> str:
    """Return a label or a weight as text in lower case, so that 1, 1.0 and "1" compare as equal."""
    return str(value).strip().lower().removesuffix(".0")  # a data frame makes floats of a column with gaps
