"""Find the pool for the model that a request names: by a listed name, by an alias, or by offering the name around.

No model answers for another. A name that nobody lists is taken by a stand-in only if it cannot be a model here:
every backend has said what it serves, none has ever listed the name, and no `--alias` leads to it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from milepost.core.errors import RETRY_AFTER, ProxyError, quoted
from milepost.dialects.request import replace_fields, utf8
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import UNNAMED, Backend, Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange

NOT_TAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


class ModelPending(ProxyError):
    """No backend serves a model now, but one of `backends` may once it has answered."""

    def __init__(self, name: str | None, backends: Sequence[Backend]) -> None:
        message = "No backend has answered yet."
        if name:
            message = f"No backend that is up serves the model {quoted(name)}. One that is starting or down may."
        super().__init__(503, "no_backend", message, RETRY_AFTER)
        self.backends = backends


async def find_pool(context: Context, exchange: Exchange) -> Pool:
    """Return the request's pool. Raises ModelPending, or a 404."""
    fleet, given = context.fleet, exchange.fields.get("model")
    name = fleet.resolve(given, context.settings.aliases)
    exchange.alias_of = None if name == given else name
    unheard = [backend for backend in fleet.backends.values() if not backend.answered]
    if not fleet.pools:
        raise ModelPending(name, list(fleet.backends.values()))
    if not name or fleet.lists(name):
        pool = fleet.pool(name, exchange.path)
        if not any(backend.answered for backend in pool.backends):  # so its routes and its engine are unknown
            raise ModelPending(name, pool.backends)
        return pool
    if unheard or context.monitor.awaits_addresses:
        raise ModelPending(name, unheard)
    if stand_in := await _find_stand_in(context, exchange, name):
        return stand_in
    absent = [backend for backend in fleet.members(None, None, ()) if not backend.running and not backend.swappable]
    has_lost_pool = exchange.pool is not None and exchange.pool.listed
    if absent or has_lost_pool:
        raise ModelPending(name, absent)
    raise fleet.unknown(name)


async def _find_stand_in(context: Context, exchange: Exchange, name: str) -> Pool | None:
    """Find who takes a name that nobody lists: first the servers that check names, and then one that takes any."""
    fleet, path = context.fleet, exchange.path
    listers = fleet.former_listers(name)
    if listers is not None:  # then only a fleet that has changed its one model as a whole may go on answering to it
        is_known = not fleet.backends.keys() <= listers
    else:
        is_known = len(fleet.backends) > 1 and any(name == target for _, target in context.settings.aliases)

    if catch_all := fleet.catch_all():
        pool = fleet.pool(name, path)
        if catch_all.model == UNNAMED and listers is not None:  # as when a server lists nothing until it is woken
            if own := [backend for backend in pool.backends if backend.name in listers]:
                return replace(pool, backends=own)
        elif not is_known:
            return pool

    asked = [backend for backend in fleet.candidates(None, None, exchange.tried) if backend.models]
    willing = [backend for backend in asked if await _may_take(backend, name, path)]
    checking = [backend for backend in willing if not backend.engine.takes_any_name]
    if is_known:  # a server that Milepost does not recognise may answer to any name, and not check it
        checking = [backend for backend in checking if backend.models == [UNNAMED] and listers is None]
    if checking:
        return fleet.unlisted(name, checking)
    if willing and not is_known:
        return fleet.pool(willing[0].models[0], path)
    return None


def is_name_refused(pool: Pool | None, status: int, error: bytes) -> bool:
    """Tell whether an error is a backend's way of saying that it has no model of a name that was offered to it."""
    return pool is not None and not pool.listed and (status in NOT_TAKEN or utf8(pool.model) in error)


def with_real_name(exchange: Exchange, backend: Backend) -> bytes:
    """Give the request's body, with the model's own name in place of an alias if the engine would not take that."""
    if exchange.alias_of is None or backend.engine.takes_any_name:
        return exchange.body
    if exchange.http.content_type == "multipart/form-data" and not exchange.dialect:
        alias, name = (b"\r\n\r\n%s\r\n--" % utf8(each) for each in (exchange.fields["model"], exchange.alias_of))
        return exchange.body.replace(alias, name, 1)
    return replace_fields(exchange.body, exchange.fields, {"model": exchange.alias_of})


async def _may_take(backend: Backend, name: str, path: str) -> bool:
    with suppress(*NETWORK_ERRORS):
        return backend.has_route(path) and await backend.engine.may_take(name, path)
    return False
