"""A template's arguments are checked, and its time and memory are bounded."""

import pytest

from torchft import DataError
from torchft.tokenizer.chat_template import ChatTemplate


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}",
            "loops more",
        ),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "loops more"),
        ("{% for a in 'ab' recursive %}{{ loop('ab') if loop.depth < 60 }}{% endfor %}", "loops more"),
        (
            "{% set n = namespace(s='a') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "longer",
        ),
        ("{% set s = 'a' * 60000 %}{% for a in range(9999) %}{{ s }}{% endfor %}", "longer"),
        ("{{ 'a' * 10 ** 12 }}", "longer"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "too deeply nested"),
        ("{% for a in [1] %}" * 30 + "{% endfor %}" * 30, "too deeply nested"),
    ],
    ids=range(9),
)
def test_a_template_without_bounds_is_refused(source, cause, monkeypatch):
    monkeypatch.setattr("torchft.tokenizer.template_limits._STEPS", 20_000)
    with pytest.raises(DataError, match=f"the chat template .*{cause}"):
        ChatTemplate(source, {}, None).render([])


def test_a_long_chat_may_be_looked_through_at_each_turn(monkeypatch):
    monkeypatch.setattr("torchft.tokenizer.template_limits._STEPS", 10)
    template = ChatTemplate(
        "{% for a in messages %}{% for b in messages %}.{% endfor %}{% endfor %}", {}, None
    )
    assert template.render([{}] * 50) == "." * 2500
