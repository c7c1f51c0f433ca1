"""Views for notebooks. All text is escaped here, and the colours suit light and dark themes."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_BOX = "white-space:pre-wrap;font-family:monospace;line-height:1.7;text-align:left;max-width:60em"
_CELL = "text-align:left;padding-right:1em"
_ASIDE = "font-size:75%;opacity:.65"
_KINDS = {
    "accepted": ("background:#009e7345", "accepted draft"),
    "corrected": ("background:#e69f0070", "the target's correction"),
    "own": ("background:#5688e950", "the target's own token"),
    "rejected": (f"{_ASIDE};color:#d5402a;text-decoration:line-through", "verified, and rejected"),
    "unverified": (f"{_ASIDE};text-decoration:underline dotted", "drafted, but left unverified"),
}
EMITTED = ("accepted", "corrected", "own")


def text(body: str) -> str:
    return f'<div style="{_BOX}">{_safe(body)}</div>'


def folded(title: str, body: str) -> str:
    return f'<details style="opacity:.7"><summary>{_safe(title)}</summary>{text(body)}</details>'


def caption(body: str) -> str:
    return f'<div style="opacity:.7;margin-top:.5em">{_safe(body)}</div>'


def tokens(records: Sequence[Mapping[str, Any]]) -> str:
    """Draws the answer, and below it the same with the drafts that are not in it."""

    def view(kinds: Sequence[str]) -> str:
        legend = " &nbsp; ".join(f'<span style="{_KINDS[kind][0]}">{_KINDS[kind][1]}</span>' for kind in kinds)
        spans = "".join(_token(record) for record in records if record["kind"] in kinds)
        return f'<div style="margin:.5em 0">{legend}</div><div style="{_BOX}">{spans}</div>'

    rest = (
        f'<details open style="margin-top:1em"><summary>With the other drafts</summary>{view(list(_KINDS))}</details>'
    )
    return view(EMITTED) + rest


def table(rows: Mapping[str, str]) -> str:
    cells = (
        f'<tr><th style="{_CELL}">{_safe(name)}</th><td style="{_CELL}">{_safe(value)}</td></tr>'
        for name, value in rows.items()
    )
    return f"<table>{''.join(cells)}</table>"


def _token(record: Mapping[str, Any]) -> str:
    style, title = _KINDS[record["kind"]]
    shown = record["text"] if record["kind"] in EMITTED else record["text"].replace("\n", "↵")
    survival = "" if record["survival"] is None else f", survival {record['survival']:.2f}"
    return f'<span style="{style}" title="{_safe(title + survival)}">{_safe(shown)}</span>'


def _safe(body: str) -> str:
    """Notebooks would also typeset whatever stands between two dollar signs in one text node."""
    return escape(body).replace("$", "<span>$</span>")
