"""The text that `milepost run` prints once its engine is ready."""

import asyncio
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from milepost.cli.client_commands import CLIENTS, KEY_VARIABLE, Endpoint
from milepost.cli.running import local_url
from milepost.cli.sidecar import Sidecar
from milepost.clock import wait_until
from milepost.config import GIB
from milepost.engines.client import NETWORK_ERRORS
from milepost.engines.routes import only_embeds

if TYPE_CHECKING:
    from milepost.app import Proxy
    from milepost.fleet.pools import Pool
    from milepost.gateway.context import Context
    from milepost.store.backend import StoreBackend

PROBE_TIMEOUT = 5.0  # for which the text waits for the store's probe
LOG_SECONDS = 0.25  # for the engine to write the probe's last lines
CHAT = "/v1/chat/completions"


async def welcome(sidecar: Sidecar, proxy: "Proxy") -> str:
    """Return the text, once the lines that the engine logs for the store's probe have gone by.

    The addresses come last, so that they stay in sight on a short terminal.
    """
    context = proxy.context
    pool = await _chat_pool(sidecar, context)
    await _wait_for_probe(context)

    url = local_url(proxy.url)
    api_url = url + sidecar.link.public.api_prefix
    lines = [""]
    if pool:
        lines += _client_lines(pool, api_url, needs_key=context.settings.guarded)
    if added := sidecar.command.added:
        lines.append(f"It started the engine with: {' '.join(added)}")
    may_chat = pool is not None or not context.fleet.cards()  # it may get its models later
    if may_chat and context.settings.steer == "store":
        lines.append(_store_line(sidecar, context))
    lines.append(f"Milepost is serving at {api_url}/v1, with its dashboard at {url}/admin/")
    lines.append(f"To see it in a terminal: milepost status --url {shlex.quote(url)}")
    return "\n".join([*lines, ""])


async def _chat_pool(sidecar: Sidecar, context: "Context") -> "Pool | None":
    """Return the pool of a model that writes text, or None if all only embed or rerank."""
    embedders = {card["id"] for card in context.fleet.cards() if only_embeds(card)}
    pools = [pool for pool in context.fleet.pools if pool.model not in embedders]
    # A server that `serves_the_rest` has a pool for unknown names, and leaves chats to its parts.
    pools = [pool for pool in pools if pool.model or not pool.backends[0].engine.serves_the_rest]
    pools.sort(key=lambda pool: not pool.backends[0].swappable)
    if not pools:
        return None
    # mlx-lm lists every model that has been downloaded, so prefer the one in the command.
    started_model = Path(sidecar.model).name
    pool = next((pool for pool in pools if Path(pool.model).name == started_model), pools[0])
    engine = pool.backends[0].engine
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(PROBE_TIMEOUT):
            if engine.takes_any_name and not await engine.may_take(pool.model, CHAT):
                return None
    return pool


async def _wait_for_probe(context: "Context") -> None:
    """Wait until the store has tried out the engine's files, unless that takes long."""
    await wait_until(lambda: all(map(_is_probed, _saving_backends(context))), PROBE_TIMEOUT)
    await asyncio.sleep(LOG_SECONDS)


def _saving_backends(context: "Context") -> list["StoreBackend"]:
    """List what the store knows of each backend that has a model in memory."""
    store = context.state.ledger.store
    if store is None:
        return []
    awake = [backend for backend in context.fleet.serving(None) if not backend.engine.info.asleep]
    names = [backend.name for backend in awake if backend.models]
    return [store.backends[name] for name in names if name in store.backends]


def _is_probed(backend: "StoreBackend") -> bool:
    return not backend.pending and not backend.capabilities.prospects


def _store_line(sidecar: Sidecar, context: "Context") -> str:
    """Say where conversations are saved, or why they are not."""
    if why_not := sidecar.link.why_no_saves:
        return f"{why_not.title}. {why_not.fix}"
    reasons = [backend.capabilities.reason for backend in _saving_backends(context)]
    if reasons and all(reasons):
        return f"Conversations are not saved, since {reasons[0]}."
    size = f"{sidecar.budget / GIB:.3g} GiB"
    if sidecar.shares_budget:
        size += " for all models together"
    folder = context.settings.checkpoint_dir
    return f"Conversations, with their prompts, are saved in {folder}, up to {size}."


def _client_lines(pool: "Pool", url: str, *, needs_key: bool) -> list[str]:
    """Return the lines that say how to start each coding agent that the engine can serve."""
    backend = pool.backends[0]
    endpoint = Endpoint(
        url,
        model=pool.model or "local",
        context=backend.engine.info.context,
        needs_key=needs_key,
    )
    lines = []
    if needs_key:
        lines += [f"These commands take the key from ${KEY_VARIABLE}.", ""]
    for title, client in CLIENTS.items():
        if backend.has_route(client.route):
            lines += [f"{title}:", f"  {client.command(endpoint)}", ""]
    return lines
