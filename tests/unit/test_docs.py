"""Every link in the docs, and every mention of a page in the code, leads somewhere."""

import re

import pytest

from servers import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted((ROOT / "examples").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """The anchors that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page_of_the_manual():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(ROOT / "README.md"))


def test_the_code_names_only_pages_that_exist():
    folders = ("benchmarks", "examples", "handler", "scripts", "tests")
    files = [*ROOT.iterdir(), *(file for name in folders for file in (ROOT / name).rglob("*"))]
    sources = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    named = {
        name for file in sources for name in re.findall(rb"docs/[\w-]+\.md", file.read_bytes())
    }
    assert named and [name for name in named if not (ROOT / name.decode()).exists()] == []


def test_the_architecture_page_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+\.(?:py|java|yaml))`", prose(ROOT / "docs" / "architecture.md"))
    files = [str(file) for folder in ("handler", "tests") for file in (ROOT / folder).rglob("*")]
    missing = [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
    assert named and missing == []
