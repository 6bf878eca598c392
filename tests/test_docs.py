"""Every Python example in the manual runs, and every link in it leads somewhere."""

import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: [^\n]*-->\s*)?^```python\n(.*?)^```", re.M | re.S)


def examples(page):
    return "\n".join(code for skipped, code in EXAMPLE.findall(page.read_text()) if not skipped)


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page):
    assert "Traceback" not in run_python(examples(page), timeout=280).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
