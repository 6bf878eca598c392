"""The manual: its examples run, its links lead somewhere, and it lists every public name."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import pinlane
import pinlane.integrations
from pinlane.cli.main import main
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: [^\n]*-->\s*)?^```python\n(.*?)^```", re.M | re.S)
MODULES = ["pinlane", "pinlane.hooks", "pinlane.testing", "pinlane.vision"]
MODULES += [f"pinlane.compute.{name}" for name in ("fake", "precision", "sparse", "tunable")]
INTEGRATIONS = [f"pinlane.integrations.{name}" for name in pinlane.integrations.__all__]


def examples(page):
    return "\n".join(code for skipped, code in EXAMPLE.findall(page.read_text()) if not skipped)


def reference():
    """The dotted names whose docstrings the reference shows."""
    text = "".join(page.read_text() for page in PAGES if page.name.startswith("api"))
    return re.findall(r"^::: (\S+)", text, re.M)


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page):
    assert "Traceback" not in run_python(examples(page), timeout=280).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "module", MODULES + [pytest.param(name, marks=pytest.mark.full) for name in INTEGRATIONS]
)
def test_the_reference_has_exactly_the_public_names(module):
    imported = importlib.import_module(module)
    listed = [name for at, _, name in (n.rpartition(".") for n in reference()) if at == module]
    assert sorted(listed) == sorted(imported.__all__)
    assert [name for name in listed if not getattr(imported, name).__doc__] == []


def test_the_reference_has_no_private_module():
    assert {name.rpartition(".")[0] for name in reference()} == {*MODULES, *INTEGRATIONS}


def test_the_command_prints_the_version():
    assert CliRunner().invoke(main, ["--version"]).output.split()[-1] == pinlane.__version__


@pytest.mark.full
def test_the_site_can_be_searched_from_files_with_no_network(tmp_path):
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    pages = "".join(page.read_text() for page in tmp_path.glob("*.html"))
    assert [name for name in reference() if f'id="{name}"' not in pages] == []
    assert re.findall(r'<(?:script|link|img)[^>]*"(?:https?:)?//[^>]*>', pages) == []

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1400,900")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get((tmp_path / "index.html").as_uri())
        browser.find_element("css selector", ".md-search__input").send_keys("set_memory_limit")
        result = '.md-search-result a[href$="#pinlane.set_memory_limit"]'
        WebDriverWait(browser, 60).until(lambda _: browser.find_elements("css selector", result))
        assert browser.get_log("browser") == []
        events = [json.loads(each["message"])["message"] for each in browser.get_log("performance")]
    urls = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert any(url.endswith("search_index.js") for url in urls)
    assert [url for url in urls if url.startswith("http")] == []
