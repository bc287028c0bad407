"""The forms in which models write tool calls. parsing.py finds a template's own by trying each on a probe.

To add a form, add a `CallForm` to `KNOWN_FORMS`. Its patterns are regular expressions.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchft.tokenizer.call_values import Cursor, read_gemma, read_json, read_python, typed_value
from torchft.tokenizer.messages import as_list
from torchft.tokenizer.text_encoder import any_of

Call = dict[str, Any]  # as OpenAI has it, but with the arguments as values
Schemas = Mapping[str, Any]  # the JSON schema of each parameter of one tool, by the parameter's name

_NEVER = "(?!)"
_NAME = r"(?P<name>[^\s<>\[\](){}\"]+)"


@dataclass(frozen=True)
class CallForm:
    """A `CallForm` is one way to write calls: `opening`, then `name` and the arguments, then `closing`."""

    opening: str  # whatever follows this is a call, or else a malformed one
    # This has the group `name`. None means that the call is one JSON object, with its name and arguments.
    name: str | None = None
    read_arguments: Callable[[Cursor, Schemas], Any] = lambda cursor, _: read_json(cursor)
    closing: str = ""
    separator: str = _NEVER  # between the calls that share one opening and closing
    framing: str = _NEVER  # marks around a reply's parts, which are no part of its text

    def read_calls(self, cursor: Cursor, schemas: Mapping[str, Schemas]) -> list[Call]:
        """Read the calls after an opening, through their closing. `schemas` are by the tools' names."""
        calls = [self._read_call(cursor, schemas)]
        while cursor.take(self.separator):
            calls.append(self._read_call(cursor, schemas))
        cursor.expect(self.closing, "the end of the call")
        return calls

    def _read_call(self, cursor: Cursor, schemas: Mapping[str, Schemas]) -> Call:
        if self.name is None:
            return call_from_object(read_json(cursor))
        name = cursor.expect(self.name, "the tool's name")["name"]
        return as_call(name, self.read_arguments(cursor, schemas.get(name, {})))


def as_call(name: Any, arguments: Any) -> Call:
    """Return a call in OpenAI's form. A name that is no text, or arguments that are no object, raise."""
    if not (name and isinstance(name, str)):
        raise ValueError('the call has no "name"')
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be an object, with a key for each")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def call_from_object(fields: Any) -> Call:
    """Return the call that an object such as {"name": "f", "arguments": {"a": 1}} stands for."""
    if not isinstance(fields, dict):
        raise ValueError('a call must be an object with "name" and "arguments"')
    key = next((key for key in ("arguments", "parameters", "args") if key in fields), None)
    if key is None and fields.keys() - {"name", "id", "type"}:
        raise ValueError('the arguments must be under "arguments"')
    arguments = fields[key] if key else {}
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments = read_json(Cursor(arguments))
    call = as_call(fields.get("name"), arguments)
    return {"id": fields["id"], **call} if isinstance(fields.get("id"), str) else call


def json_between(opening: str, closing: str) -> CallForm:
    """Return the form of a JSON object between two literal tags, such as <tool_call> and </tool_call>."""
    return CallForm(re.escape(opening), closing=re.escape(closing), separator=r",?\s*(?=\{)")


def declared_form(response_template: Any) -> CallForm | None:
    """Return the form of call that a tokenizer's `response_template` declares, or None if it has none.

    Only its field `tool_calls` is read, and only if that holds JSON or tagged arguments, and has patterns
    that Python's `re` can compile.
    """
    match response_template:
        case {"fields": {"tool_calls": dict(field)}}:
            opening = _declared_pattern(field, "open")
            closing = _declared_pattern(field, "close")
        case _:
            return None
    with suppress(re.error):
        re.compile(f"(?:{opening})|(?:{closing})")
        form = CallForm(opening or _NEVER, closing=closing)
        if "name" in re.compile(opening).groupindex:  # then the opening is read again, for the name
            form = CallForm(f"(?={opening})", name=opening, closing=closing)
        match field:
            case {"content": "json"}:
                return form
            case {"content": "xml-inline", "content_args": {"tag_pattern": str(pattern)}}:
                if {"key", "value"} <= re.compile(f"(?:{pattern})").groupindex.keys():
                    return replace(form, read_arguments=partial(_read_tagged_arguments, pattern))
    return None


def _declared_pattern(field: dict[str, Any], key: str) -> str:
    """Return the pattern for a declared "open" or "close", which is a text, a list of texts, or a pattern."""
    if key in field:
        return any_of(map(str, as_list(field[key])))
    return str(field.get(f"{key}_pattern", ""))


def _read_tagged_arguments(pattern: str, cursor: Cursor, schemas: Schemas) -> dict[str, Any]:
    """Read arguments that each match `pattern`, which has the groups `key` and `value`.

    If the pattern has a group `is_string`, that says what the value is. Otherwise the schema does.
    """
    arguments = {}
    while argument := cursor.take(pattern):
        key = argument["key"].strip()
        schema = schemas.get(key)
        if is_string := argument.groupdict().get("is_string"):
            schema = {"type": "string"} if is_string == "true" else None
        arguments[key] = typed_value(argument["value"], schema)
    return arguments


