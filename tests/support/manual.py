"""Reads README.md and docs/: their snippets, headings and links. test_docs.py has the rules."""

import functools
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# For maintainers, beside the code.
NOTES = [
    ROOT / "CONTRIBUTING.md",
    *(page for top in ("aiocoll", "transports", "tests") for page in (ROOT / top).rglob("*.md")),
]
_MARKER = re.compile(r"<!-- test:(?P<options>[^\n]*?)(?:\n(?P<preamble>.*?))?\s*-->\s*", re.S)


@dataclass
class Block:
    page: Path
    line: int
    language: str  # Empty for a block that is indented, or whose fence names none.
    text: str
    options: dict[str, str]  # One without a value maps to "".
    preamble: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@functools.cache
def blocks(page):
    found, marker = [], None
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            words = shlex.split(marker["options"]) if marker else []
            options = {word.partition("=")[0]: word.partition("=")[2] for word in words}
            preamble = textwrap.dedent(marker["preamble"] or "") if marker else ""
            line, language = token.map[0] + 1, token.info.strip()
            found.append(Block(page, line, language, token.content, options, preamble))
        else:
            assert not marker, f"{page.name}: no code block follows {marker[0]}"
        marker = _MARKER.fullmatch(token.content) if token.type == "html_block" else None
    return found


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """Those that GitHub gives the headings."""
    tokens = _tokens(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    titles = ("".join(child.content for child in heading.children) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
