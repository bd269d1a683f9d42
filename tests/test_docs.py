"""The manual's links, paths and configs are real."""

import json
import re
from pathlib import Path

import pytest

from dflash_plugin.options.schema import check_options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = r"\b(?:tests|benchmarks|dflash_plugin|kernels|recipes)/[\w./-]+\w"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def options_in(page):
    found = re.findall(r'"speculator_options": (\{[^{}]*\})', page.read_text())
    return [json.loads(options) for options in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert links
    for name, anchor in links:
        linked = page.parent / name if name else page
        assert linked.exists() and (not anchor or anchor in anchors_of(linked)), (name, anchor)
    assert not [path for path in re.findall(PATH, page.read_text()) if not (ROOT / path).exists()]
    for options in options_in(page):
        check_options(options)


def test_the_readmes_serve_line_turns_everything_on():
    assert options_in(ROOT / "README.md")[0] == {"preset": "full"}
