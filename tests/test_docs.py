"""The manual's links, and its coverage of the commands and the public API."""

import inspect
import re

import pytest
from manual import DOCS, ROOT, list_anchors, list_links

import trailvec
from trailvec.cli import main

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FUNCTIONS = [getattr(trailvec, name) for name in trailvec.__all__ if name.islower()]
METHODS = [
    member
    for name, member in inspect.getmembers(trailvec.Model, inspect.isroutine)
    if callable(member) and not name.startswith("_")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    relative_links = [link for link in list_links(page) if "://" not in link]
    for link in relative_links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_every_page_is_linked():
    targets = {
        (page.parent / link.partition("#")[0]).resolve() for page in PAGES for link in list_links(page)
    }
    assert [page.name for page in PAGES[1:] if page.resolve() not in targets] == []


def test_reference_names_every_command_and_function(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    (\w[\w-]*)", capsys.readouterr().out, re.MULTILINE)
    assert "train" in commands
    reference = (DOCS / "reference.md").read_text()
    names = [f"`{command}`" for command in commands] + [f"`{function.__name__}(" for function in FUNCTIONS]
    assert [name for name in names if name not in reference] == []


@pytest.mark.parametrize("function", [*FUNCTIONS, *METHODS], ids=lambda function: function.__name__)
def test_docstring_documents_every_parameter(function):
    documented_words = re.findall(r"\w+", function.__doc__.partition("Args:")[2])
    parameters = inspect.signature(function).parameters
    assert [name for name in parameters if name not in ("self", *documented_words)] == []


def test_the_architecture_page_names_only_existing_modules():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|sql))`", (DOCS / "architecture.md").read_text())
    assert len(paths) > 20
    roots = ROOT, ROOT / "src" / "trailvec"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
