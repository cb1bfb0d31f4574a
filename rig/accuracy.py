"""Sums up how near Milepost's counts and predictions came to an engine's own."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

REUSE_TOLERANCE = 0.02  # of the prompt's length


def summarise(rows: Sequence[dict[str, Any]], backends: Sequence[str]) -> dict[str, Any]:
    """Shares are of all requests, so an error or a missing header counts as a miss."""
    served = [row for row in rows if "error" not in row]
    by_backend = Counter(row["backend"] for row in served)
    count_errors = [abs((row["counted"] or 0) - row["prompt"]) / row["prompt"] for row in served]
    predicted = sum(
        row["predicted"] is not None and abs(row["predicted"] - row["cached"]) <= REUSE_TOLERANCE * row["prompt"]
        for row in served
    )
    return {
        "requests": len(rows),
        "errors": len(rows) - len(served),
        "shares": [round(by_backend[name] / len(rows), 3) for name in backends],
        "exact_count": round(count_errors.count(0) / len(rows), 4),
        "median_count_error": round(median(count_errors or [1]), 4),
        "reuse_predicted": round(predicted / len(rows), 4),
        "prompt": sum(row["prompt"] for row in served),
    }
