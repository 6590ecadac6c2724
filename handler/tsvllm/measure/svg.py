"""Draws a chart as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

from tsvllm.measure.page import Chart, cell

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933")
_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 536, 22, 274
_LOG_SPAN = 30  # values further apart than this go on a logarithmic axis


class _Axis:
    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        low, high = min(values), max(values) or 1
        self.log = low > 0 and high / low > _LOG_SPAN
        self._start, self._end = start, end
        exponent = math.floor(math.log10(low if self.log else high / 5))
        steps = [m * 10.0**e for e in range(exponent, exponent + 14) for m in (1, 2, 5)]
        if self.log:
            if high / low > 500:
                steps = steps[::3]
            first = max(step for step in steps if step <= low * 1.000001)
            last = next((step for step in steps if step >= high), high)
            self.ticks = [step for step in steps if first <= step < last] + [last]
        else:
            step = next(step for step in steps if step * 6 >= high)
            self.ticks = [n * step for n in range(math.ceil(high / step) + 1)]

    def at(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(
            self._start + (scale(value) - low) / (high - low) * (self._end - self._start), 1
        )

    def title(self, label: str) -> str:
        return label + " (log scale)" * self.log


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(text)}</text>'


def _tick(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


def render_svg(chart: Chart) -> str:
    points = [point for series in chart.series.values() for point in series]
    points += [chart.choice] if chart.choice else []
    target = [chart.x_target] if chart.x_target else []
    xs = _Axis([p[0] for p in points] + target, _LEFT, _RIGHT)
    ys = _Axis([p[1] for p in points], _BOTTOM, _TOP)
    parts = _frame(chart, xs, ys)
    for number, (name, series) in enumerate(chart.series.items()):
        colour = COLOURS[number % len(COLOURS)]
        path = " ".join(f"{xs.at(x)},{ys.at(y)}" for x, y, _ in series)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>'
        )
        for x, y, label in series:
            tip = f"<title>{escape(f'{name}; {label}: {cell(x)}, {cell(y)}')}</title>"
            place = f'cx="{xs.at(x)}" cy="{ys.at(y)}"'
            parts.append(f'<circle {place} r="3.5" fill="{colour}">{tip}</circle>')
    if chart.choice:
        x, y = xs.at(chart.choice[0]), ys.at(chart.choice[1])
        parts.append(
            f'<circle cx="{x}" cy="{y}" r="9" fill="none" stroke="#111" stroke-width="2"/>'
        )
        anchor, side = ("end", -13) if x > _WIDTH / 2 else ("start", 13)
        parts.append(_text(x + side, y - 6, chart.choice[2], anchor, 'font-weight="bold"'))
    head = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.title)}">'
    return head + "".join(parts) + "</svg>"


def _frame(chart: Chart, xs: _Axis, ys: _Axis) -> list[str]:
    parts = []
    if chart.x_target:
        x = xs.at(chart.x_target)
        parts += [
            f'<path d="M{x} {_TOP}H{_RIGHT}V{_BOTTOM}H{x}z" fill="#fbeceb"/>',
            f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="#b3261e" stroke-dasharray="5 4"/>',
            _text(x, _TOP - 7, f"target {chart.x_target:g}", "end", 'fill="#b3261e"'),
        ]
    for tick in xs.ticks:
        parts.append(f'<path d="M{xs.at(tick)} {_TOP}V{_BOTTOM}" stroke="#0001"/>')
        parts.append(_text(xs.at(tick), _BOTTOM + 17, _tick(tick)))
    for tick in ys.ticks:
        parts.append(f'<path d="M{_LEFT} {ys.at(tick)}H{_RIGHT}" stroke="#0001"/>')
        parts.append(_text(_LEFT - 7, ys.at(tick) + 4, _tick(tick), "end"))
    upright = 'transform="rotate(-90)"'
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, xs.title(chart.x_label)))
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 12, ys.title(chart.y_label), more=upright))
    return parts
