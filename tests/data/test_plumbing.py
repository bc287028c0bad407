"""Processes, decoding and the template's sandbox are left to libraries."""

import ast
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment

import torchft
from torchft.tokenizer.chat_template import ChatTemplate


def test_a_template_runs_under_jinjas_own_security_checks():
    sandbox = ChatTemplate("", {}, None)._template.environment
    assert type(sandbox) is ImmutableSandboxedEnvironment
    assert not vars(sandbox).keys() & {"getattr", "getitem", "call", "is_safe_attribute", "is_safe_callable"}


def test_reading_data_needs_no_process_or_decoder_of_our_own():
    files = (Path(torchft.__file__).parent / "data").glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    bases = {ast.unparse(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases}
    assert "loky" in imported and not imported & {"subprocess", "multiprocessing", "codecs"}
    assert "NamedTuple" in bases and not [base for base in bases if "TextIO" in base]
