"""This module is the simulated model: one token for each word, ChatML, and a reply that never varies."""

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
    r"{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    r"{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
_AT_SPECIAL = re.compile("(" + "|".join(map(re.escape, SPECIAL)) + ")")
_PIECE = re.compile(r" ?\w+|.", re.DOTALL)

_jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
_jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)  # keeps the keys' order
_compile = lru_cache(maxsize=8)(_jinja.from_string)


def apply_template(body: Mapping[str, Any], template: str = CHATML) -> str:
    """Return the prompt for a chat request."""
    if not body["messages"]:
        raise ValueError("'messages' is empty")
    messages = [{**message, "content": _text(message.get("content"))} for message in body["messages"]]
    variables = {"add_generation_prompt": True, **body, **(body.get("chat_template_kwargs") or {})}
    return _compile(template).render(variables, messages=messages)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text", "<__media__>") for part in content)
    return content or ""


def pieces(text: str, parse_special: bool = True) -> list[str]:
    """Return the text of each token. Joined, they give `text` back."""
    if not parse_special:
        return _PIECE.findall(text)
    return [piece for run in _AT_SPECIAL.split(text) for piece in ([run] if run in SPECIAL else _PIECE.findall(run))]


def tokenize(text: str, parse_special: bool = True) -> Tokens:
    return tuple(map(_token_id, pieces(text, parse_special)))


@lru_cache(maxsize=16_384)  # the simulation shares the proxy's CPU
def _token_id(piece: str) -> int:
    return SPECIAL.get(piece, len(SPECIAL) + (zlib.crc32(piece.encode(errors="surrogatepass")) >> 2))


def as_prompt(tokens: Tokens) -> Prompt:
    """Return the tokens as the caches take them: an empty first block, and then one block for each token."""
    return Prompt(array("I", (0, *tokens)).tobytes(), array("I", range(len(tokens) + 1)))


def find_user_starts(tokens: Tokens) -> list[int]:
    header = tokenize("<|im_start|>user")
    return [at for at, token in enumerate(tokens) if token == header[0] and tokens[at : at + len(header)] == header]
