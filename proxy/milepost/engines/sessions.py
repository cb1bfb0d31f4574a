"""The sessions that Milepost has opened on an SGLang server. An open one shields its cache until it is closed."""

import orjson

from milepost.engines.link import Link

MOST_SESSIONS = 1024
IDLE_SECONDS = 600.0
CLOSED_AT_ONCE = 64


class OpenSessions:
    def __init__(self) -> None:
        self._idle_since: dict[str, float | None] = {}  # None if used since the last sweep

    def __len__(self) -> int:
        return len(self._idle_since)

    def use(self, name: str) -> bool:
        """False if there is no room to remember it, in which case it must not be opened."""
        if name not in self._idle_since and len(self._idle_since) >= MOST_SESSIONS:
            return False
        self._idle_since[name] = None
        return True

    async def close_idle(self, link: Link, now: float, idle: float = IDLE_SECONDS) -> None:
        """Raises one of the link's NETWORK_ERRORS, and leaves the rest for the next sweep."""
        self._idle_since = {name: now if since is None else since for name, since in self._idle_since.items()}
        due = [name for name, since in self._idle_since.items() if since is not None and now - since >= idle]
        for name in due[:CLOSED_AT_ONCE] if idle else due:
            await link.call("/close_session", orjson.dumps({"session_id": name}))
            if self._idle_since.get(name) is not None:
                del self._idle_since[name]
