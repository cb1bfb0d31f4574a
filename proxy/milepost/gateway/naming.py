"""Find the pool for the model that a request names: by a listed name, by an alias, or by offering the name around."""

from contextlib import suppress
from http import HTTPStatus

from milepost.dialects.request import replace_fields, utf8
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Backend, Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange

NOT_TAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


async def find_pool(context: Context, exchange: Exchange) -> Pool:
    """Give the request's pool, or raise a 404.

    A name that nobody lists goes first to the servers that check names, and then to one that takes any.
    """
    fleet, given = context.fleet, exchange.fields.get("model")
    name = fleet.resolve(given, context.settings.aliases)
    exchange.alias_of = None if name == given else name
    if not name or fleet.has_pool(name):
        return fleet.pool(name, exchange.path)
    if all(backend.answered for backend in fleet.backends.values()):  # or it may be the model of one that has not
        serving = [each for each in fleet.serving(None, None, exchange.tried) if each.models]
        willing = [each for each in serving if await _may_take(each, name, exchange.path)]
        if checking := [each for each in willing if not each.engine.takes_any_name]:
            return fleet.unlisted(name, checking)
        if willing:
            return fleet.pool(willing[0].models[0], exchange.path)
    raise fleet.unknown(name)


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
