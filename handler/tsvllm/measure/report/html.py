"""A page as one HTML file that needs no network and runs no script."""

from importlib.util import find_spec

from jinja2 import Environment, PackageLoader

from tsvllm.measure.report.chart import COLOURS, draw
from tsvllm.measure.report.page import Page


def render_html(page: Page) -> str:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    can_draw = find_spec("matplotlib") is not None
    return templates.get_template("page.html").render(
        page=page, colours=COLOURS, draw=can_draw and draw
    )
