"""The two forms to which every dialect's requests are reduced: `Chat` and `Raw`.

Both hold what the model will see, and a digest of the fields that no parser understands (see
`known_fields`). Media becomes a short *marker* that names its digest, so it is never fetched,
decoded or tokenised.

A prompt's keys are made from these forms, and saved conversations are found by those keys. So what
a parser returns for a body must be the same in every release, down to the order of its fields.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from milepost.dialects.raw_json import replace_fields as replace_fields

Json = Mapping[str, Any]
Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
# The field in which a message holds the digest of its unknown fields, and its blocks' and calls'.
UNKNOWN = "__unknown__"
MARKER = re.compile(r"(<__media_[0-9a-f]{16}__>)")
MEDIA_TOKENS = 512  # real figures run from 64 to several thousand, by model and resolution

# These fields keep equal prompts from sharing a cache. Their order is part of every key.
SCOPE_FIELDS = (
    "cache_salt",
    "extra_key",
    "lora",
    "lora_path",
    "chat_template",
    "previous_response_id",
)
# These fields may change on every turn, and no dialect reads them.
LABELS = frozenset(
    {
        "chat_id",
        "client_metadata",
        "conversation_id",
        "id",
        "litellm_metadata",
        "litellm_session_id",
        "metadata",
        "request_id",
        "rid",
        "safety_identifier",
        "session_id",
        "user",
    }
)


class Uninterpretable(Exception):
    """The body is valid JSON, but not one prompt. The message never quotes the request."""


@dataclass(slots=True)
class Chat:
    """A request in OpenAI's chat form: what a template can see, and digests of what else was sent.

    Each message has a `role` and a `content`, which is a string, or a list of text parts and
    references to tools.
    """

    messages: Sequence[Message]
    tools: Sequence[Json]
    options: Json
    media: bool = False  # some content holds a media marker
    continues: str | None = None  # the id of a response whose history only the backend has
    unknown: str = ""  # a digest of the unknown fields of the body and its tools
    skipped: str = ""  # a digest of the fields there that llama.cpp drops, and others may render

    def as_body(self) -> dict[str, Any]:
        """Return the chat without its digests, for an engine to render."""
        messages = [
            {name: message[name] for name in message if name != UNKNOWN}
            for message in self.messages
        ]
        body: dict[str, Any] = {**self.options, "messages": messages}
        if self.tools:
            body["tools"] = self.tools
        return body


@dataclass(slots=True)
class Raw:
    """A prompt that passes through no chat template."""

    parts: Sequence[str | list[int]]  # texts, each tokenised alone, and runs of token ids
    media: bool = False
    verbatim: bool = True  # false if the engine rearranges the parts, so that no count is exact
    unknown: str = ""  # a digest of the body's unknown fields


def texts(message: Message) -> list[str]:
    """Return the text of each part of a message. A reference to a tool stands as its name."""
    content = message["content"]
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else part["name"] for part in content]


def child(holder: Json, field: str) -> Json:
    """Return the object in a field, or an empty one if the field holds anything else."""
    value = holder.get(field)
    if isinstance(value, dict):
        return value
    return {}


def utf8(text: str) -> bytes:
    """Encode text that may hold half a character, as JSON can and strict UTF-8 cannot."""
    return text.encode("utf-8", "surrogatepass")
