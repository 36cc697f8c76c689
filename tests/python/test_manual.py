"""The manual's links, and the pages that the code names, lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert len(PAGES) > 10 and not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme]


def test_the_code_names_pages_that_exist():
    sources = [
        file for folder in ("src", "include", "bench", "examples") for file in (ROOT / folder).rglob("*.*")
    ]
    texts = [
        file.read_text() for file in sources if file.suffix in (".c", ".h", ".cu", ".cuh", ".py", ".service")
    ]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.(?:md|svg)", text)}
    assert named and not [name for name in named if not (ROOT / name).exists()]
