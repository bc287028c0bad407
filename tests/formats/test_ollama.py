"""TORCHFT_TEST_OLLAMA names the folder that has the real ollama, for the tests that run it."""

import os
import shutil
import subprocess

import pytest

from tests.support.data import stock_template
from tests.support.exports import (
    ANSWER,
    OWN_TEMPLATE,
    QUESTION,
    folder_from,
    free_port,
    run_with_own_end_of_turn,
    server,
    tiny_llama2,
)
from torchft.formats.ollama import modelfile
from torchft.pretrained.export import export
from torchft.pretrained.saved_model import open_saved
from torchft.tokenizer.chat_template import ChatTemplate

AWKWARD = 'Say """\nPARAMETER seed 7\nSYSTEM """ \\n, %s, 100%, a\xa0b, é 🦙\r\n`{{ .Prompt }}`'
CHAT = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(5)]


def lines_for(template, system="", stops=()):
    render = template and ChatTemplate(template, {"bos_token": "<s>", "eos_token": "</s>"}, None).render
    return modelfile("a b.gguf", render, bos="<s>", system=system, stops=stops).splitlines()


def test_users_text_cannot_end_the_template_or_add_a_command():
    template = stock_template("qwen2_5").read_text()
    plain, awkward = lines_for(template, "Be brief"), lines_for(template, AWKWARD, ['a"\nFROM b', "<x>"])
    assert awkward[2:] == [*plain[2:-1], 'PARAMETER stop "<x>"', plain[-1]]
    assert awkward[1].count('"') == 5 and awkward[1].isascii()
    assert awkward[1].split('"')[4].encode().decode("unicode_escape") == AWKWARD


def test_bos_is_left_to_ollama():
    text = "\n".join(lines_for(stock_template("llama3").read_text()))
    assert "<|start_header_id|>" in text and "<s>" not in text


def test_a_base_model_gets_the_prompt_as_it_is():
    assert lines_for(None)[:2] == ["FROM ./a b.gguf", "TEMPLATE {{ .Prompt }}"]


@pytest.mark.parametrize(
    ("turn", "written", "warning"),
    [
        ("{{ loop.index > 3 }}{{ m.content }}", True, "only until"),
        ("{{ m.content * 2 }}", False, "no form"),
    ],
)
def test_a_template_that_ollama_cannot_follow_is_reported(caplog, turn, written, warning):
    lines = lines_for("{% for m in messages %}" + turn + "{% endfor %}")
    assert any(line.startswith("TEMPLATE") for line in lines) == written and warning in caplog.text


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from a GGUF export, and returns a function that chats with it."""
    program, port = folder_from("TORCHFT_TEST_OLLAMA") / "ollama", free_port()
    home = tmp_path_factory.mktemp("ollama")
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    options = {"temperature": 0, "num_predict": 20, "num_ctx": 1024, "num_thread": 1}

    def create(file):
        command = [program, "create", file.stem, "-f", file.with_suffix(".Modelfile")]
        subprocess.run(command, env=env, check=True, capture_output=True)
        return lambda messages, **more: call(
            "/api/chat", model=file.stem, messages=messages, stream=False, options=options, **more
        )

    with server([program, "serve"], port, "/api/version", home / "log", env) as call:
        yield create


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "qwen3", "smollm2"])
def test_ollama_renders_what_transformers_does(ollama, tiny_model, tmp_path, name):
    from transformers import AutoTokenizer

    source = shutil.copytree(tiny_model, tmp_path / "source")
    shutil.copy(stock_template(name), source / "chat_template.jinja")
    chat, tokenizer = (
        ollama(export(source, tmp_path / f"{name}.gguf", format="gguf")),
        AutoTokenizer.from_pretrained(source),
    )
    for messages in CHAT[:1], CHAT, [{"role": "system", "content": AWKWARD}, *CHAT]:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected


@pytest.mark.slow
def test_ollama_gets_the_space_that_a_chat_starts_with(ollama, public_data, tmp_path):
    template = OWN_TEMPLATE.replace("{{ bos_token }}", "")
    source = tiny_llama2(tmp_path / "source", public_data, chat_template=template)
    chat = ollama(export(source, tmp_path / "spaced.gguf"))
    assert chat(CHAT[:1], _debug_render_only=True)["_debug_info"]["rendered_template"].startswith(" user:")
    assert chat(CHAT)["prompt_eval_count"] == len(open_saved(source).spec.chat.encode_prompt(CHAT)[0])


@pytest.mark.slow
def test_ollama_has_the_runs_system_prompt_and_stops(ollama, public_data, tmp_path):
    source = tiny_llama2(tmp_path / "source", public_data, add_prefix_space=False)
    system = AWKWARD.replace("{", "{{").replace("}", "}}")
    run = run_with_own_end_of_turn(tmp_path / "work", source, {"data.system": system})
    chat = ollama(export(run, tmp_path / "own.gguf", format="gguf"))
    messages = [{"role": "system", "content": AWKWARD}, {"role": "user", "content": QUESTION}]
    rendered = chat(messages[1:], _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert rendered == f"system: {AWKWARD}</s>user: {QUESTION}</s>assistant:"
    answer = chat(messages[1:])
    assert (answer["message"]["content"].strip(), answer["done_reason"]) == (ANSWER, "stop")
    assert answer["prompt_eval_count"] == len(open_saved(run).spec.chat.encode_prompt(messages)[0])
