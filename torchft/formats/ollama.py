"""This module writes Ollama's Modelfile, with a Go template that matches the model's Jinja template.

The Jinja is not translated. It is run on chats of known words, and the texts around those words are put into
one fixed Go template. From version 0.30, Ollama runs the GGUF file's Jinja template instead if that knows of
tools or thinking.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from torchft.errors import BadRecordError
from torchft.tokenizer.reply_spans import Render

logger = logging.getLogger(__name__)

_SYSTEM = "ProbeSystemWord"
_TURNS = [f"Probe{number}Word" for number in range(5)]
_PROBE = re.compile("|".join([_SYSTEM, *_TURNS]))

# Every action trims the space before it, so all that is written comes from a message or a string.
_TEMPLATE = """\
{{- $system := or .System %(system)s }}
{{- if $system }}{{ %(before_system)s }}{{ $system }}{{ %(after_system)s }}
{{- else }}{{ %(opening)s }}
{{- end }}
{{- range $index, $turn := .Messages }}
  {{- $last := eq (len (slice $.Messages $index)) 1 }}
  {{- if eq .Role "user" }}{{ .Content }}
    {{- if $last }}{{ %(prompt)s }}{{ else }}{{ %(before_reply)s }}{{ end }}
  {{- else if eq .Role "assistant" }}{{ .Content }}
    {{- if not $last }}{{ %(after_reply)s }}{{ end }}
  {{- end }}
{{- end }}"""


class _Layout(NamedTuple):
    """The texts that a chat template writes around the turns of a chat. A prompt is:

        opening USER before_reply REPLY after_reply USER prompt

    With a system turn, `before_system SYSTEM after_system` takes the place of `opening`.
    """

    opening: str  # before the first user turn, without a system turn
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    prompt: str  # after the last user turn

    def render(self, turns: int, system: bool) -> str:
        """Return the prompt that this layout gives for the chat that `_probe` renders. `turns` is odd."""
        opening = self.before_system + _SYSTEM + self.after_system if system else self.opening
        ends = [self.before_reply, self.after_reply] * (turns // 2) + [self.prompt]
        return opening + "".join(word + end for word, end in zip(_TURNS, ends, strict=False))


def modelfile(
    gguf_name: str, render: Render | None, *, bos: str, system: str, stops: Sequence[str], space: str = ""
) -> str:
    """Return the text of the Modelfile for the GGUF file `gguf_name`.

    `render` is the chat template, if there is one. `bos` is the text that Ollama puts before a prompt itself,
    and `space` is a space that the template must put there. `system` is the default system prompt, and
    `stops` are the texts of the tokens that end a reply.
    """
    lines = [f"FROM ./{gguf_name}"]
    if render is None:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif layout := _find_layout(render):
        layout = layout._replace(
            opening=space + layout.opening.removeprefix(bos),
            before_system=space + layout.before_system.removeprefix(bos),
        )
        # The system text is a string too: SYSTEM has no escapes, so a text could end it and give commands.
        strings = {name: _go_string(text) for name, text in (layout._asdict() | {"system": system}).items()}
        lines.append(f'TEMPLATE """{_TEMPLATE % strings}"""')
    else:
        logger.warning(
            "the chat template has no form as a Go TEMPLATE: use Ollama 0.30 or later, which runs Jinja"
        )
    # A stop token that a Modelfile cannot quote still stops a reply, by its id in the GGUF file.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # as in torchft, so that greedy replies agree
    return "\n".join(lines) + "\n"


def sample_prompt(render: Render) -> str:
    """Return the prompt that a chat template renders for a short chat, or "" if it refuses the chat."""
    return _probe(render, turns=3, system=False)


def _probe(render: Render, *, turns: int, system: bool) -> str:
    """Render the prompt of a chat whose `turns` are known words, with or without a system turn.

    The result is empty if the template refuses that chat.
    """
    messages = [{"role": "system", "content": _SYSTEM}] if system else []
    for index in range(turns):
        messages.append({"role": "assistant" if index % 2 else "user", "content": _TURNS[index]})
    with suppress(BadRecordError):
        return render(messages, prompt=True)
    return ""


def _find_layout(render: Render) -> _Layout | None:
    """Find the texts that the chat template `render` writes around turns, by rendering known words.

    Returns None if no fixed texts give the template's prompt for a first turn. If they go wrong only in later
    turns, there is a warning. Those texts fill in the Go template of Ollama's Modelfile.
    """
    plain = _probe(render, turns=3, system=False)
    if _PROBE.findall(plain) != _TURNS[:3]:
        return None
    opening, before_reply, after_reply, prompt = _PROBE.split(plain)

    with_system = _probe(render, turns=1, system=True)
    has_system = _PROBE.findall(with_system) == [_SYSTEM, _TURNS[0]]
    if has_system:
        before_system, after_system, _ = _PROBE.split(with_system)
    else:  # a system text then goes at the start of the first user turn
        before_system = opening
        after_system = "\n\n"
    layout = _Layout(opening, before_system, after_system, before_reply, after_reply, prompt)

    def agrees(turns: int) -> bool:
        """Return whether the layout and the template render chats of `turns` turns alike."""
        return all(
            layout.render(turns, system) == _probe(render, turns=turns, system=system)
            for system in {False, has_system}
        )

    if not agrees(turns=1):
        return None
    if not agrees(turns=5):
        logger.warning("the Modelfile's TEMPLATE equals the chat template only until the first reply")
    return layout


def _go_string(text: str) -> str:
    """Quote `text` as a string of Go's template language, in printable ASCII and on one line.

    The Modelfile's parser would drop some other characters, and take a quote for the template's end.
    """
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    letters = []
    for letter in text:
        if letter in escapes:
            letters.append(escapes[letter])
        elif letter.isascii() and letter.isprintable():
            letters.append(letter)
        else:
            letters.append(rf"\U{ord(letter):08x}")
    return f'"{"".join(letters)}"'
