"""The README's picture, which is drawn from the times in the README's own table of figures."""

import re

from tests.lab.tools import CHECKOUT

PICTURE = CHECKOUT / "docs/figures.svg"

_PANELS = {"Pulls": r"[^|]*\bpull\b[^|]*", "Starts": r"[^|]*\bstart\b[^|]*"}
"""The title of each panel, with a pattern for the labels of its rows. Each panel has a scale of its own."""
_COLOURS = {"sifman": "#1f6fb2", "Apptainer": "#9aa0a6"}
_WIDTH, _BARS_LEFT, _LONGEST_BAR, _LINE = 760, 270, 370, 20


def rows_of(readme, label_pattern):
    """Return each row's label, with the seconds of sifman and of Apptainer as the table writes them."""
    rows = re.findall(rf"(?m)^\| ({label_pattern}) \| ([0-9.]+) s[^|]* \| ([0-9.]+) s[^|]* \|$", readme)
    return {label: dict(zip(_COLOURS, seconds)) for label, *seconds in rows}


def draw(readme):
    """Return the picture as SVG."""
    shapes, top = [], 10
    for title, label_pattern in _PANELS.items():
        rows = rows_of(readme, label_pattern)
        longest = max(float(seconds) for row in rows.values() for seconds in row.values())
        shapes.append(f'<text x="10" y="{top + 14}" font-weight="bold">{title}</text>')
        top += _LINE
        for label, row in rows.items():
            shapes.append(f'<text x="10" y="{top + 24}">{label}</text>')
            for tool, seconds in row.items():
                width = _LONGEST_BAR * float(seconds) / longest
                shapes += [
                    f'<rect x="{_BARS_LEFT}" y="{top}" width="{width:.1f}" height="18" fill="{_COLOURS[tool]}"/>',
                    f'<text x="{_BARS_LEFT + width + 6:.1f}" y="{top + 14}">{tool}, {seconds} s</text>',
                ]
                top += _LINE
            top += _LINE // 2
    size = f'width="{_WIDTH}" height="{top}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw((CHECKOUT / "README.md").read_text()))
