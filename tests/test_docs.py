import re
import runpy
from pathlib import Path

import pytest

import torchft
from torchft.config.keys import all_keys

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_config_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    assert capsys.readouterr().out == (ROOT / "docs/config.md").read_text()


def test_the_library_page_covers_every_public_name():
    page = (ROOT / "docs/library.md").read_text()
    assert [name for name in torchft.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    flags = set(re.findall(r"--([a-z]+\.[a-z_]+)", text)) - {"section.key"}
    assert flags - all_keys().keys() == set()
