"""Repeat the cache experiments that SwiftLM and Strata published, at full size, on simulations of those engines.

python -m benchmarks.published
"""

import asyncio

from benchmarks.report import grouped, print_table
from milepost.logs import configure
from rig.published import run

CELLS = {
    "Requests": "{request}",
    "Published": "{published:,}",
    "Simulated": "{served.reused:,}",
    "Predicted": "{served.predicted:,}",
}


def main() -> None:
    configure("warning", "console")
    table = []
    for engine, requests in grouped(asyncio.run(run()), "engine").items():
        cells = {heading: " / ".join(map(cell.format_map, requests)) for heading, cell in CELLS.items()}
        table.append({"Engine": engine, **cells})
    print_table(table, {heading: f"{{{heading}}}" for heading in table[0]})


if __name__ == "__main__":
    main()
