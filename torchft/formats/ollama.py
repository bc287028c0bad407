"""Ollama's Modelfile, with a Go template that is derived from what the Jinja template renders.

From version 0.30, Ollama runs the GGUF file's Jinja template instead if that knows of tools or thinking.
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
    """The texts around the turns of a chat."""

    opening: str  # before the first user turn, without a system turn
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    prompt: str  # after the last user turn

    def render(self, turns: int, system: bool) -> str:
        opening = self.before_system + _SYSTEM + self.after_system if system else self.opening
        ends = [self.before_reply, self.after_reply] * (turns // 2) + [self.prompt]
        return opening + "".join(word + end for word, end in zip(_TURNS, ends, strict=False))


def modelfile(
    gguf_name: str, render: Render | None, *, bos: str, system: str, stops: Sequence[str], space: str = ""
) -> str:
    """The Modelfile for a GGUF file. `render` is the chat template, if there is one.

    `bos` is what Ollama puts before a prompt itself, and `space` what it must be given there.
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
    # One that a Modelfile cannot quote still stops a reply, by its id in the GGUF file.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # as in torchft, so that greedy replies agree
    return "\n".join(lines) + "\n"


def sample_prompt(render: Render) -> str:
    return _probe(render, 3, False)


def _probe(render: Render, turns: int, system: bool) -> str:
    """The prompt of a chat with known words; empty if the template refuses it."""
    messages = [{"role": "system", "content": _SYSTEM}] * system
    messages += [{"role": ("user", "assistant")[n % 2], "content": _TURNS[n]} for n in range(turns)]
    with suppress(BadRecordError):
        return render(messages, prompt=True)
    return ""


def _find_layout(render: Render) -> _Layout | None:
    plain, with_system = _probe(render, 3, False), _probe(render, 1, True)
    if _PROBE.findall(plain) != _TURNS[:3]:
        return None
    opening, *between = _PROBE.split(plain)
    has_system = _PROBE.findall(with_system) == [_SYSTEM, _TURNS[0]]
    # Where the template takes no system turn, one goes at the start of the first user turn.
    around_system = _PROBE.split(with_system)[:2] if has_system else [opening, "\n\n"]
    layout = _Layout(opening, *around_system, *between)
    for system in {False, has_system}:
        if layout.render(1, system) != _probe(render, 1, system):
            return None
    if any(layout.render(5, system) != _probe(render, 5, system) for system in {False, has_system}):
        logger.warning("the Modelfile's TEMPLATE equals the chat template only until the first reply")
    return layout


def _go_string(text: str) -> str:
    """On one line, and with no character that the Modelfile's parser would drop or take for a quote."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    letters = (escapes.get(c) or (c if c.isascii() and c.isprintable() else rf"\U{ord(c):08x}") for c in text)
    return f'"{"".join(letters)}"'
