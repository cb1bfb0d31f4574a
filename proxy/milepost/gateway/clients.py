"""Name the program that sent a request, so that a person can tell their conversations apart."""

import re
from collections.abc import Mapping
from functools import lru_cache

MAX_HEADER_CHARACTERS = 200  # that are looked at
MAX_NAME_CHARACTERS = 32
# By what a User-Agent contains, in lower case. A program comes before the libraries that it uses.
KNOWN_CLIENTS = {
    "claude-cli": "Claude Code",
    "codex": "Codex",
    "opencode": "OpenCode",
    "qwencode": "Qwen Code",
    "aider": "Aider",
    "cline": "Cline",
    "litellm": "LiteLLM",
    "openai/python": "OpenAI SDK (Python)",
    "openai/js": "OpenAI SDK (JS)",
    "anthropic/python": "Anthropic SDK (Python)",
    "anthropic/js": "Anthropic SDK (JS)",
    "mozilla/": "Browser",
}
_NAME = re.compile(r"[A-Za-z][\w .+-]*", re.ASCII)


def client_name(headers: Mapping[str, str]) -> str:
    """Return the client's name without its version, or "" if it gives none."""
    title = headers.get("X-Title", "")  # by which programs name themselves to OpenRouter
    agent = headers.get("User-Agent", "")
    return _name(title[:MAX_HEADER_CHARACTERS], agent[:MAX_HEADER_CHARACTERS])


@lru_cache(maxsize=256)
def _name(title: str, agent: str) -> str:
    for text in (title, agent):
        for part, name in KNOWN_CLIENTS.items():
            if part in text.lower():
                return name
        if found := _NAME.match(text):
            return found[0][:MAX_NAME_CHARACTERS].strip()
    return ""
