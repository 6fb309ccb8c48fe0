"""The manual's pages, as a Markdown parser reads them."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass
class Block:
    language: str
    # From "```python file=train.py": the reader is told to save it.
    file: str | None
    text: str


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page):
    return [child for token in tokens(page) for child in token.children or []]


def blocks(page):
    for token in tokens(page):
        if token.type == "fence":
            language, _, file = token.info.partition(" file=")
            yield Block(language, file or None, token.content)


def commands(page):
    """All that may be a command: the lines of blocks, and code in the text."""
    yield from (token.content for token in inline(page) if token.type == "code_inline")
    for block in blocks(page):
        for line in block.text.splitlines():
            if block.language == "sh" or line.startswith("$ "):
                yield line.removeprefix("$ ").partition(" #")[0]


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in inline(page) if token.attrs]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[n + 1].content for n, one in enumerate(found) if one.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
