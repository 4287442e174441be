"""Opens a report in headless Chromium. The test of each kind of report calls `assert_displays_well`."""

import os
import shutil
from contextlib import contextmanager

import pytest
from figure_labels import collisions
from playwright.sync_api import sync_playwright

from headwise.experiments.report.style import REPORT_STYLE, drawing

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_CUT_TABLES = """[...document.querySelectorAll(".scroll > table:not(#attention-pattern)")]
    .filter(table => table.offsetWidth > table.parentElement.clientWidth)
    .map(table => table.tHead.innerText)"""


@contextmanager
def opened(result):
    """Gives the page of a result's report. It must make no request, and write nothing to the console."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the path")
    address, complaints, requests = (result.folder / "report.html").resolve().as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_QUIET).new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def assert_displays_well(result):
    """No labels collide, the page never scrolls sideways, nor a table on a desktop; the finding is first."""
    with drawing(REPORT_STYLE):
        assert {name: found for name, figure in result.draw().items() if (found := collisions(figure))} == {}
    with opened(result) as page:
        for width in (360, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_CUT_TABLES) == []
        assert page.evaluate(
            "document.images.length > 0 && [...document.images].every(each => each.naturalWidth > 0)"
        )
        assert " ".join(page.inner_text("body").split()).startswith(" ".join(result.finding.split()))
