"""Results as they are printed: a JSON line as each run ends, and a Markdown table after the last."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]


def print_json(row: Row) -> None:
    print(json.dumps(row), flush=True)


def print_table(rows: Sequence[Row], columns: Mapping[str, str]) -> None:
    """`columns` maps each heading to a format string over a row's keys."""
    lines = [list(columns), *([cell.format_map(row) for cell in columns.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
