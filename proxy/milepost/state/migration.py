"""Bring values that an earlier release stored up to the present schema, as they are read."""

from collections.abc import Mapping
from typing import Any

from milepost.store.writes import Spent

Flat = dict[str, Any]

# Version 1 primed slots with token ids and guarded against aborts. What served only that is left out.
_GONE_TYPES = ("Fork", "Prime")
_GONE_FIELDS: Mapping[str, str] = {
    "Ask": "primeable terse",
    "Offer": "source losses after leaving root_gain toll",
    "Outcome": "slot",
    "Bid": "sketch",
    "Plan": "slot",
    "Progress": "slot cached primed read_tokens read_seconds",
    "Visit": "in_slot",
    "Saved": "tail",
    "Vault": "rewinds",
    "Sizes": "samples whole_to",
    "Finding": "primes aborts",
    "Stance": "starting unknown shallow spent_at strikes rereads",
    "Catalogued": "need",
}


def from_version_1(name: str, flat: Flat) -> tuple[str, Flat] | None:
    """Give a value's stored name and fields in version 2, or None if it has no counterpart.

    Its parts have been migrated already. Its backends are probed again, which measures what version 1 did not record.
    """
    if name in _GONE_TYPES:
        return None
    kept = {field: value for field, value in flat.items() if field not in _GONE_FIELDS.get(name, "").split()}
    match name:
        case "Started":  # it has no effect now, like a doubt that has passed
            return "Doubted", {}
        case "Plan":
            kept["steps"] = tuple(step for step in flat.get("steps", ()) if step is not None)
        case "Progress":
            kept["thinned"] = {}
        case "Stance":
            kept |= {"pending": True, "spent": Spent(flat.get("spent", 0.0), flat.get("spent_at", 0.0))}
        case "Catalogued":
            kept["spent"] = {}
        case "Contents":
            named = flat.get("guess", "").split(",")
            kept["guess"] = ",".join(name for name in named if name in ("host_cache", "empties_idle"))
    return name, kept
