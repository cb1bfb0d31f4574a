"""Bring values that an earlier release stored up to the present schema, as they are read.

A migration takes one value's stored type name and stored fields, and returns them as a later
version has them. The values inside it have been migrated already. The names here are the stored
ones: `wire` says which class each stands for.

A migration returns `NO_TYPE` for a type that no longer exists. Any fields that it returns with that
go, as a plain map, to the migration of the enclosing value. With no fields, the value becomes None.
"""

from collections.abc import Callable, Mapping
from typing import Any

from milepost.store.limits import Spent

Fields = dict[str, Any]
Migration = Callable[[str, Fields], tuple[str, Fields]]

NO_TYPE = ""

# Version 1 primed slots with token ids, and guarded against aborts. Most of these served only that.
_REMOVED_TYPES = ("Fork", "Prime", "Sighting", "Visit")
_REMOVED_FIELDS: Mapping[str, tuple[str, ...]] = {
    "Bid": ("sketch", "load", "ready", "residents", "away"),
    "Catalogued": ("need", "visits"),
    "Finding": ("primes", "aborts"),
    "Offer": ("source", "losses", "after", "leaving", "root_gain", "toll"),
    "Outcome": ("slot",),
    "Plan": ("slot",),
    "Prepared": ("backend",),
    "Progress": ("slot", "cached", "primed", "read_tokens", "read_seconds"),
    "Saved": ("tail",),
    "Sizes": ("samples", "whole_to"),
    "Stance": ("starting", "unknown", "shallow", "spent_at", "strikes", "rereads"),
    "Turn": ("chain",),
    "Vault": ("rewinds",),
}
# Version 1 stored a request, a candidate and a usage in parts. These are the fields that held them.
_PARTS: Mapping[str, tuple[str, ...]] = {
    "Demand": ("ask", "turn"),
    "Bid": ("offer",),
    "Report": ("outcome",),
}
_KEPT_ASK_FIELDS = ("prompt", "exact", "route", "model", "media")
# The fields of an "Ask" that only one engine reads, with their keys in a request's `engine` map.
_ENGINE_FIELDS = {
    "slot": "id_slot",
    "use_cache": "cache_prompt",
    "pin": "strata_prefix",
    "requantised": "kv_bits",
    "user_last": "user_last",
}
_KEPT_GUESSES = ("host_cache", "empties_idle")  # at llama.cpp's flags


def version_1_to_3(type_name: str, fields: Fields) -> tuple[str, Fields]:
    """Drop what served token priming, and join the values that version 1 stored in parts."""
    if type_name in _REMOVED_TYPES:
        return NO_TYPE, {}
    kept = _without(fields, *_REMOVED_FIELDS.get(type_name, ()))
    match type_name:
        case "Ask":
            return NO_TYPE, _request_fields(kept)
        case "Turn" | "Offer" | "Outcome":
            return NO_TYPE, kept
        case "Demand" if "ask" not in kept:  # the lease was for upkeep, and had no request
            return NO_TYPE, {}
        case "Demand" | "Bid" | "Report":
            kept = _with_parts_joined(kept, _PARTS[type_name])
        case "Started":  # it has no effect now, so it becomes a freeze that ended long ago
            return "Doubted", {}
        case "Plan":
            kept["steps"] = tuple(step for step in fields.get("steps", ()) if step is not None)
        case "Progress":
            kept["thinned"] = {}
        case "Stance":
            kept["pending"] = True  # a new probe measures what version 1 did not record
            kept["spent"] = Spent(fields.get("spent", 0.0), fields.get("spent_at", 0.0))
        case "Catalogued":
            kept["spent"] = {}
        case "Contents":
            guesses = fields.get("guess", "").split(",")
            kept["guess"] = ",".join(guess for guess in guesses if guess in _KEPT_GUESSES)
    return type_name, kept


def version_3_to_4(type_name: str, fields: Fields) -> tuple[str, Fields]:
    """Have each backend probed again, since version 3 knew weights only by two answers."""
    match type_name:
        case "Progress":
            return type_name, _without(fields, "readapted")
        case "Stance":
            return type_name, fields | {"pending": True}
    return type_name, fields


# For each version that can be read, the way to the present one. No release wrote version 2.
MIGRATIONS: Mapping[int, tuple[Migration, ...]] = {
    1: (version_1_to_3, version_3_to_4),
    3: (version_3_to_4,),
    4: (),
}


def _request_fields(ask: Fields) -> Fields:
    """Return the fields that a request takes from the "Ask" that was its main part."""
    engine = {key: ask[name] for name, key in _ENGINE_FIELDS.items() if name in ask}
    if ask.get("fleeting"):
        engine["strata_checkpoint"] = False
    request = {name: value for name, value in ask.items() if name in _KEPT_ASK_FIELDS}
    request["engine"] = engine
    request["steer"] = ask.get("may_hint", False)
    return request


def _with_parts_joined(fields: Fields, parts: tuple[str, ...]) -> Fields:
    """Return a value's fields, with each of the named parts replaced by that part's own fields."""
    joined = _without(fields, *parts)
    for part in parts:
        joined.update(fields.get(part) or {})
    return joined


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
