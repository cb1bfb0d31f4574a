"""The simulated model: one token for each word, ChatML, and a reply that never varies."""

import json
import re
import zlib
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from milepost.core.prompt import Prompt

Tokens = tuple[int, ...]

REPLY = "This is a simulated reply."
CHATML = (
    r"{% for message in messages %}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    r"{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
_AT_SPECIAL = re.compile("(" + "|".join(map(re.escape, SPECIAL)) + ")")
_PIECE = re.compile(r" ?\w+|.", re.DOTALL)

_jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
# Unlike Jinja's own filter, this one keeps the keys' order.
_jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
_compile = lru_cache(maxsize=8)(_jinja.from_string)


def apply_template(body: Mapping[str, Any], template: str = CHATML) -> str:
    """Return the prompt for a chat request."""
    if not body["messages"]:
        raise ValueError("'messages' is empty")
    messages = [
        {**message, "content": _text(message.get("content"))} for message in body["messages"]
    ]
    template_arguments = body.get("chat_template_kwargs") or {}
    variables = {"add_generation_prompt": True, **body, **template_arguments}
    return _compile(template).render(variables, messages=messages)


def _text(content: Any) -> str:
    """Return a message's content as text, with a marker in place of each image or sound."""
    if isinstance(content, list):
        return "\n".join(part.get("text", "<__media__>") for part in content)
    return content or ""


def pieces(text: str, parse_special: bool = True) -> list[str]:
    """Return the text of each token. Joined, they give `text` back."""
    if not parse_special:
        return _PIECE.findall(text)
    found: list[str] = []
    for run in _AT_SPECIAL.split(text):
        if run in SPECIAL:
            found.append(run)
        else:
            found += _PIECE.findall(run)
    return found


def tokenize(text: str, parse_special: bool = True) -> Tokens:
    """Return the ids of a text's tokens."""
    return tuple(map(_token_id, pieces(text, parse_special)))


@lru_cache(maxsize=16_384)  # the simulation shares the proxy's CPU
def _token_id(piece: str) -> int:
    """Return a special token's id, or else a hash of the piece that lies above all of those."""
    if piece in SPECIAL:
        return SPECIAL[piece]
    checksum = zlib.crc32(piece.encode(errors="surrogatepass"))
    return len(SPECIAL) + (checksum >> 2)


def as_prompt(tokens: Tokens) -> Prompt:
    """Return tokens as the caches take them: an empty first block, then a block for each token."""
    return Prompt(array("I", (0, *tokens)).tobytes(), array("I", range(len(tokens) + 1)))


def find_user_starts(tokens: Tokens) -> list[int]:
    """Return the positions at which user messages start."""
    header = tokenize("<|im_start|>user")
    message_starts = [at for at, token in enumerate(tokens) if token == header[0]]
    return [at for at in message_starts if tokens[at : at + len(header)] == header]
