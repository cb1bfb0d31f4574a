"""Which headers cross the proxy, and the few that Milepost reads."""

import random
import re
from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

from milepost.gateway.access import is_same_origin

HOP_BY_HOP = frozenset({"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}) | {
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
}
REMADE = HOP_BY_HOP | frozenset({"host", "content-length", "content-encoding", "expect"})
REMADE_OR_OWN = REMADE | {"authorization", "x-api-key"}
STREAM_HEADER = "X-Conversation-Id"  # names a resumable stream
REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

# Headers that tell one conversation from another, and one from its sub-agents.
SESSION_IDS = ("thread-id", "x-session-affinity", "x-session-id", "x-claude-code-session-id")
AGENT_ID = "x-claude-code-agent-id"
SIDE_CLASSES = ("auxiliary", "compaction")


def end_to_end(headers: MultiMapping[str], dropped: frozenset[str] = HOP_BY_HOP) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for value in headers.getall("Connection", ()):
        for name in value.split(","):
            kept.popall(name.strip(), None)
    for name in headers:
        if name.lower() in dropped:
            kept.popall(name, None)
    return kept


def upstream_headers(
    headers: MultiMapping[str], request_id: str, credentials: Mapping[str, str], *, own_key: bool, watched: bool
) -> CIMultiDict[str]:
    """Give the headers for a backend. A key that was meant for Milepost never reaches one."""
    forwarded = end_to_end(headers, REMADE_OR_OWN if own_key or credentials else REMADE)
    forwarded.update(credentials)
    if "Origin" in headers and is_same_origin(headers):  # beside its own Host, the backend would take it for foreign
        forwarded.popall("Origin", None)
    forwarded["x-request-id"] = request_id
    if watched:
        forwarded["Accept-Encoding"] = "identity"
    return forwarded


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else f"{random.getrandbits(96):024x}"


def is_official_sdk(headers: Mapping[str, str]) -> bool:
    return "x-stainless-lang" in headers


def session_id(headers: Mapping[str, str]) -> str | None:
    for name in SESSION_IDS:
        if headers.get(name):
            return f"{headers[name]}/{headers.get(AGENT_ID, '')}"
    return None


def is_side_request(headers: Mapping[str, str]) -> bool:
    return headers.get("x-claude-code-request-class") in SIDE_CLASSES or headers.get("x-openai-subagent") == "compact"
