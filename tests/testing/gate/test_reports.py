"""What the gate writes."""

import re
from xml.etree import ElementTree

import pytest

from tests.testing.browser import assert_readable_offline_and_under_jenkins, needs_chromium
from tests.testing.gate.helpers import THREE_OF_FOUR

NAME = "pkg/<b>|`x`.py"


@pytest.fixture
def reports(project):
    project.write(NAME, "a = 1\n" * 9 + 'if not a:\n    b = "<script>"\n')
    project.write("pkg/other.py", THREE_OF_FOUR)
    for rank in (0, 1, 3):
        project.measure(NAME, data_suffix=True, context=f"rank {rank}")
    assert project.gate().code == 1
    return project.root / "coverage_reports"


def test_html_has_a_row_for_each_file_and_the_source_with_its_ranks(reports):
    page = (reports / "diff-cover.html").read_text(encoding="utf-8")
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    assert "pkg/&lt;b&gt;|`x`.py 90.9% 11 pkg/other.py 0% 1-4" in text
    assert "10 if not a: ranks 0-1, 3 11 b = &#34;&lt;script&gt;&#34; never ran" in text


def test_markdown_shows_the_source_around_missing_lines(reports):
    page = (reports / "diff-cover.md").read_text(encoding="utf-8")
    assert "| `` pkg/<b>\\|`x`.py `` | 90.9% | 11 |" in page
    assert "```text\n     8  a = 1\n     9  a = 1\n    10  if not a:\n!   11  " in page


def test_the_whole_source_is_reported_with_contexts(reports):
    classes = ElementTree.parse(reports / "coverage.xml").iter("class")
    rates = {node.get("filename"): float(node.get("line-rate")) for node in classes}
    assert rates == {"pkg/__init__.py": 1, "pkg/old.py": 0, "pkg/other.py": 0, NAME: 0.9091}
    assert any(b"rank 3" in page.read_bytes() for page in reports.glob("html/*.html"))


@needs_chromium
def test_in_a_browser(reports):
    assert_readable_offline_and_under_jenkins(reports, "diff-cover.html")
