"""Draw bar charts as SVG, which needs no plotting library and reads on a light or a dark page."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

# In pixels.
LABELS_WIDTH = 250
PANEL_WIDTH = 300
MAX_BAR_LENGTH = PANEL_WIDTH - 80  # which leaves room for the bar's text
TITLES_HEIGHT = 34
ROW_HEIGHT = 20

STYLE = (
    "text{font:12px system-ui,sans-serif;fill:#1b2321}"
    ".h{font-weight:600}"
    "rect{fill:#9db8b3}"
    ".ours{fill:#0f766e}"
)


class Bar(NamedTuple):
    """One bar of a chart, and the text that follows it."""

    value: float
    text: str


def bar_charts(labels: Sequence[str], panels: Mapping[str, Sequence[Bar]]) -> str:
    """Draw one row for each label and one panel for each measure. Milepost's rows are darker."""
    width = LABELS_WIDTH + PANEL_WIDTH * len(panels)
    height = _row_top(len(labels)) + 10
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        f"<style>{STYLE}</style>",
        f'<path d="M0 0H{width}V{height}H0z" fill="#fff"/>',
    ]
    for row, label in enumerate(labels):
        elements.append(f'<text x="10" y="{_row_top(row) + 12}">{escape(label)}</text>')
    for column, (title, bars) in enumerate(panels.items()):
        elements += _panel(title, labels, bars, left=LABELS_WIDTH + PANEL_WIDTH * column)
    elements.append("</svg>\n")
    return "\n".join(elements)


def _panel(title: str, labels: Sequence[str], bars: Sequence[Bar], *, left: int) -> Iterator[str]:
    """Yield the elements of one panel, whose bars are scaled to the longest."""
    largest = max(bar.value for bar in bars) or 1
    yield f'<text class="h" x="{left}" y="20">{escape(title)}</text>'
    for row, (label, bar) in enumerate(zip(labels, bars, strict=True)):
        length = max(bar.value, 0) / largest * MAX_BAR_LENGTH
        top = _row_top(row)
        css_class = ""
        if "milepost" in label.lower():
            css_class = ' class="ours"'
        yield f'<rect{css_class} x="{left}" y="{top}" width="{length:.1f}" height="15"/>'
        yield f'<text x="{left + length + 5:.1f}" y="{top + 12}">{escape(bar.text)}</text>'


def _row_top(row: int) -> int:
    return TITLES_HEIGHT + ROW_HEIGHT * row
