"""The comparison as a bar chart."""

import math
from html import escape

_ROW, _LEFT, _WIDTH = 26, 280, 870
_LONGEST = 250
#: Room on the left of the baseline, for a row that a peer wins.
_LOSSES = 20


def chart(rows):
    """Draw (work, times better, caption) rows as SVG. A bar's length is its ratio's logarithm."""
    level, scale = _LEFT + _LOSSES, _LONGEST / math.log(max(ratio for _, ratio, _ in rows))
    height = _ROW * len(rows) + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="system-ui, sans-serif" font-size="13" fill="#1f2933">',
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="600">Times faster than the best peer'
        '<tspan dx="8" font-weight="400" fill="#616e7c">(logarithmic scale)</tspan></text>',
    ]
    for index, (work, ratio, caption) in enumerate(rows):
        y, end = 44 + _ROW * index, level + math.log(ratio) * scale
        colour = "#1d70b8" if ratio >= 1 else "#c2410c"
        label = escape(work.replace("`", ""))
        parts += [
            f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<path d="M{level} {y}H{end:.1f}v18H{level}z" fill="{colour}"/>',
            f'<text x="{max(end, level) + 8:.1f}" y="{y + 14}">'
            f'<tspan font-weight="600">{ratio:.1f}×</tspan>'
            f'<tspan dx="8" fill="#616e7c">{escape(caption)}</tspan></text>',
        ]
    parts.append(f'<path d="M{level} 40V{height - 14}" stroke="#1f2933" stroke-dasharray="2 3"/>')
    return "\n".join([*parts, "</svg>\n"])
