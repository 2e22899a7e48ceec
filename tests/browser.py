"""Chromium at a laptop's size, and what a user does in MLflow's UI. As a program, it copies from a link."""

import shutil
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

SCREEN = {"width": 1440, "height": 900}
MILLISECONDS = 30_000
# The browser can resolve no name, so it reaches nothing but the server.
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Whether the element's two corners are on the screen, and neither cut off nor covered by anything.
IS_IN_VIEW = """element => {
    const lines = [...element.getClientRects()], [first, last] = [lines[0], lines.at(-1)];
    const corners = [[first.left + 3, first.top + 3], [last.right - 3, last.bottom - 3]];
    return corners.every(corner => element.contains(document.elementFromPoint(...corner)));
}"""

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=MILLISECONDS)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


def new_page(browser, link):
    """The link, in a browser that has never seen MLflow."""
    context = browser.new_context(viewport=SCREEN, permissions=["clipboard-read"])
    context.set_default_timeout(MILLISECONDS)
    (page := context.new_page()).goto(link)
    return page


def follow(page, title):
    """Click a link of a description, and return the tab that it opens."""
    with page.context.expect_page() as opened:
        page.locator("p").get_by_role("link", name=title, exact=True).click()
    page.close()
    return opened.value


def in_view(locator):
    expect(locator).to_be_visible()
    locator.page.wait_for_function(IS_IN_VIEW, arg=locator.element_handle())
    return locator


def loading_line(page):
    return page.locator("code", has_text="load_operator")


def copied(page, clicks=1):
    """Click the text that loads the operator, press Ctrl-C, and return what the clipboard holds."""
    in_view(loading_line(page)).click(click_count=clicks)
    page.keyboard.press("Control+C")
    return page.evaluate("navigator.clipboard.readText()")


def cells(page, column):
    return page.locator(f'.ag-cell[col-id="{column}"]')


def column(page, name):
    """The texts of a column of the runs table, from the top down."""
    expect(cells(page, name).first).to_be_visible()
    placed = cells(page, name).evaluate_all(
        "cells => cells.map(cell => [cell.getBoundingClientRect().top, cell.innerText.trim()])"
    )
    return [text for _, text in sorted(placed)]


if __name__ == "__main__":
    with chromium() as browser:
        print(copied(new_page(browser, sys.argv[1])))
