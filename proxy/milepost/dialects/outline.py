"""Find the system prompt and the history in a body, without parsing the rest of it."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.json import decode

from milepost.dialects.raw_json import Place, split_array, split_object
from milepost.dialects.request import SYSTEM_ROLES


class Outline(NamedTuple):
    """The parts of a chat's body, each as its bytes."""

    system_texts: dict[Place, Raw]  # the strings that make up the system prompt, in order
    leading_items: int  # how many system messages start the history
    items: list[Raw]  # the history after those


class _Speaker(Struct):
    role: str = ""


def outline_of(fields: Mapping[str, Raw], system: str, history: str) -> Outline:
    """Return the outline of a body with these fields. Raises one of `UNEXPECTED_JSON`.

    `system` and `history` name the fields that hold them, as in a `Dialect`.
    """
    system_texts: dict[Place, Raw] = {}
    if system and system in fields:
        system_texts |= _texts_in(fields[system], (system,))

    items: list[Raw] = []
    if _starts_with(fields.get(history), b"["):
        items = split_array(fields[history])
    leading_items = 0
    for index, item in enumerate(items):
        if decode(item, type=_Speaker).role not in SYSTEM_ROLES:
            break
        system_texts |= _texts_in(split_object(item)["content"], (history, index, "content"))
        leading_items += 1
    return Outline(system_texts, leading_items, items[leading_items:])


def _texts_in(content: Raw, place: Place) -> dict[Place, Raw]:
    """Return the strings of a content, which is one string, a list of parts or null."""
    if _starts_with(content, b'"'):
        return {place: content}
    texts: dict[Place, Raw] = {}
    if _starts_with(content, b"["):
        for index, part in enumerate(map(split_object, split_array(content))):
            if _starts_with(part.get("text"), b'"'):
                texts[(*place, index, "text")] = part["text"]
    return texts


def _starts_with(value: Raw | None, mark: bytes) -> bool:
    return value is not None and memoryview(value)[:1] == mark
