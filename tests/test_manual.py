"""The manual holds together: its links lead somewhere, and its picture shows its figures."""

import re

import pytest

from benchmarks import chart
from tests.lab.tools import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = [README, CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links_in(page):
    """Yield the file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in links_in(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), f"{file.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links_in(README)} == {README}


def test_the_picture_has_the_figures_of_the_readme():
    assert chart.PICTURE.read_text() == chart.draw(README.read_text()), "run python -m benchmarks.chart"
