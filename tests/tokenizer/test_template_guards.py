"""A template's arguments are checked, and its time and memory are bounded."""

import pytest

from tests.support.data import chat, open_tokenizer, stock_template, tokenize
from torchft import ConfigError, DataError
from torchft.tokenizer.chat_template import ChatTemplate


@pytest.mark.parametrize(
    ("key", "advice"),
    [("enable_thinkng", "Did you mean enable_thinking"), ("message", ""), ("tools", ""), ("think", "")],
)
def test_an_argument_that_the_template_does_not_read_is_refused(key, advice):
    with pytest.raises(ConfigError, match=f"model.template_args has {key}, .*{advice}"):
        open_tokenizer(template=stock_template("qwen3"), template_args={key: False})


def test_a_run_that_began_with_such_an_argument_still_opens():
    assert open_tokenizer(template_args={"typo": 1}, tokenizer_version=1).template_args == {"typo": 1}


def test_a_records_mistyped_argument_is_refused():
    qwen3 = open_tokenizer(template=stock_template("qwen3"))
    for form in "single", "prompts":
        with pytest.raises(DataError, match="Did you mean enable_thinking"):
            tokenize([chat("Q", "A", chat_template_kwargs={"enable_thinkng": False})], qwen3, form=form)


def test_another_templates_switch_passes_and_its_content_does_not():
    assert len(tokenize([chat("Q", "A", chat_template_kwargs={"effort": "high", "xml_tools": []})])) == 1
    for key, value in ("custom_instructions", "Answer in French."), ("xml_tools", ["look_up"]):
        with pytest.raises(DataError, match=f"would drop {key} of its chat_template_kwargs"):
            tokenize([chat("Q", "A", chat_template_kwargs={key: value})])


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
