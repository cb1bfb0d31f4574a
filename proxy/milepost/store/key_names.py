"""Which name a model's prompts are keyed by, so that its saved conversations are found under any of its names.

A prompt's keys start from the model's name. So a further name for a known file, such as another alias or preset, makes
its keys with the first. That cannot change an answer: a file still goes only to its compat group.
"""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

MAX_RECORDS = 1024
TELLING_PROPS = ("model_path", "model_ftype", "chat_template")  # two hosts may have different models at one path


def key_name(records: Mapping[str, str], name: str, props: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """Return the name to make a model's keys with, and the records that will give the same one next time.

    A name that is on record keeps its keys, whichever of its backends gave the `props`.
    """
    if not props.get("model_path"):
        return name, dict(records)
    by_name = f"name {name}"
    by_file = f"file {xxh3_64_hexdigest(ascii([props.get(prop) for prop in TELLING_PROPS]).encode())}"
    chosen = records.get(by_name, records.get(by_file, name))
    others = [record for record in records.items() if record[0] not in (by_name, by_file)]
    latest_last = [*others, (by_name, chosen), (by_file, records.get(by_file, chosen))]
    return chosen, dict(latest_last[-MAX_RECORDS:])
