"""Work out a request's *scope*: all that keeps it from sharing a cache with an equal prompt.

That is its model, its tenant, and fields such as `cache_salt` and `lora`. A scope is a string of
bytes, whose hash is the key of the prompt's first block. So its spelling must never change.
"""

import json
from functools import lru_cache

from milepost.dialects import Dialect
from milepost.dialects.request import SCOPE_FIELDS, Json, child

SCOPE_BREAK = b"\0"  # between the two blocks of a tenant's scope; JSON never holds it

_FIELDS_THAT_SCOPE = frozenset([*SCOPE_FIELDS, "extra_params"])


def scope_of(model: str, tenant: str, dialect: Dialect, body: Json) -> bytes:
    """Return a request's scope."""
    if _FIELDS_THAT_SCOPE.isdisjoint(body):
        return _plain_scope(model, tenant)

    parts: list[object] = [model, tenant]
    parts += [body.get(field) or None for field in SCOPE_FIELDS]
    # These are listed apart, since some dialects obey them in place of those at the top.
    extra = child(body, "extra_params")
    for field in SCOPE_FIELDS:
        is_set = extra.get(field) or body.get(field)
        if field in extra and is_set:
            parts.append((field, extra[field]))
    # The same `lora` may be ignored in this dialect, and obeyed in another.
    requested_adapters = extra.get("lora", body.get("lora"))
    if requested_adapters != dialect.adapters(body):
        parts.append(dialect.name)

    chosen = json.dumps(parts).encode()
    if tenant:
        return scope_within(_plain_scope(model, tenant), chosen)
    return chosen


def scope_within(tenant_scope: bytes, chosen: bytes) -> bytes:
    """Return a scope of two blocks: the tenant's own, and then one for what its client has chosen.

    Keys are short. If both were in one block, a client could search for a salt that gives another
    tenant's key.
    """
    if not chosen:
        return tenant_scope
    return tenant_scope + SCOPE_BREAK + chosen


@lru_cache(maxsize=256)
def _plain_scope(model: str, tenant: str) -> bytes:
    """Return the scope of a request that sets none of the scoping fields."""
    unset_fields = [None] * len(SCOPE_FIELDS)
    return json.dumps([model, tenant, *unset_fields]).encode()
