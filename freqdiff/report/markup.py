"""The pieces of a self-contained page. All text is escaped."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

STYLE = """body {font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 1em auto; padding: 0 1em;
background: white; color: #222} img {max-width: 100%} td, th {padding: 0 1.5em 0 0; text-align: left}"""


def tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def picture(png: bytes, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/png;base64,{b64encode(png).decode()}">'


def table(header: Sequence[object], *body: Sequence[object]) -> str:
    rows = [[tag("th", cell) for cell in header], *([tag("td", cell) for cell in row] for row in body)]
    return "\n".join(["<table>", *(f"<tr>{''.join(row)}</tr>" for row in rows), "</table>"])


def document(title: str, parts: Iterable[str]) -> str:
    head = f'<meta charset="utf-8">{tag("title", title)}<style>{STYLE}</style>'
    return "\n".join([f'<!doctype html>\n<html lang="en">{head}', tag("h1", title), *parts, "</html>\n"])
