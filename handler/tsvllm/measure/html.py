"""A page as one HTML file that needs no network and runs no script."""

from html import escape
from itertools import groupby

from tsvllm.measure.page import Chart, Page, Table
from tsvllm.measure.svg import COLOURS, render_svg

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .1em } h2 { font-size: 1.05em; margin: 1.8em 0 .4em }
.about { color: #5b6472; margin-top: 0; overflow-wrap: anywhere }
.findings, .warnings { padding: .7em 1em .7em 2em; border-radius: 6px; overflow-wrap: anywhere }
.findings { background: #edf4fb } .warnings { background: #fdf1de }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: 14px }
th, td { padding: .25em .7em; border-bottom: 1px solid #e0e4ea; text-align: right }
th { vertical-align: bottom } td { font-variant-numeric: tabular-nums } .text { text-align: left }
td:nth-child(-n+2) { white-space: nowrap }
.charts { display: grid; gap: 0 2em;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)) }
figure { margin: 0 } svg { width: 100%; font-size: 12px }
figcaption span { display: inline-block; margin-right: 1.2em; font-size: 13px }
"""


def render_html(page: Page) -> str:
    parts = [f"<h1>{escape(page.title)}</h1>", f'<p class="about">{escape(page.about)}</p>']
    for kind, notes in (("findings", page.findings), ("warnings", page.warnings)):
        if notes:
            items = "".join(f"<li>{escape(note)}</li>" for note in notes)
            parts.append(f'<ul class="{kind}">{items}</ul>')
    for is_chart, blocks in groupby(page.blocks, lambda block: isinstance(block, Chart)):
        inner = "\n".join(_chart(x) if isinstance(x, Chart) else _table(x) for x in blocks)
        parts.append(f'<div class="charts">{inner}</div>' if is_chart else inner)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(page.title)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    classes = [' class="text"' * table.is_text(column) for column in range(len(table.header))]
    rows = [
        "".join(f"<{tag}{kind}>{escape(x)}</{tag}>" for kind, x in zip(classes, row, strict=True))
        for tag, row in [("th", list(table.header)), *(("td", row) for row in table.cells())]
    ]
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{body}</table></div>'


def _chart(chart: Chart) -> str:
    if not any(chart.series.values()):
        return ""
    legend = "".join(
        f'<span><b style="color:{COLOURS[n % len(COLOURS)]}">&#9679;</b> {escape(name)}</span>'
        for n, name in enumerate(chart.series)
    )
    title = f"<h2>{escape(chart.title)}</h2>"
    return f"<figure>{title}{render_svg(chart)}<figcaption>{legend}</figcaption></figure>"
