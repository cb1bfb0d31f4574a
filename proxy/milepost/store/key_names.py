"""The name that a model's prompts are keyed by, so that any of its names finds its files.

A prompt's keys start from the model's name. So a further name for a known file, such as another
alias or preset, makes its keys with the first. That cannot change an answer: a file still goes only
to its compat group.
"""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

MAX_RECORDS = 1024
# The path is not enough, since two hosts may have different models at one path.
TELLING_PROPS = ("model_path", "model_ftype", "chat_template")


def key_name(
    records: Mapping[str, str], name: str, props: Mapping[str, Any]
) -> tuple[str, dict[str, str]]:
    """Return the name to make a model's keys with, and the records that keep it the same.

    A name that is on record keeps its keys, whichever of its backends gave the `props`.
    """
    if not props.get("model_path"):
        return name, dict(records)
    by_name = f"name {name}"
    described = ascii([props.get(prop) for prop in TELLING_PROPS])
    by_file = f"file {xxh3_64_hexdigest(described.encode())}"
    chosen = records.get(by_name, records.get(by_file, name))
    others = [(key, value) for key, value in records.items() if key not in (by_name, by_file)]
    latest_last = [*others, (by_name, chosen), (by_file, records.get(by_file, chosen))]
    return chosen, dict(latest_last[-MAX_RECORDS:])
