"""Every relative link in the README and the manual leads to a file, and to a heading if it names one."""

import re

from tests.support import needs


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_resolves():
    pages = [needs.ROOT / "README.md", *sorted(needs.ROOT.glob("docs/*.md"))]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []
