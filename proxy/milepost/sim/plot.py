"""This module draws bar charts as SVG, which needs no plotting library and reads on a light or a dark page."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

LABELS, BARS, ROW, TOP = 250, 300, 20, 34
STYLE = "text{font:12px system-ui,sans-serif;fill:#1b2321}.h{font-weight:600}rect{fill:#9db8b3}.ours{fill:#0f766e}"


class Bar(NamedTuple):
    value: float
    text: str


def bar_charts(labels: Sequence[str], panels: Mapping[str, Sequence[Bar]]) -> str:
    """Draw one row for each label and one panel for each measure. Milepost's rows are darker."""
    width, height = LABELS + BARS * len(panels), TOP + ROW * len(labels) + 10
    parts = [f'<path d="M0 0H{width}V{height}H0z" fill="#fff"/>']
    parts += [f'<text x="10" y="{TOP + ROW * row + 12}">{escape(label)}</text>' for row, label in enumerate(labels)]
    for column, (title, bars) in enumerate(panels.items()):
        left, most = LABELS + BARS * column, max(bar.value for bar in bars) or 1
        parts.append(f'<text class="h" x="{left}" y="20">{escape(title)}</text>')
        for row, (label, bar) in enumerate(zip(labels, bars, strict=True)):
            length, top = max(bar.value, 0) / most * (BARS - 80), TOP + ROW * row
            ours = ' class="ours"' * ("milepost" in label.lower())
            parts.append(f'<rect{ours} x="{left}" y="{top}" width="{length:.1f}" height="15"/>')
            parts.append(f'<text x="{left + length + 5:.1f}" y="{top + 12}">{escape(bar.text)}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])
