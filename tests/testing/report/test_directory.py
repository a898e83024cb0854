"""The report's files, as a reader gets them."""

import dataclasses
import pickle
import re

import pytest

from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.report import finish_report, save_trace, start_report
from hyper_parallel.testing.source import Site
from tests.testing.browser import assert_readable_offline_and_under_jenkins, needs_chromium
from tests.testing.report.helpers import call, deadlocked, trace


def publish(directory, *traces):
    """The index, and the names of the pages in its order."""
    start_report(directory)
    for each in traces:
        save_trace(directory, pickle.loads(pickle.dumps(each)))
    index = finish_report(directory).read_text(encoding="utf-8")
    return index, re.findall(r'<a href="(.*?)"', index)


def read(directory, page):
    return (directory / page).read_text(encoding="utf-8")


def test_the_index_leads_with_failures_and_links_to_each_page(tmp_path):
    expected = dataclasses.replace(deadlocked(), nodeid="c", outcome="passed", message="")
    skipped = trace([], "b", "skipped", message="needs 8 devices")
    index, pages = publish(tmp_path, trace([[], []], "a"), skipped, expected, deadlocked())
    assert re.findall(r"\d \w+(?=</span>)", index) == ["1 failed", "2 passed", "1 skipped"]
    failed, caught, silent, unrun = (read(tmp_path, page) for page in pages)
    for page in (failed, caught):
        assert page.count("4 ranks can never continue") == 1
        assert page.count('class="mark"') == 4
    assert "No communication" in silent and "needs 8 devices" in unrun


def test_the_index_names_a_divergence_and_no_other_exception(tmp_path):
    traces = (trace([[]], kind[0], "failed", kind=kind) for kind in ("divergence", "error"))
    index, _ = publish(tmp_path, *traces)
    assert re.findall(r'"fault">(.*)', index) == ["divergence", ""]


def test_names_and_messages_stay_text(tmp_path):
    text = '<script>"&\udcff\u202e\0{{ 6 * 7 }}'
    site = Site(text, 1, text)
    finding = Finding("race", text, [Evidence(0, text, site)])
    calls = [[call("send", 4, site=site, dtype=text, peer=1)], []]
    message = f"\x1b[31m{text}\x1b[0m"
    index, [page] = publish(
        tmp_path, trace(calls, f"../{text}" * 40, message=message, finding=finding)
    )
    for html in (index, read(tmp_path, page)):
        assert "<script" not in html and "\x1b" not in html
        assert "&lt;script&gt;&#34;&amp;\\udcff\\u202e\\x00{{ 6 * 7 }}" in html


def test_a_new_report_removes_only_the_old_one(tmp_path):
    others = {"notes.html", "ranks-1.json"}
    for name in others:
        (tmp_path / name).write_text("mine")
    publish(tmp_path, deadlocked())
    index, pages = publish(tmp_path)
    assert not pages and "No test ran" in index
    assert {path.name for path in tmp_path.iterdir()} == {*others, "index.html", "ranks-report.css"}


def test_someone_elses_index_is_not_overwritten(tmp_path):
    (tmp_path / "index.html").write_text("my site")
    with pytest.raises(FileExistsError, match="another directory"):
        start_report(tmp_path)
    assert read(tmp_path, "index.html") == "my site"


def test_a_large_trace_makes_a_small_page(tmp_path):
    _, [page] = publish(tmp_path, deadlocked(size=64, steps=160))
    html = read(tmp_path, page)
    assert "10,304 calls" in html and len(html) < 500_000
    assert html.count('class="mark"') == 2 * 64  # in the whole run, and in the close-up


@needs_chromium
def test_in_a_browser(tmp_path):
    large = dataclasses.replace(deadlocked(size=64, steps=160), nodeid="large")
    _, pages = publish(tmp_path, deadlocked(), large)
    assert_readable_offline_and_under_jenkins(tmp_path, "index.html", *pages)
