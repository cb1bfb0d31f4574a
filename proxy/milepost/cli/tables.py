"""Print tables that have others' text in them, such as the names of clients and models."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from milepost.logs import escape

ID_DIGITS = 8  # of a conversation's id, as the dashboard shows it

Row = Sequence[object]


def plain_console() -> Console:
    """Return a console that takes nothing in a text for markup."""
    return Console(highlight=False, markup=False, emoji=False)


def print_table(console: Console, headings: Sequence[str], rows: Sequence[Row]) -> None:
    """Print a table, unless it is empty. Control characters in its cells are escaped."""
    if not rows:
        return
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(escape(str(cell)) for cell in row))
    console.print(table)


def short_id(conversation_id: str, *, pinned: bool) -> str:
    """Return the start of a conversation's id, with a star if it is pinned."""
    start = conversation_id[:ID_DIGITS]
    if pinned:
        return f"{start}*"
    return start
