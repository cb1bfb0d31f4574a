"""Which headers cross the proxy, and the few that Milepost reads."""

import hmac
import re
import secrets
from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

from milepost.gateway.origins import is_same_origin

HOP_BY_HOP = frozenset({"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}) | {
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
}
REMADE = HOP_BY_HOP | frozenset({"host", "content-length", "content-encoding", "expect"})
REMADE_OR_OWN = REMADE | {"authorization", "x-api-key"}
REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

# Headers that tell one conversation from another, and one from its sub-agents.
CONVERSATION_IDS = ("thread-id", "x-session-affinity", "x-session-id", "x-claude-code-session-id")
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
    """A key that was meant for Milepost never reaches a backend."""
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
    return given if REQUEST_ID.fullmatch(given) else secrets.token_hex(12)


def has_key(headers: Mapping[str, str], key: str) -> bool:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    matches = [hmac.compare_digest(each.encode(errors="surrogateescape"), key.encode()) for each in offered]
    return any(matches)


def is_official_sdk(headers: Mapping[str, str]) -> bool:
    return "x-stainless-lang" in headers


def conversation_id(headers: Mapping[str, str]) -> str | None:
    found = next((headers[name] for name in CONVERSATION_IDS if name in headers), None)
    return found and f"{found}/{headers.get(AGENT_ID, '')}"


def is_side_request(headers: Mapping[str, str]) -> bool:
    return headers.get("x-claude-code-request-class") in SIDE_CLASSES or headers.get("x-openai-subagent") == "compact"
