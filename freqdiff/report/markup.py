"""The parts of an HTML page that needs no other file. Each escapes the text that it is given."""

import re
from base64 import b64encode
from collections.abc import Collection, Iterable, Sequence
from html import escape

STYLE = """
body {font: 15px/1.5 system-ui, sans-serif; max-width: 1040px; margin: 1.5em auto 3em; padding: 0 16px;
  background: white; color: #212529; overflow-wrap: anywhere}
h1 {font-size: clamp(1.2em, 4vw, 1.6em); line-height: 1.3; margin: 0.3em 0 0.7em}
h2 {font-size: 1.15em; margin: 1.8em 0 0.7em; padding-bottom: 0.2em; border-bottom: 1px solid #dee2e6}
p {margin: 0.6em 0}
small, figcaption, dt {font-size: 0.9em; color: #565e64}
dd {margin: 0.1em 0 0.7em}
pre {margin: 0; padding: 0.5em 0.8em; border-radius: 6px; background: #f1f3f5; white-space: pre-wrap;
  font: 13px/1.5 ui-monospace, monospace; -webkit-user-select: all; user-select: all}
aside {margin: 0.6em 0; padding: 0.4em 0.8em; border-left: 4px solid #e6a700; background: #fff9db}
figure {margin: 0 0 1em; max-width: 520px; break-inside: avoid}
img {display: block; max-width: 100%; margin-bottom: 0.4em}
.columns {display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr)); gap: 0 40px}
.columns > * {min-width: 0}
.table {overflow-x: auto; margin-bottom: 1em}
table {border-collapse: collapse; font-size: 0.9em; font-variant-numeric: tabular-nums; overflow-wrap: normal}
td, th {padding: 0.25em 0.7em; text-align: left; vertical-align: top; border-bottom: 1px solid #e9ecef}
th {vertical-align: bottom; border-bottom-color: #868e96}
.number {text-align: right}
td.number, span {white-space: nowrap}
.marked {background: #fff4e6; font-weight: 600}
@media (max-width: 480px) {td, th {padding: 0.25em 0.4em} table {font-size: 0.85em}}
"""
NUMBER = re.compile(r"[-+[]?\d[\d.e+-]*(?:,? |$)")  # also a band, or a mean with its error


def document(title: str, parts: Iterable[str], headline: str = "") -> str:
    """Return a whole page. It opens on its `headline`, under a small title, or else on the title."""
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta name="description" content="{escape(headline or title)}">',
        f"{tag('title', title)}<style>{STYLE}</style>",
    ]
    opening = [tag("small", title), f"<h1>{_breakable(headline)}</h1>"] if headline else [tag("h1", title)]
    return "\n".join(['<!doctype html>\n<html lang="en">', *head, *opening, *parts, "</html>\n"])


def tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def paragraph(text: str) -> str:
    return f"<p>{_prose(text)}</p>"


def picture(png: bytes, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/png;base64,{b64encode(png).decode()}">'


def figure(png: bytes, name: str, caption: str) -> str:
    return f"<figure>{picture(png, name)}<figcaption>{_prose(caption)}</figcaption></figure>"


def columns(*sides: Sequence[str]) -> str:
    """Set lists of parts side by side, or one under another on a narrow screen."""
    return "\n".join(['<div class="columns">', *(f"<div>{''.join(s)}</div>" for s in sides if s), "</div>"])


def to_copy(lines: Sequence[tuple[str, str]]) -> str:
    """Return labelled lines of code, each of which one click selects."""
    return "".join(
        ["<dl>", *(f"{tag('dt', label)}<dd>{tag('pre', code)}</dd>" for label, code in lines), "</dl>"]
    )


def table(header: Sequence[object], *body: Sequence[object], marked: Collection[int] = ()) -> str:
    """Return a table that scrolls sideways if it must. `marked` holds the places of rows to highlight."""
    numeric = [any(NUMBER.match(str(row[column])) for row in body) for column in range(len(header))]

    def cells(name: str, row: Sequence[object]) -> str:
        return "".join(
            _cell(name, str(text), is_number) for text, is_number in zip(row, numeric, strict=True)
        )

    rows = [
        ('<tr class="marked">' if place in marked else "<tr>") + cells("td", row) + "</tr>"
        for place, row in enumerate(body)
    ]
    return "\n".join(
        ['<div class="table"><table>', f"<tr>{cells('th', header)}</tr>", *rows, "</table></div>"]
    )


def _cell(name: str, text: str, is_number: bool) -> str:
    return (f'<{name} class="number">' if is_number else f"<{name}>") + f"{_breakable(text)}</{name}>"


def _prose(text: str) -> str:
    """Escape text, and keep its lines from breaking inside a percentage or a flag."""
    return re.sub(r"[-+]?\d[\d.]* %|(?<= )--\w+", r"<span>\g<0></span>", _breakable(text))


def _breakable(text: str) -> str:
    """Escape text, and let an operator in it, which has no spaces, break after its colon and commas."""
    return re.sub(r"(?<=[:,])(?=[a-z])", "<wbr>", escape(text))
