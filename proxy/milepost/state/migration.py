"""Bring values that an earlier release stored up to the present schema, as they are read.

A migration takes a value's stored name and fields, whose parts have been migrated already, and gives them for the next
version. With no name, the fields are left for the value that holds them; with neither, the value is gone.
"""

from collections.abc import Mapping
from typing import Any

from milepost.store.limits import Spent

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
_ASK_FIELDS = ("prompt", "exact", "route", "model", "media", "user_starts", "primer", "isolated")
_ENGINE_FIELDS = {
    "slot": "id_slot",
    "use_cache": "cache_prompt",
    "pin": "strata_prefix",
    "requantised": "kv_bits",
    "user_last": "user_last",
}


def from_version_1(name: str, flat: Flat) -> tuple[str, Flat]:
    """Drop what served token priming. The backends are probed again, which measures what was not recorded."""
    if name in _GONE_TYPES:
        return "", {}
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


def from_version_2(name: str, flat: Flat) -> tuple[str, Flat]:
    """Join the parts in which version 2 stored a request, a candidate and a usage."""
    match name:
        case "Sighting" | "Visit":
            return "", {}
        case "Ask":
            own = {new: flat[old] for old, new in _ENGINE_FIELDS.items() if old in flat}
            own |= {"strata_checkpoint": False} if flat.get("fleeting") else {}
            kept = {field: value for field, value in flat.items() if field in _ASK_FIELDS}
            return "", kept | {"engine": own, "steer": flat.get("may_hint", False)}
        case "Turn":
            return "", _without(flat, "chain")
        case "Offer" | "Outcome":
            return "", flat
        case "Demand" if "ask" not in flat:
            return "", {}
        case "Demand":
            return name, _joined(flat, "ask", "turn")
        case "Bid":
            return name, _joined(_without(flat, "load", "ready", "residents", "away"), "offer")
        case "Report":
            return name, _joined(flat, "outcome")
        case "Catalogued":
            return name, _without(flat, "visits")
        case "Prepared":
            return name, _without(flat, "backend")
    return name, flat


def from_version_3(name: str, flat: Flat) -> tuple[str, Flat]:
    """Have each backend identified again, since version 3 knew weights only by two answers."""
    match name:
        case "Progress":
            return name, _without(flat, "readapted")
        case "Stance":
            return name, flat | {"pending": True}
    return name, flat


MIGRATIONS = (from_version_1, from_version_2, from_version_3)


def _without(flat: Flat, *fields: str) -> Flat:
    return {field: value for field, value in flat.items() if field not in fields}


def _joined(flat: Flat, *parts: str) -> Flat:
    return _without(flat, *parts) | {field: value for part in parts for field, value in (flat.get(part) or {}).items()}
