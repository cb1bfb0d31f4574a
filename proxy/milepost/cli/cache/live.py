"""Have a running Milepost delete conversations, by its admin API.

It must do so itself, or it would save again what its engine and its RAM tier still hold.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from milepost.cli.cache.homes import Home, Saved
from milepost.cli.running import Running
from milepost.cli.service import local_url
from milepost.cli.status import trust_in
from milepost.config.errors import ConfigError
from milepost.store.io.places import read_places

CALL_TIMEOUT = 300  # seconds; a deletion waits for a save that is in progress
DELETION_TIMEOUT = 30.0  # for the files to go after that
POLL_INTERVAL = 0.1
PAGE = 1000  # conversations


class NotDone(Exception):
    """A running Milepost did not do as it was asked. The message says what the user can do."""


@dataclass(frozen=True, slots=True)
class AdminApi:
    """The admin API of the Milepost that uses a home. The methods block, and raise NotDone."""

    url: str
    key: str | None = field(repr=False)
    tls_cert: str | None

    @classmethod
    def of(cls, home: Home, runs: Iterable[Running], serves_key: str | None) -> "AdminApi":
        """Return the API of the `run` among `runs` that has a home, or else of its `serve`."""
        for run in runs:
            if Path(run.folder).resolve() == home.path.resolve():
                return cls(run.url, run.admin_key, run.tls_cert)
        places = read_places(home.path, home.port())
        if not places.url:
            raise NotDone(f"a Milepost is using {home.path}, and cannot be found; stop it first")
        return cls(local_url(places.url), serves_key, places.tls_cert)

    def conversations(self) -> list[Saved]:
        """List the conversations that it knows, with those that it has not saved yet."""
        found: list[Saved] = []
        offset = 0
        while True:
            page = self._call("GET", f"chains?limit={PAGE}&offset={offset}")
            items = page.get("items", [])
            found += [Saved(item["id"], item["model"] or "") for item in items]
            offset += PAGE
            if len(items) < PAGE:
                return found

    def delete(self, conversation_id: str) -> None:
        """Delete a conversation, if it knows that one."""
        self._call("DELETE", f"chains/{conversation_id}")

    def _call(self, method: str, path: str) -> dict[str, Any]:
        try:
            status, body = asyncio.run(self._send(method, path))
        except (aiohttp.ClientError, TimeoutError, ValueError, ConfigError):
            raise NotDone(f"the Milepost at {self.url} does not answer; stop it first") from None
        if status == HTTPStatus.UNAUTHORIZED:
            raise NotDone(f"the Milepost at {self.url} needs its admin key; give --admin-key")
        if status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            why = body.get("error", {}).get("message", status)
            raise NotDone(f"the Milepost at {self.url} has refused: {why} You can also stop it.")
        return body

    async def _send(self, method: str, path: str) -> tuple[int, dict[str, Any]]:
        headers = {}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        trust = trust_in(self.tls_cert)
        url = f"{self.url}/admin/{path}"
        timeout = aiohttp.ClientTimeout(CALL_TIMEOUT)
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout) as http,
            http.request(method, url, allow_redirects=False, ssl=trust) as response,
        ):
            return response.status, await response.json()


def clear(home: Home, api: AdminApi, ids: Collection[str], names: Collection[str]) -> None:
    """Delete conversations, and return once the files of these `names` are gone. Raises NotDone."""
    began = time.time()
    for conversation_id in ids:
        api.delete(conversation_id)
    in_use = Path(read_places(home.path, home.port()).folder or home.path).resolve()
    for folder in home.folders:
        if folder.path.resolve() != in_use:  # it knows nothing of an earlier start's folder
            folder.delete(names)

    deadline = time.monotonic() + DELETION_TIMEOUT
    while not _saved_before(home, began).isdisjoint(names):
        if time.monotonic() >= deadline:
            message = f"the Milepost at {api.url} still has some of the files; stop it, and repeat"
            raise NotDone(message)
        time.sleep(POLL_INTERVAL)


def _saved_before(home: Home, moment: float) -> set[str]:
    """Name the files, listed or on disk, from before a moment. A later save may reuse a name."""
    saved_at = {name: file.saved_at for name, file in home.catalogue().files.items()}
    for folder in home.folders:
        saved_at |= folder.files()
    return {name for name in saved_at if saved_at[name] <= moment}
