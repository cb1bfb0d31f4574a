"""Find out whose a request is, from its key or from the header in which a gateway names its user.

A *tenant* has a cache of its own. A *user* shares the cache with the others of the same tenant, or
of none, but has their own turn in the queue, stored responses, resumable streams and usage.
"""

from collections.abc import Hashable, Mapping

from multidict import MultiMapping

from milepost.config import Settings, Tenant
from milepost.core.errors import ProxyError, unavailable
from milepost.gateway.context import Context
from milepost.gateway.exchange import Caller
from milepost.gateway.http.access import has_key, offered_keys
from milepost.gateway.metering import OTHERS
from milepost.state.user_keys import UserKey, hash_of

MAX_NAME_LENGTH = 128  # of a user whom a gateway names
HASHED = "~"  # starts a name that stands for one which cannot be shown
HASH_LENGTH = 24  # hexadecimal digits


async def authorise(context: Context, headers: MultiMapping[str], client: Hashable) -> Caller:
    """Return the caller whose key a request shows, or raise a 401.

    `client` tells apart those who share --api-key.
    """
    settings = context.settings
    # A user's own key goes first, since a client may still send the team's key in its other header.
    if user := await _user_with_key(context, headers):
        return user
    tenants = [tenant for tenant in settings.tenants if has_key(headers, tenant.key)]
    if settings.api_key is not None and has_key(headers, settings.api_key):
        return as_named(Caller(client=client), headers, settings)
    if tenants:
        tenant = tenants[0]
        return as_named(Caller(tenant, tenant.name, client=tenant.name), headers, settings)
    if has_key(headers, context.tenancy.own_key):
        return Caller(client=client)

    if any(map(context.tenancy.keys.may_be_new, offered_keys(headers))):
        await context.state.sync()  # another replica may have made it a moment ago
        if user := await _user_with_key(context, headers):
            return user
        if context.state.status == "offline":  # on a 401, a client would give its key up
            message = "This replica does not know that key, and cannot reach Redis to ask."
            raise unavailable("key_unchecked", message)
    message = "Milepost needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise ProxyError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


async def is_still_let_in(context: Context, headers: MultiMapping[str]) -> bool:
    """Tell whether the key with which a connection was opened would open another now."""
    if not context.settings.guarded:
        return True
    try:
        await authorise(context, headers, client=None)
    except ProxyError:
        return False
    return True


def as_named(gateway: Caller, headers: MultiMapping[str], settings: Settings) -> Caller:
    """Return the user whom a caller names in --user-header, or that caller if it names none."""
    if settings.user_header is None:
        return gateway
    # A gateway that adds its header to a client's own puts it last.
    name = headers.getall(settings.user_header, [""])[-1].strip()
    if not name:
        return gateway
    can_be_shown = name.isprintable() and len(name) <= MAX_NAME_LENGTH
    if not can_be_shown or name.startswith((HASHED, OTHERS)):
        name = HASHED + hash_of(name)[:HASH_LENGTH]
    return _user(gateway.tenant, name, by_header=True)


def user_metrics(context: Context, headers: Mapping[str, str]) -> bytes:
    """Return the metrics that name users, or nothing to a scraper that may not know of them.

    It must show the admin key or --metrics-key, if there is either. No client's key will do, since
    colleagues and tenants may not see each other's usage.
    """
    settings = context.settings
    keys = [key for key in (settings.admin_key, settings.metrics_key) if key]
    if keys and not any(has_key(headers, key) for key in keys):
        return b""
    return context.tenancy.meter.render()


async def _user_with_key(context: Context, headers: Mapping[str, str]) -> Caller | None:
    """Return the user whose valid key a request shows, or None."""
    key = _user_key(context, headers)
    if key and not context.warm.is_set():
        await context.state.sync()  # it may have been revoked while this replica was stopped
        key = _user_key(context, headers)
    if key is None:
        return None
    if not key.tenant:
        return _user(None, key.user)
    for tenant in context.settings.tenants:  # a made key may have outlived its tenant
        if tenant.name == key.tenant:
            return _user(tenant, key.user)
    return None


def _user_key(context: Context, headers: Mapping[str, str]) -> UserKey | None:
    for offered in offered_keys(headers):
        if offered and (key := context.tenancy.keys.find(offered)):
            return key
    return None


def _user(tenant: Tenant | None, name: str, *, by_header: bool = False) -> Caller:
    tenant_name = ""
    if tenant:
        tenant_name = tenant.name
    return Caller(tenant, tenant_name, client=(tenant_name, name), user=name, by_header=by_header)
