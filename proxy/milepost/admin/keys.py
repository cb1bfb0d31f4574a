"""The routes under /admin/keys, which make, list and revoke users' keys.

The docstring of a class here is published, as in `schemas`.
"""

# ruff: noqa: D101

from typing import Annotated

import msgspec
import structlog
from msgspec import Meta, Struct

from milepost.admin.calls import Call, Route, override, page
from milepost.admin.schemas import Page, Paging
from milepost.config.settings import USER_NAME
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.context import Context
from milepost.state.user_keys import MAX_KEYS, REVOKED, UserKey, hash_of, new_key

log = structlog.get_logger()


# The query of /admin/keys.
class KeyFilter(Paging):
    user: Annotated[str, Meta(description="Only the keys of the users with this name.")] = ""


# A misspelt `tenant` would put the user outside it, so unknown fields are refused.
class KeyRequest(Struct, forbid_unknown_fields=True):
    user: Annotated[str, Meta(pattern=f"^{USER_NAME.pattern}$")]
    tenant: str | None = None


class Key(Struct):
    """`created` is null for a key of the settings."""

    id: str
    user: str
    tenant: str | None
    created: float | None


class ChangedKey(Key):
    """`shared` is false while Redis is away: the other replicas then hear once it is back."""

    shared: bool


class MadeKey(ChangedKey):
    """This is the only time that `key` is shown. `shared` is false while Redis is away."""

    key: str


async def list_keys(context: Context, call: Call) -> Page[Key]:
    """List the users' valid keys, without the keys themselves."""
    valid = context.tenancy.keys.by_hash().values()
    keys = [key for key in valid if call.query.user in ("", key.user)]
    keys.sort(key=lambda key: (key.tenant, key.user, key.created or 0.0, key.id))
    return page(keys, call.query, lambda shown: [Key(*_described(key)) for key in shown])


async def make_key(context: Context, call: Call) -> MadeKey:
    """Make a key for a user, who may have several. Only its hash is kept."""
    wanted: KeyRequest = call.body
    if not USER_NAME.fullmatch(wanted.user):  # the schema's pattern lets a final newline pass
        raise ProxyError(400, "invalid_body", "A user's name has no line break.")
    if wanted.tenant and all(tenant.name != wanted.tenant for tenant in context.settings.tenants):
        raise ProxyError(404, "tenant_not_found", f"No tenant is named {quoted(wanted.tenant)}.")
    # The settings alone say whether a key is needed, so that no revocation can let everyone in.
    if not context.settings.guarded:
        message = "Clients need no key here. Start Milepost with --require-key."
        raise ProxyError(409, "keys_not_required", message)
    overrides = context.state.ledger.overrides.of("key").values()
    if sum(stored.value is not None for stored in overrides) >= MAX_KEYS:
        raise ProxyError(409, "too_many_keys", f"There are {MAX_KEYS} keys. Revoke some first.")

    secret = new_key()
    key = UserKey(wanted.user, wanted.tenant or "", hash_of(secret), context.clock())
    await _record(context, key, msgspec.json.encode(key).decode())
    log.info("key made", user=key.user, tenant=key.tenant or None)
    return MadeKey(*_described(key), shared=_is_shared(context), key=secret)


async def revoke_key(context: Context, call: Call) -> ChangedKey:
    """Revoke a user's key, whether it was made here or is in the settings."""
    for key in context.tenancy.keys.by_hash().values():
        if key.id == call.subject:
            value = None
            if key.created is None:
                value = REVOKED
            await _record(context, key, value)
            log.info("key revoked", user=key.user, tenant=key.tenant or None)
            return ChangedKey(*_described(key), shared=_is_shared(context))
    raise ProxyError(404, "key_not_found", "No key has that id. GET /admin/keys lists them.")


async def _record(context: Context, key: UserKey, value: str | None) -> None:
    """Share a change to a key and put it on disk, so that no crash after the answer undoes it."""
    await override(context, "key", key.id, value)
    for flush in context.state.override_files:
        await flush()


def _described(key: UserKey) -> tuple[str, str, str | None, float | None]:
    """Return the fields of `Key`."""
    return key.id, key.user, key.tenant or None, key.created


def _is_shared(context: Context) -> bool:
    return context.state.status != "offline"


# The handlers log the user, and not the id, from which a weak key of the settings could be guessed.
ROUTES = (
    Route("GET", "/admin/keys", "list_keys", list_keys, KeyFilter),
    Route(
        "POST", "/admin/keys", "make_key", make_key, body=KeyRequest, status=201, is_logged=False
    ),
    Route("DELETE", "/admin/keys/{id}", "revoke_key", revoke_key, is_logged=False),
)
