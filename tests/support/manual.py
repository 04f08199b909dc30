"""Parsing of the manual's Markdown pages."""

import re
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def parse_markdown(page):
    """Return the block-level tokens of the Markdown file `page`."""
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def list_code_blocks(page):
    """Return (words of the info string, content) for each fenced code block."""
    return [(token.info.split(), token.content) for token in parse_markdown(page) if token.type == "fence"]


def list_links(page):
    """Return the target of each link and image."""
    inline_tokens = [child for token in parse_markdown(page) for child in token.children or []]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens]
    return [target for target in targets if target]


def list_anchors(page):
    """Return the set of anchors that GitHub generates for the headings."""
    token_pairs = pairwise(parse_markdown(page))
    titles = [token.content for previous, token in token_pairs if previous.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
