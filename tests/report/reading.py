"""Reading a report's files back, as its readers do."""

import re
from html import unescape


def texts(page, name):
    """The text of each element of this name."""
    found = re.findall(rf"<{name}(?: [^>]*)?>(.*?)</{name}>", page, re.S)
    return [unescape(re.sub("<[^>]*>", "", inner)) for inner in found]


def tables(page):
    """Each table as rows of cells, without its header."""
    found = re.findall("<table>(.*?)</table>", page, re.S)
    return [[texts(row, "td") for row in table.split("</tr>")[1:-1]] for table in found]


def captions(page):
    """Each figure's caption, by the figure's name."""
    return dict(zip(re.findall('<img alt="([^"]*)"', page), texts(page, "figcaption"), strict=True))


def assert_fits_a_journal(pdf):
    content = pdf.read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content, pdf.name
    width, height = map(float, re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+)", content).groups())
    assert width <= 3.25 * 72 and height <= 9 * 72, pdf.name
