"""The chart in docs/performance.md."""

_ROW, _LEFT, _WIDEST = 26, 270, 400


def bar_chart(seconds):
    rows = sorted(seconds.items(), key=lambda item: -item[1])
    shapes = []
    for number, (label, time) in enumerate(rows):
        top, width = 10 + number * _ROW, _WIDEST * time / rows[0][1]
        colour = "#1f6fb2" if label.startswith("sifman") else "#9aa0a6"
        shapes += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{top + 14}">{time:.1f} s</text>',
        ]
    size = f'width="{_LEFT + _WIDEST + 70}" height="{len(rows) * _ROW + 14}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
