"""Results as they are printed: a JSON line as each run ends, and a Markdown table after the last."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]


def print_json(row: Row) -> None:
    print(json.dumps(row), flush=True)


def grouped(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    """Collect the rows that have the same value under `key`, in order of first appearance."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def span(rows: Sequence[Row], key: str, spec: str) -> str:
    """Write the range of the values under `key`, or one value if both ends look the same."""
    values = [row[key] for row in rows]
    least, most = format(min(values), spec), format(max(values), spec)
    return least if least == most else f"{least} to {most}"


def print_table(rows: Sequence[Row], columns: Mapping[str, str]) -> None:
    """`columns` maps each heading to a format string over a row's keys."""
    lines = [list(columns), *([cell.format_map(row) for cell in columns.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
