"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools import write_api

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
LIST_CALLS = """
import sys
from nbgrad import Tensor

a, b, calls = Tensor([[1.0, 2.0, 3.0]] * 4), Tensor([[1.0] * 8] * 3), []
sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
(a @ b).realize()
sys.setprofile(None)
print(*(f"{code.co_name} {code.co_filename}" for code in calls if "nbgrad" in code.co_filename), sep="\\n")
"""


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if ">>> " in text_of(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in text_of(PAGES[0])] == []


def test_the_api_page_is_current():
    """`make docs` writes it again."""
    assert text_of(write_api.PAGE) == write_api.page()


def test_the_guided_reading_names_what_runs_in_the_order_that_it_runs(tmp_path, monkeypatch):
    links = re.findall(r"\[`(\w+)`\]\(\.\./(nbgrad/\S+?\.py)\)", text_of(ROOT / "docs/reading.md"))
    for name, path in links:
        assert re.search(rf"^ *(def|class) {name}\b", text_of(ROOT / path), re.MULTILINE), f"{path} has no {name}"
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    called = subprocess.check_output([sys.executable, "-c", LIST_CALLS], cwd=ROOT, text=True).splitlines()
    functions = [f"{name} {ROOT / path}" for name, path in dict.fromkeys(links) if not name[0].isupper()]
    remaining = iter(called)
    assert len(functions) > 30 and [function for function in functions if function not in remaining] == []
