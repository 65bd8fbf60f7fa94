"""Draws boxes and the arrows between them as SVG, from top to bottom."""

from __future__ import annotations

import itertools
import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distrag.display.markup import printable, text

_COLOURS = {
    "input": "#3b82f6",
    "kernels": "#16a34a",
    "fallback": "#f97316",
    "step": "#888888",
    "merge": "#a855f7",
    "result": "#888888",
}
LINE_LENGTH = 52
# In pixels. The font is monospaced, because SVG cannot fit a box to its text.
_FONT, _LETTER, _LINE, _PADDING, _ROW_GAP, _COLUMN_GAP = 12, 7.3, 17, 9, 28, 18


class Box(NamedTuple):
    """`parents` are the places of earlier boxes. `warnings` stand out below the other lines."""

    kind: str
    title: str
    lines: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    parents: tuple[int, ...] = ()


@dataclass(eq=False)
class _Position:
    """With no box, it keeps a lane free for arrows that pass through its row. `x` is its middle."""

    box: Box | None
    row: int
    parents: list[_Position] = field(default_factory=list)
    x: float = 0.0

    def __post_init__(self) -> None:
        self.lines = [printable(x) for x in (self.box.title, *self.box.lines, *self.box.warnings)] if self.box else []
        self.width = max(_width(_shortened(x)) for x in self.lines) * _LETTER + 2 * _PADDING if self.box else 0.0
        self.height = len(self.lines) * _LINE + _PADDING


def _width(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in line)


def _shortened(line: str) -> str:
    return line if len(line) <= LINE_LENGTH else f"{line[: LINE_LENGTH - 1]}…"


def _rows(boxes: Sequence[Box]) -> list[list[_Position]]:
    places: list[_Position] = []
    lanes: dict[tuple[_Position, int], _Position] = {}

    def reaching(start: _Position, row: int) -> _Position:
        end = start
        for passed in range(start.row + 1, row):
            end = lanes.setdefault((start, passed), _Position(None, passed, [end]))
        return end

    for box in boxes:
        row = max((places[k].row + 1 for k in box.parents), default=0)
        places.append(_Position(box, row, [reaching(places[k], row) for k in box.parents]))
    rows: list[list[_Position]] = [[] for _ in range(max(place.row for place in places) + 1)]
    for place in (*places, *lanes.values()):
        rows[place.row].append(place)
    return rows


def _arrange(row: list[_Position]) -> None:
    """Side by side, in the order of their parents, and centred under them."""
    wanted = {place: statistics.fmean([x.x for x in place.parents] or [0]) for place in row}
    edge = 0.0
    for place in sorted(row, key=wanted.__getitem__):
        place.x = edge + place.width / 2
        edge += place.width + _COLUMN_GAP
    shift = statistics.fmean(wanted.values()) - (edge - _COLUMN_GAP) / 2
    for place in row:
        place.x += shift


def _box(place: _Position, box: Box, top: float) -> str:
    colour, left = _COLOURS[box.kind], place.x - place.width / 2
    outline = ' stroke-dasharray="5 3"' if box.kind == "fallback" else ""
    parts = [
        f"<title>{text(chr(10).join(place.lines))}</title>",
        f'<rect x="{left:.0f}" y="{top}" width="{place.width:.0f}" height="{place.height}" '
        f'rx="{14 if box.kind == "result" else 5}" fill="{colour}" fill-opacity=".14" stroke="{colour}"{outline}/>',
    ]
    for k, line in enumerate(place.lines):
        y = top + _PADDING / 2 + k * _LINE
        if k > len(box.lines):
            parts.append(
                f'<rect x="{left + 4:.0f}" y="{y}" width="{place.width - 8:.0f}" height="{_LINE}" '
                f'fill="{_COLOURS["fallback"]}" fill-opacity=".3"/>'
            )
        weight = "" if k else ' font-weight="bold"'
        parts.append(f'<text x="{place.x:.0f}" y="{y + _FONT + 1}"{weight}>{text(_shortened(line))}</text>')
    return f'<g class="distrag-{box.kind}">{"".join(parts)}</g>'


def _arrows(place: _Position, tops: Sequence[int]) -> str:
    top, path = tops[place.row], ""
    for parent in place.parents:
        start = tops[parent.row] + (parent.height if parent.box else 0)
        bend, middle = top - _ROW_GAP, top - _ROW_GAP // 2
        path += (
            f"M{parent.x:.0f} {start}V{bend}C{parent.x:.0f} {middle} {place.x:.0f} {bend} {place.x:.0f} {top - 7}V{top}"
        )
    return path + ("m-4 -6l4 6l4 -6" if path and place.box else "")


def svg(boxes: Sequence[Box], description: str) -> str:
    rows = _rows(boxes)
    for row in rows:
        _arrange(row)
    places = list(itertools.chain(*rows))
    tops = [0, *itertools.accumulate(max(place.height for place in row) + _ROW_GAP for row in rows)]
    left = min(place.x - place.width / 2 for place in places) - 2
    width, height = max(place.x + place.width / 2 for place in places) + 2 - left, tops[-1] - _ROW_GAP + 4
    arrows = "".join(_arrows(place, tops) for place in places)
    return (
        f'<svg role="img" aria-label="{text(description)}" viewBox="{left:.0f} -2 {width:.0f} {height}" '
        f'style="width:{width:.0f}px;height:{height}px;max-width:none;white-space:pre" font-family="monospace" '
        f'font-size="{_FONT}" text-anchor="middle" fill="currentColor">'
        f'<path d="{arrows}" fill="none" stroke="currentColor" stroke-opacity=".55" stroke-width="1.2"/>'
        f"{''.join(_box(place, place.box, tops[place.row]) for place in places if place.box)}</svg>"
    )
