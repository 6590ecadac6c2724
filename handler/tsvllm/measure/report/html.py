"""A page as one HTML file that needs no network and runs no script. Its charts are inline SVG."""

import io
from importlib.util import find_spec
from itertools import cycle

from jinja2 import Environment, PackageLoader

from tsvllm.measure.report.page import Chart, Page

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933")
_LOG_SPAN = 30  # values further apart than this go on a logarithmic axis


def render_html(page: Page) -> str:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    draw = find_spec("matplotlib") and _draw
    return templates.get_template("page.html").render(page=page, colours=COLOURS, draw=draw)


def _draw(chart: Chart) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.7))
    axes = figure.add_axes((0.13, 0.14, 0.82, 0.8))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(alpha=0.3)
    for colour, points in zip(cycle(COLOURS), chart.series.values()):
        axes.plot([p[0] for p in points], [p[1] for p in points], "o-", color=colour, markersize=4)
        for x, y, label in points:
            axes.annotate(label, (x, y), (3, 4), textcoords="offset points", color=colour, size=8)
    if chart.choice:
        axes.plot(*chart.choice, "ko", markersize=14, fillstyle="none", label="chosen")
    if chart.x_target:
        axes.axvline(chart.x_target, color="#b3261e", ls="--", label=f"target {chart.x_target:g}")
        axes.legend()
    for name, (low, high) in zip("xy", axes.dataLim.get_points().T, strict=True):
        wide = low > 0 and high / low > _LOG_SPAN
        axes.set(**{f"{name}scale": "log"} if wide else {f"{name}lim": (0, high * 1.12 or 1)})
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):  # text stays text
        figure.savefig(svg, format="svg", metadata={"Creator": None, "Date": None})
    return svg.getvalue()[svg.getvalue().index("<svg") :]
