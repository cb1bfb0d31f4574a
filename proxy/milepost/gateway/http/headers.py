"""Which headers cross the proxy, and the few that Milepost reads."""

import random
import re
from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

from milepost.gateway.http.access import is_same_origin

# These describe one connection, and never cross a proxy.
HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# A request to a backend has its own of these, or needs none.
REMADE = HOP_BY_HOP | {"host", "content-length", "content-encoding", "expect"}
REMADE_AND_KEYS = REMADE | {"authorization", "x-api-key"}

STREAM_HEADER = "X-Conversation-Id"  # names a resumable stream
REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

# Headers that tell one conversation from another, and one from its sub-agents.
SESSION_IDS = ("thread-id", "x-session-affinity", "x-session-id", "x-claude-code-session-id")
AGENT_ID = "x-claude-code-agent-id"
SIDE_CLASSES = ("auxiliary", "compaction")


def end_to_end(
    headers: MultiMapping[str], dropped: frozenset[str] = HOP_BY_HOP
) -> CIMultiDict[str]:
    """Return a copy of headers, without the `dropped` ones and those that `Connection` names."""
    kept = CIMultiDict(headers)
    for value in headers.getall("Connection", ()):
        for name in value.split(","):
            kept.popall(name.strip(), None)
    for name in headers:
        if name.lower() in dropped:
            kept.popall(name, None)
    return kept


def upstream_headers(
    headers: MultiMapping[str],
    request_id: str,
    credentials: Mapping[str, str],
    *,
    own_key: bool,
    watched: bool,
) -> CIMultiDict[str]:
    """Return the headers for a backend, from a client's and the backend's `credentials`.

    `own_key` says that the client's key was meant for Milepost, so it never reaches a backend.
    `watched` says that Milepost reads the answer, which must then come uncompressed.
    """
    dropped = REMADE
    if own_key or credentials:
        dropped = REMADE_AND_KEYS
    forwarded = end_to_end(headers, dropped)
    forwarded.update(credentials)
    if "Origin" in headers and is_same_origin(headers):
        forwarded.popall("Origin", None)  # beside its own Host, the backend would find it foreign
    forwarded["x-request-id"] = request_id
    if watched:
        forwarded["Accept-Encoding"] = "identity"
    return forwarded


def request_id(headers: Mapping[str, str]) -> str:
    """Return the client's id for its request if that is safe to log, or else a random one."""
    given = headers.get("x-request-id", "")
    if REQUEST_ID.fullmatch(given):
        return given
    return f"{random.getrandbits(96):024x}"


def is_official_sdk(headers: Mapping[str, str]) -> bool:
    """Tell whether a request comes from one of OpenAI's or Anthropic's own SDKs."""
    return "x-stainless-lang" in headers


def session_id(headers: Mapping[str, str]) -> str | None:
    """Return the client's id for its conversation and sub-agent, or None if it gives none."""
    for name in SESSION_IDS:
        if headers.get(name):
            return f"{headers[name]}/{headers.get(AGENT_ID, '')}"
    return None


def is_side_request(headers: Mapping[str, str]) -> bool:
    """Tell whether a client marks a request as a title, a summary or the like, and not a turn."""
    if headers.get("x-claude-code-request-class") in SIDE_CLASSES:
        return True
    return headers.get("x-openai-subagent") == "compact"
