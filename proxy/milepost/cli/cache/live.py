"""Have a running Milepost delete conversations, by its admin API.

It must do so itself, or it would save again what its engine and its RAM tier still hold. The
functions block, and raise NotDone.
"""

import asyncio
import time
from collections.abc import Collection, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

from milepost.cli.admin_client import AdminClient, CallFailed, Fault
from milepost.cli.cache.homes import Home, Saved
from milepost.cli.running import Running, local_url
from milepost.config.errors import ConfigError
from milepost.store.io.places import read_places

T = TypeVar("T")

DELETION_TIMEOUT = 30.0  # seconds for the files to go, once a deletion has been answered
POLL_INTERVAL = 0.1
PAGE = 1000  # conversations


class NotDone(Exception):
    """A running Milepost did not do as it was asked. The message says what the user can do."""


def client_for(home: Home, runs: Iterable[Running], serves_key: str | None) -> AdminClient:
    """Return a client for the `run` among `runs` that has a home, or else for its `serve`."""
    for run in runs:
        if Path(run.folder).resolve() == home.path.resolve():
            return AdminClient(run.url, run.admin_key, run.tls_cert)
    places = read_places(home.path, home.port())
    if not places.url:
        raise NotDone(f"a Milepost is using {home.path}, and cannot be found; stop it first")
    return AdminClient(local_url(places.url), serves_key, places.tls_cert)


def conversations(client: AdminClient) -> list[Saved]:
    """List the conversations that a Milepost knows, with those that it has not saved yet."""
    found: list[Saved] = []
    offset = 0
    while offset is not None:
        page = _result_of(client, client.page(f"chains?limit={PAGE}&offset={offset}"))
        found += [Saved(item["id"], item["model"] or "") for item in page["items"]]
        offset = page["next"]
    return found


def clear(home: Home, client: AdminClient, ids: Collection[str], names: Collection[str]) -> None:
    """Delete conversations, and return once the files of these `names` are gone."""
    began = time.time()
    for conversation_id in ids:
        _result_of(client, client.delete(f"chains/{conversation_id}"))
    in_use = Path(read_places(home.path, home.port()).folder or home.path).resolve()
    for folder in home.folders:
        if folder.path.resolve() != in_use:  # it knows nothing of an earlier start's folder
            folder.delete(names)

    deadline = time.monotonic() + DELETION_TIMEOUT
    while not _saved_before(home, began).isdisjoint(names):
        if time.monotonic() >= deadline:
            problem = f"the Milepost at {client.url} still has some of the files"
            raise NotDone(f"{problem}; stop it, and repeat")
        time.sleep(POLL_INTERVAL)


def _result_of(client: AdminClient, call: Coroutine[Any, Any, T]) -> T:
    """Make one of a client's calls, and turn its failure into advice."""
    problem = "does not answer; stop it first"
    try:
        return asyncio.run(call)
    except ConfigError:
        problem = "has a certificate that cannot be read; stop it first"
    except CallFailed as failure:
        if failure.fault is Fault.NEEDS_KEY:
            problem = "needs its admin key; give --admin-key"
        elif failure.fault is Fault.REFUSED:
            problem = f"has refused: {failure} You can also stop it."
    raise NotDone(f"the Milepost at {client.url} {problem}")


def _saved_before(home: Home, moment: float) -> set[str]:
    """Name the files, listed or on disk, from before a moment. A later save may reuse a name."""
    saved_at = {name: file.saved_at for name, file in home.catalogue().files.items()}
    for folder in home.folders:
        saved_at |= folder.files()
    return {name for name in saved_at if saved_at[name] <= moment}
