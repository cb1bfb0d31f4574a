"""Read what `system_prompt` needs of a request: its system prompt, and a digest of each item.

An agent sends its whole history with every turn, so an item is parsed only when its bytes are new.
"""

from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Raw
from msgspec.json import decode, encode
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from milepost.dialects.dialect import Dialect
from milepost.dialects.folding import is_input
from milepost.dialects.outline import Outline, outline_of
from milepost.dialects.raw_json import split_object
from milepost.dialects.reminders import reminders_in, with_reminders
from milepost.dialects.request import SCOPE_FIELDS, Chat, Json, Uninterpretable, texts

Sender = tuple[str, str]  # the names of a tenant and of a user, either of which may be empty

MAX_ITEMS = 8192  # of one history
MAX_SYSTEM_BYTES = 512 << 10
_MAX_CACHED_ITEMS = 4 * MAX_ITEMS
# Requests that differ in one of these fields are never one conversation. The order is stored.
_SEPARATING_FIELDS = ("model", "user", *SCOPE_FIELDS)
# With one of these, the backend holds a part of the history, where Milepost can add nothing.
_STORED_HISTORY_FIELDS = ("previous_response_id", "conversation")
_NULL = Raw(b"null")


class Item(NamedTuple):
    """One item of a history, without its text."""

    digest: int  # of its role, text and calls, but not its reminders or its `cache_control`
    is_reply: bool = False  # the model made it
    is_input: bool = False  # it is a user's message or a tool's result, so it can carry a note


class Turn(NamedTuple):
    """One request of a conversation."""

    scope: str  # a digest of its sender, dialect and `_SEPARATING_FIELDS`
    system: tuple[str, ...]  # the parts of its system prompt
    reminders: tuple[str, ...]  # that open its first message
    items: list[Item]  # of its history, after the system prompt
    outline: Outline


class TurnReader:
    """Reads turns, and caches their items' digests. It is for one thread only."""

    def __init__(self) -> None:
        self._items: LRUCache[int, Item] = LRUCache(_MAX_CACHED_ITEMS)  # by a hash of their bytes

    def read(self, dialect: Dialect, body: bytes, sender: Sender) -> Turn | None:
        """Return a body's turn, or None unless it has a system prompt and a whole history.

        Raises one of `UNEXPECTED_JSON`.
        """
        fields = split_object(body)
        if any(fields.get(name, _NULL) != _NULL for name in _STORED_HISTORY_FIELDS):
            return None
        outline = outline_of(fields, dialect.system, dialect.history)
        system_bytes = sum(map(len, outline.system_texts.values()))
        if not 0 < system_bytes <= MAX_SYSTEM_BYTES or len(outline.items) > MAX_ITEMS:
            return None

        separating = [fields.get(name, _NULL) for name in _SEPARATING_FIELDS]
        scope = sha256(encode([sender, dialect.name, *separating])).hexdigest()
        seed = xxh3_64_intdigest(scope.encode())  # so that no sender meets another's cached item
        items = [self._item(dialect, raw, seed) for raw in outline.items]
        if items:
            first_item = decode(outline.items[0], type=dict)
        else:  # Responses also takes a first message as a plain string
            first_item = {"role": "user", "content": decode(fields[dialect.history], type=str)}
            items = [_read_item(dialect, first_item)]
        system = tuple(decode(text, type=str) for text in outline.system_texts.values())
        return Turn(scope, system, reminders_in(first_item), items, outline)

    def _item(self, dialect: Dialect, raw: Raw, seed: int) -> Item:
        key = xxh3_128_intdigest(memoryview(raw), seed)
        item = self._items.get(key)
        if item is None:
            item = _read_item(dialect, decode(raw, type=dict))
            self._items[key] = item
        return item


def _read_item(dialect: Dialect, source: Json) -> Item:
    """Return an item's digest and kind. Digests are stored, so their making never changes."""
    try:
        chat = dialect.read({dialect.history: [with_reminders(dialect, source, ())]})
    except Uninterpretable:  # such as an empty message
        return Item(xxh3_64_intdigest(encode(source)))
    assert isinstance(chat, Chat), "only a chat has a history"
    said = [
        [message["role"], "".join(texts(message)), _called_functions(message)]
        for message in chat.messages
    ]
    is_reply = chat.messages[0]["role"] == "assistant"
    takes_text = is_input(source) or source.get("type") == "custom_tool_call_output"
    return Item(xxh3_64_intdigest(encode(said)), is_reply, takes_text)


def _called_functions(message: Json) -> list[str]:
    """Name the tools that a message calls. A resumed client may space their arguments anew."""
    return [call["function"]["name"] for call in message.get("tool_calls", ())]