def _read_keywords(read_value: Callable[[Cursor], Any], cursor: Cursor, _: Schemas) -> dict[str, Any]:
    """Read the arguments of a call in Python's syntax, as in `a=1, b="x")`, through the parenthesis."""
    arguments = {}
    while not cursor.take(r"\)"):
        key = cursor.expect(r"([\w.-]+)\s*=", "an argument's name and =")[1]
        arguments[key] = read_value(cursor)
        cursor.expect(r",|(?=\))", "a comma or )")
    return arguments


def _read_unescaped(cursor: Cursor) -> Any:
    """Read a value in Python's syntax, where a string escapes nothing and so ends only with its argument."""
    string = cursor.take(r"""(['"])(.*?)\1(?=, [\w.-]+=|\)(?:, [\w.-]+\(|\]<))""")
    return string[2] if string else read_python(cursor)


def _python_list(read_value: Callable[[Cursor], Any]) -> CallForm:
    """Return LFM2's form: <|tool_call_start|>[f(a='x'), g()]<|tool_call_end|>."""
    return CallForm(
        opening=r"<\|tool_call_start\|>\s*\[?",
        name=rf"{_NAME}\(",
        read_arguments=partial(_read_keywords, read_value),
        closing=r"\]\s*<\|tool_call_end\|>",
        separator=",",
    )


# Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": "f", "arguments": {"a": "x"}}</tool_call>
HERMES = json_between("<tool_call>", "</tool_call>")

# A tagged value ends only at a closing tag that the call's next tag follows, so that it may spell that tag.
KNOWN_FORMS = [
    HERMES,
    # Qwen3.5: <tool_call><function=f><parameter=a>x</parameter></function></tool_call>
    CallForm(
        opening="<tool_call>",
        name=f"<function={_NAME}>",
        read_arguments=partial(
            _read_tagged_arguments,
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))",
        ),
        closing=r"</function>\s*</tool_call>",
    ),
    # Llama 3: the whole reply is {"name": "f", "parameters": {"a": "x"}}. Any other JSON is an answer.
    CallForm(
        opening=r'<\|python_tag\|>|\A\s*(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*'
        r'"(?:parameters|arguments)")',
        separator=r"[;,]?\s*(?=\{)",
        framing=r"<\|eom_id\|>",
    ),
    # Mistral: [TOOL_CALLS]f[ARGS]{"a": "x"}
    CallForm(opening=r"\[TOOL_CALLS\]", name=rf"{_NAME}\s*(?:\[CALL_ID\]\w*)?\[ARGS\]"),
    # Mistral 7B and Nemo: [TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}, "id": "123456789"}]
    CallForm(opening=r"\[TOOL_CALLS\]\s*\[?", closing=r"\]", separator=","),
    # Gemma 4: <|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>
    CallForm(
        opening=r"<\|tool_call>",
        name=f"call:{_NAME}",
        read_arguments=lambda cursor, _: read_gemma(cursor),
        closing=r"<tool_call\|>",
    ),
    # Harmony: to=functions.f<|channel|>commentary json<|message|>{"a": "x"}. The channel may come first.
    CallForm(
        opening=r"(?:\A|<\|start\|>assistant|<\|channel\|>\w+)\s*to=",
        name=rf"(?:functions\.)?{_NAME}(?:<\|channel\|>|<\|constrain\|>|[\w ])*+<\|message\|>",
        closing=r"<\|call\|>|<\|end\|>|\Z",
        framing=r"<\|start\|>assistant|<\|channel\|>[^<]*(?:<\|constrain\|>\w*)?<\|message\|>|<\|end\|>",
    ),
    # GLM and Laguna: <tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>
    CallForm(
        opening="<tool_call>",
        name=_NAME,
        read_arguments=partial(
            _read_tagged_arguments,
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
            r"(?=\s*(?:<arg_key>|</tool_call>))",
        ),
        closing="</tool_call>",
    ),
    # OLMo 3: <function_calls>f(a="x")</function_calls>, with a line for each call
    CallForm(
        opening="<function_calls>",
        name=rf"{_NAME}\(",
        read_arguments=partial(_read_keywords, read_python),
        closing="</function_calls>",
        separator=r"(?=\w)",
    ),
    _python_list(read_python),
    _python_list(_read_unescaped),
    # DeepSeek V4, whose bars are U+FF5C: <|DSML| invoke name="f"><|DSML| parameter name="a" string="true">x
    CallForm(
        opening="<\uff5cDSML\uff5c ?invoke",
        name=f'name="{_NAME}">',
        read_arguments=partial(
            _read_tagged_arguments,
            '<\uff5cDSML\uff5c ?parameter name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">'
            "(?P<value>.*?)</\uff5cDSML\uff5c ?parameter>",
        ),
        closing="</\uff5cDSML\uff5c ?invoke>",
        framing="</?\uff5cDSML\uff5c ?(?:function_|tool_)?calls>",
    ),
    # Muse: to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="a">x...
    CallForm(
        opening="<atem:invoke",
        name=f'name="{_NAME}">',
        read_arguments=partial(
            _read_tagged_arguments,
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>(?=\s*</?atem:)',
        ),
        closing="</atem:invoke>",
        framing=r"<\|start\|>assistant| ?to=[^\s<]+<\|message\|>|<\|eom\|>|</?atem:function_calls>",
    ),
    # Inkling: f<|content_invoke_tool_json|>{"name":"f","args":{"a":"x"}}<|end_message|>
    CallForm(
        opening=r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>",
        closing=r"<\|end_message\|>|\Z",
        framing=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
]
