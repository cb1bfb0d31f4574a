"""Who may ask for inference, and as which tenant."""

import hmac
from collections.abc import Mapping
from typing import Any

from milepost.config import Settings, Tenant
from milepost.dialects.request import utf8
from milepost.gateway.headers import has_key
from milepost.gateway.refusal import Refusal


def authorise(headers: Mapping[str, str], settings: Settings) -> Tenant | None:
    """None for the holder of --api-key. Every key is compared, so that the time taken tells nothing."""
    tenants = [tenant for tenant in settings.tenants if has_key(headers, tenant.key)]
    if settings.api_key is not None and has_key(headers, settings.api_key):
        return None
    if tenants:
        return tenants[0]
    message = "Milepost needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


def has_any_key(headers: Mapping[str, str], settings: Settings) -> bool:
    keys = [settings.api_key, settings.admin_key, *(tenant.key for tenant in settings.tenants)]
    matches = [has_key(headers, key) for key in keys if key]
    return any(matches)


def salt_for(tenant: Tenant, fields: Mapping[str, Any]) -> str:
    """From the key, since a caller could name another's salt. The caller's own still divides the tenant's cache."""
    own = utf8(str(fields.get("cache_salt") or ""))
    return hmac.digest(tenant.key.encode(), b"cache_salt\0" + own, "sha256").hex()
