"""Find the pool for the model that a request names.

That goes by a listed name, by an alias, or by offering the name around. No model answers for
another. A name that nobody lists is taken by a *stand-in* only if it cannot be a model here: every
backend has said what it serves, none has ever listed the name, and no `--alias` leads to it.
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
from milepost.gateway.exchange import Content, Exchange

NOT_TAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
FORM_VALUE = b"\r\n\r\n%s\r\n--"  # a part's content, between its headers and the next boundary


class ModelPending(ProxyError):
    """No backend serves a model now, but one of `backends` may once it has answered."""

    def __init__(self, name: str | None, backends: Sequence[Backend]) -> None:
        message = "No backend has answered yet."
        if name:
            message = (
                f"No backend that is up serves the model {quoted(name)}. "
                "One that is starting or down may."
            )
        super().__init__(503, "no_backend", message, RETRY_AFTER)
        self.backends = backends


async def find_pool(context: Context, exchange: Exchange) -> Pool:
    """Return the pool for a request's model, and note any alias. Raises ModelPending, or a 404."""
    fleet = context.fleet
    given = exchange.fields.get("model")
    name = fleet.resolve(given, context.settings.aliases)
    exchange.target.alias_of = None
    if name != given:
        exchange.target.alias_of = name
    if not fleet.pools:
        raise ModelPending(name, list(fleet.backends.values()))
    if not name or fleet.lists(name):
        pool = fleet.pool(name, exchange.path)
        if not any(backend.answered for backend in pool.backends):
            raise ModelPending(name, pool.backends)  # its routes and its engine are unknown
        return pool

    # Nobody lists the name.
    unheard = [backend for backend in fleet.backends.values() if not backend.answered]
    if unheard or context.monitor.awaits_addresses:
        raise ModelPending(name, unheard)
    if stand_in := await _find_stand_in(context, exchange, name):
        return stand_in
    undrained = fleet.members(None, None, ())
    absent = [backend for backend in undrained if not backend.running and not backend.swappable]
    has_lost_pool = exchange.pool is not None and exchange.pool.listed
    if absent or has_lost_pool:
        raise ModelPending(name, absent)
    raise fleet.unknown(name)


async def _find_stand_in(context: Context, exchange: Exchange, name: str) -> Pool | None:
    """Find who takes a name that nobody lists.

    That is a pool that takes every name, or else the servers that check names, or else one that
    takes any.
    """
    fleet = context.fleet
    path = exchange.path
    former_listers = fleet.former_listers(name)
    is_known = _is_known_model(context, name, former_listers)

    if catch_all := fleet.catch_all():
        pool = fleet.pool(name, path)
        if catch_all.model == UNNAMED and former_listers is not None:
            # As when a server lists nothing until it is woken.
            if own := [backend for backend in pool.backends if backend.name in former_listers]:
                return replace(pool, backends=own)
        elif not is_known:
            return pool

    untried = fleet.candidates(None, None, exchange.attempts.tried)
    asked = [backend for backend in untried if backend.models]
    willing = [backend for backend in asked if await _may_take(backend, name, path)]
    checking = [backend for backend in willing if not backend.engine.takes_any_name]
    if is_known:
        # A server that Milepost does not recognise may answer to any name, and not check it.
        if former_listers is not None:
            return None
        checking = [backend for backend in checking if backend.models == [UNNAMED]]
    if checking:
        return fleet.unlisted(name, checking)
    if willing and not is_known:
        first_model = willing[0].models[0]
        return fleet.pool(first_model, path)
    return None


def _is_known_model(context: Context, name: str, former_listers: set[str] | None) -> bool:
    """Tell whether a name that nobody lists now is a model's, for which no other may answer."""
    backends = context.fleet.backends
    if former_listers is not None:
        # Only a fleet that has changed its one model as a whole may go on answering to the name.
        was_listed_by_all = backends.keys() <= former_listers
        return not was_listed_by_all
    is_alias_target = any(name == target for _, target in context.settings.aliases)
    return is_alias_target and len(backends) > 1


async def _may_take(backend: Backend, name: str, path: str) -> bool:
    """Tell whether a backend may accept a name that it does not list, on a route."""
    with suppress(*NETWORK_ERRORS):
        return backend.has_route(path) and await backend.engine.may_take(name, path)
    return False


def is_name_refused(pool: Pool | None, status: int, error: bytes) -> bool:
    """Tell whether an error says that a backend has no model of the name that it was offered."""
    if pool is None or pool.listed:
        return False
    return status in NOT_TAKEN or utf8(pool.model) in error


def with_real_name(exchange: Exchange, content: Content, backend: Backend) -> bytes:
    """Return a body with the model's own name in place of an alias, if the engine needs that."""
    real_name = exchange.target.alias_of
    if real_name is None or backend.engine.takes_any_name:
        return content.body
    if exchange.http.content_type == "multipart/form-data" and not exchange.dialect:
        alias = content.fields["model"]
        return content.body.replace(FORM_VALUE % utf8(alias), FORM_VALUE % utf8(real_name), 1)
    return replace_fields(content.body, content.fields, {"model": real_name})
