"""The manual's snippets run, and its links and the paths that it names lead somewhere."""

import re
from pathlib import Path

import pytest

from support import ROOT

MANUAL = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
FOLDERS = (
    "core",
    "callbacks",
    "loggers",
    "analysis",
    "adapters",
    "benchmarks",
    "examples",
    "tests",
)
#: The README's snippets are run from an installed copy, in test_install.py.
SNIPPETS = {
    page.stem: snippets
    for page in MANUAL
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
#: The files that a page's snippets take the reader to have.
FILES = {
    "profiling": {
        "nsys.csv": "Total Time (ns),Name\n3000,gemm\n",
        "ncu.csv": '"ID","Kernel Name","gpu__time_duration.sum",'
        '"sm__throughput.avg.pct_of_peak_sustained_elapsed",'
        '"dram__throughput.avg.pct_of_peak_sustained_elapsed"\n'
        '"","","ns","%","%"\n"0","gemm","3000","80","10"\n',
    }
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    # A heading that a page has twice would leave the link in doubt.
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


def test_each_relative_link_leads_to_a_file_and_a_heading():
    links = [(x, page) for page in PAGES for x in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links and [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_each_source_path_that_the_manual_names_exists():
    pattern = rf"`((?:{'|'.join(FOLDERS)}|\.ci)/[\w/.]*)`"
    named = {path for page in MANUAL for path in re.findall(pattern, prose(page))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_each_page_that_the_source_names_exists():
    files = [*ROOT.glob(".ci/*"), *(f for x in FOLDERS for f in (ROOT / x).rglob("*.py"))]
    pattern = r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?"
    named = [(x, file) for file in files for x in re.findall(pattern, file.read_text("utf-8"))]
    assert named and [x for x in named if not leads_somewhere(x[0], ROOT / "README.md")] == []


@pytest.mark.parametrize("adapter", ["lightning", "torch", "transformers", "jax"])
def test_each_framework_has_a_quick_start(adapter):
    line = f"from steptally.adapters.{adapter} import Tally"
    assert any(line in snippet for snippets in SNIPPETS.values() for snippet in snippets)


@pytest.mark.slow
@pytest.mark.parametrize("page", SNIPPETS)
def test_the_snippets_run_and_their_assertions_hold(page):
    for name, text in FILES.get(page, {}).items():
        Path(name).write_text(text)
    for snippet in SNIPPETS[page]:
        exec(snippet, {})
