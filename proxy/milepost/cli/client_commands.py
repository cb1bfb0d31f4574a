"""Write shell commands that point coding agents at Milepost without changing their config files."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

KEY_VARIABLE = "MILEPOST_API_KEY"  # the commands name it, so that no key is printed
# OpenCode keeps its limit on output free in the context, so the limit is held to both of these.
MAX_OUTPUT_TOKENS = 32_000
CONTEXT_PER_OUTPUT_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What a coding agent must know in order to use Milepost."""

    url: str
    model: str
    context: int | None  # tokens that one request may take, if known
    needs_key: bool


class Client(NamedTuple):
    """A coding agent that Milepost can write a command for."""

    route: str  # which the engine must have for it
    command: Callable[[Endpoint], str]


def claude_code(endpoint: Endpoint) -> str:
    """Return the command that starts Claude Code."""
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_MODEL": endpoint.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": endpoint.model,
    }
    if endpoint.context:
        variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(endpoint.context)
    variables["CLAUDE_CODE_GATEWAY_HINT_HEADERS"] = "1"  # it then marks its side requests
    # These two features would keep changing the prompt.
    variables["CLAUDE_CODE_ATTRIBUTION_HEADER"] = "0"
    variables["CLAUDE_CODE_TOTAL_TOKENS_REMINDER"] = "off"
    key = "none"
    if endpoint.needs_key:
        key = f'"${KEY_VARIABLE}"'
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return f"{assignments} ANTHROPIC_AUTH_TOKEN={key} claude"


def codex(endpoint: Endpoint) -> str:
    """Return the command that starts Codex."""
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
    """Return the command that starts OpenCode."""
    options = {"baseURL": f"{endpoint.url}/v1"}
    if endpoint.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    model: dict[str, Any] = {}
    if endpoint.context:
        max_output = min(endpoint.context // CONTEXT_PER_OUTPUT_TOKEN, MAX_OUTPUT_TOKENS)
        model["limit"] = {"context": endpoint.context, "output": max_output}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options,
        "models": {endpoint.model: model},
    }
    config = {"model": f"milepost/{endpoint.model}", "provider": {"milepost": provider}}
    content = json.dumps(config, separators=(",", ":"))
    return f"OPENCODE_CONFIG_CONTENT={shlex.quote(content)} opencode"


CLIENTS = {
    "Claude Code": Client("/v1/messages", claude_code),
    "Codex": Client("/v1/responses", codex),
    "OpenCode": Client("/v1/chat/completions", opencode),
}
