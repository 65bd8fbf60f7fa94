"""HTML that suits any notebook theme: text keeps the page's colour, and every other colour is translucent."""

from __future__ import annotations

import html
from collections.abc import Sequence

_SHOWN_ROWS = 8
_STYLE = """
.distrag {line-height: 1.4; max-width: 100%; min-width: 0}
div.distrag p, div.distrag details {margin: .5em 0}
div.distrag summary {cursor: pointer; display: list-item}
div.distrag .distrag-scroll {overflow: auto; max-height: 60em; max-width: 100%; scrollbar-color: #888 transparent}
div.distrag pre.distrag-scroll {margin: .4em 0; padding: .6em; white-space: pre; color: inherit; background: #8882}
div.distrag code {color: inherit; background: #8882; padding: 0 .3em; border-radius: 3px}
div.distrag table {border-collapse: collapse; table-layout: auto; margin: .3em 0; color: inherit}
div.distrag table tbody tr:nth-child(n) {background: none}
div.distrag th, div.distrag td {padding: .2em .6em; border-bottom: 1px solid #8884; vertical-align: top;
  max-width: none; text-align: left !important; white-space: pre-wrap; overflow-wrap: break-word}
div.distrag .distrag-number {text-align: right !important; white-space: nowrap; font-variant-numeric: tabular-nums}
div.distrag .distrag-share {display: inline-block; height: .8em; border-radius: 2px; background: #3b82f6b0}
"""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(words: str) -> str:
    """Control characters, and the stray bytes of a file's name, are spelled out."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in words)


def text(words: str) -> str:
    return "\n".join(html.escape(printable(line)) for line in words.split("\n"))


def code(words: str) -> str:
    return f"<code>{html.escape(printable(words))}</code>"


def heading(words: str) -> str:
    return f"<p><b>{text(words)}</b></p>"


def paragraph(words: str) -> str:
    return f"<p>{text(words)}</p>"


def share(part: float, whole: float) -> str:
    fraction = part / whole if whole else 0.0
    return f'<span class="distrag-share" style="width:{10 * fraction:.2f}em"></span> {fraction:.0%}'


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{text(summary)}</summary>{content}</details>"


def scrolling(content: str) -> str:
    return f'<div class="distrag-scroll">{content}</div>'


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """The cells are HTML. All rows but the first few are folded away."""

    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="distrag-number"' * (k in numeric) for k in range(len(cells))]
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in zip(kinds, cells, strict=True))}</tr>"

    def part(some: Sequence[Sequence[str]]) -> str:
        body = "".join(row("td", cells) for cells in some)
        return scrolling(f"<table><thead>{row('th', list(map(text, titles)))}</thead><tbody>{body}</tbody></table>")

    rest = rows[_SHOWN_ROWS:]
    return part(rows[:_SHOWN_ROWS]) + (folded(f"{len(rest):,} more", part(rest)) if rest else "")


def document(*parts: str) -> str:
    # Without the last two classes, Jupyter would typeset what stands between two dollar signs.
    return f'<div class="distrag tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>{"".join(parts)}</div>'
