"""Write the shell commands that point coding agents at Milepost, with no change to their config files."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

KEY_VARIABLE = "MILEPOST_API_KEY"  # the commands name it, so that no key is printed
LONGEST_OUTPUT = 32_000  # tokens; OpenCode keeps its limit on output free in the context
OUTPUT_SHARE = 4


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    model: str
    context: int | None  # tokens that one request may take, if known
    needs_key: bool


def claude_code(endpoint: Endpoint) -> str:
    variables = {"ANTHROPIC_BASE_URL": endpoint.url, "ANTHROPIC_MODEL": endpoint.model}
    variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] = endpoint.model
    if endpoint.context:
        variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(endpoint.context)
    variables["CLAUDE_CODE_GATEWAY_HINT_HEADERS"] = "1"  # it then marks its side requests
    variables["CLAUDE_CODE_ATTRIBUTION_HEADER"] = "0"  # this and the next would keep changing the prompt
    variables["CLAUDE_CODE_TOTAL_TOKENS_REMINDER"] = "off"
    key = f'"${KEY_VARIABLE}"' if endpoint.needs_key else "none"
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return f"{assignments} ANTHROPIC_AUTH_TOKEN={key} claude"


def codex(endpoint: Endpoint) -> str:
    provider = {"name": "Milepost", "base_url": f"{endpoint.url}/v1", "wire_api": "responses"}
    if endpoint.needs_key:
        provider["env_key"] = KEY_VARIABLE
    table = ", ".join(f"{name}={json.dumps(value)}" for name, value in provider.items())
    settings = [
        f"model={json.dumps(endpoint.model)}",
        "model_provider=milepost",
        f"model_providers.milepost={{{table}}}",
    ]
    if endpoint.context:
        settings.append(f"model_context_window={endpoint.context}")
    return " ".join(["codex", *(f"-c {shlex.quote(setting)}" for setting in settings)])


def opencode(endpoint: Endpoint) -> str:
    options = {"baseURL": f"{endpoint.url}/v1"}
    if endpoint.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    model: dict[str, Any] = {}
    if endpoint.context:
        model["limit"] = {"context": endpoint.context, "output": min(endpoint.context // OUTPUT_SHARE, LONGEST_OUTPUT)}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {endpoint.model: model}}
    config = {"model": f"milepost/{endpoint.model}", "provider": {"milepost": provider}}
    return f"OPENCODE_CONFIG_CONTENT={shlex.quote(json.dumps(config, separators=(',', ':')))} opencode"


# Each with the route that the engine must have for it.
CLIENTS: dict[str, tuple[str, Callable[[Endpoint], str]]] = {
    "Claude Code": ("/v1/messages", claude_code),
    "Codex": ("/v1/responses", codex),
    "OpenCode": ("/v1/chat/completions", opencode),
}
