"""Plots speedup against M as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from statistics import geometric_mean

from jitgemm.bench.results import Measurement
from jitgemm.problem.shapes import Shape

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 700, 50, 330
_COLORS = ("#1f6fb2", "#d1620b", "#2a8a4a", "#8a4fb0", "#555555")


def render_svg(measurements: Iterable[Measurement], title: str) -> str:
    """One line for each scale kind, through the geometric mean over the weights at each M."""
    speedups: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for measurement in measurements:
        if measurement.speedup and isinstance(measurement.shape, Shape) and measurement.shape.m:
            speedups[measurement.shape.scales][measurement.shape.m].append(measurement.speedup)
    lines = {kind: {m: geometric_mean(by_m[m]) for m in sorted(by_m)} for kind, by_m in speedups.items()}
    m_values = sorted({m for line in lines.values() for m in line})
    values = [1.0, *(value for line in lines.values() for value in line.values())]
    min_tenths, max_tenths = math.floor(10 * min(values)) - 1, math.ceil(10 * max(values))  # in tenths

    def map_x(m: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(m) / math.log(max(2, m_values[-1])), 1)

    def map_y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (10 * value - min_tenths) / (max_tenths - min_tenths), 1)

    def render_text(x: float, y: float, label: object, anchor: str = "middle", color: str = "#222222") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(str(label))}</text>'

    elements = ['<rect width="100%" height="100%" fill="white"/>', render_text(_LEFT, 25, title, "start")]
    for tenths in range(min_tenths, max_tenths + 1, max(1, (max_tenths - min_tenths) // 10)):
        grid_y, color = map_y(tenths / 10), "#222222" if tenths == 10 else "#dddddd"
        elements.append(f'<path d="M{_LEFT} {grid_y}H{_RIGHT}" stroke="{color}"/>')
        elements.append(render_text(_LEFT - 8, grid_y + 4, f"{tenths / 10:.1f}×", "end"))
    elements += [
        *(render_text(map_x(m), _BOTTOM + 20, m) for m in m_values),
        render_text((_LEFT + _RIGHT) / 2, _BOTTOM + 42, "M"),
    ]
    for index, (kind, line) in enumerate(lines.items()):
        color, points = (
            _COLORS[index % len(_COLORS)],
            " ".join(f"{map_x(m)},{map_y(value)}" for m, value in line.items()),
        )
        elements.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>')
        elements += [f'<circle cx="{map_x(m)}" cy="{map_y(value)}" r="3" fill="{color}"/>' for m, value in line.items()]
        elements.append(render_text(_RIGHT, _TOP + 18 * (index + 1), f"{kind} scales", "end", color))
    opening_tag = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 385" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening_tag, *elements, "</svg>\n"])
