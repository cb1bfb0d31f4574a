"""Keep tenants' caches apart: by the engine's salt, by backend, or by slot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import structlog

from milepost.config import Settings
from milepost.core.errors import ProxyError
from milepost.fleet.pools import Backend, Pool
from milepost.gateway.exchange import Attempt, Exchange
from milepost.state.grants import Occupancy, grant, tenants_by_backend, to_grant
from milepost.state.local import State

log = structlog.get_logger()

NO_BACKEND = (
    "Every backend of this model is another tenant's, and its engine cannot keep two tenants' caches apart."
    " Add a backend, or list those who may share one under `tenants` in its [[backend]] table."
)


@dataclass(frozen=True, slots=True)
class Tenancy:
    """Applies only where there are tenants. Whoever uses --api-key then counts as one more, whose name is empty."""

    settings: Settings
    state: State
    clock: Callable[[], float]

    async def pool_for(self, name: str, pool: Pool) -> Pool:
        """Narrow a pool to the backends that a tenant may use, and give it some if it is owed any."""
        if self._owed(name, pool):
            await self.state.sync()  # another replica may have given them away
            for backend in self._owed(name, pool):
                self.state.record(grant(backend, name, self.clock()))
                log.info("backend given to a tenant", backend=backend, tenant=name)
            await self.state.sync()
        if not (backends := self.open_to(name, pool)):
            raise ProxyError(403, "no_backend_for_tenant", NO_BACKEND)
        return replace(pool, backends=backends)

    async def check_owner(self, exchange: Exchange) -> None:
        """Refuse a request that names another tenant's response, just as one that names nobody's."""
        name, responses = exchange.tenant_name, self.state.ledger.responses
        chosen = exchange.fields.get("request_id")  # vLLM stores a response under it, in place of any other
        if exchange.response_id and exchange.response_id not in responses:
            await self.state.sync()
        named = responses.get(exchange.response_id or "")
        replaced = responses.get(chosen) if isinstance(chosen, str) else None
        if (exchange.response_id and (named is None or named.tenant != name)) or (replaced and replaced.tenant != name):
            raise ProxyError(404, "response_not_found", "No response has that id.")

    def open_to(self, tenant: str, pool: Pool) -> list[Backend]:
        granted = {each.backend: each.admits(tenant) for each in self._occupancies(pool.backends)}
        return [each for each in pool.backends if granted.get(each.name, _is_listed(tenant, each))]

    def is_shared(self, *backends: Backend) -> bool:
        return any(each.shared for each in self._occupancies([*backends]))

    async def fields(self, exchange: Exchange, attempt: Attempt) -> Mapping[str, Any]:
        """Give the fields that keep a request from other tenants' caches. They override the client's own."""
        if exchange.pool is None or (exchange.http.content_type == "multipart/form-data" and not exchange.dialect):
            return {}
        engine = attempt.backend.engine
        if engine.salts and exchange.tenant:
            fields = engine.salt_fields(exchange.fields, exchange.tenant.key)
        elif self.is_shared(attempt.backend):
            fields = await engine.isolate(
                attempt.lease, exchange.fields, exchange.dialect.name if exchange.dialect else ""
            )
        else:
            return {}
        if not exchange.fields:
            raise ProxyError(400, "invalid_json", "The body must be a JSON object.")
        return fields

    def _owed(self, tenant: str, pool: Pool) -> list[str]:
        everyone = [each.name for each in self.settings.tenants] + [""] * (self.settings.api_key is not None)
        has_other = any(_is_listed(tenant, each) for each in pool.backends if not _needs_grant(each))
        return to_grant(tenant, everyone, self._occupancies(pool.backends), has_other)

    def _occupancies(self, backends: list[Backend]) -> list[Occupancy]:
        given = tenants_by_backend(self.state.ledger.overrides.of("tenant").values())
        return [
            Occupancy(each.name, given.get(each.name, ()), each.engine.isolates_slots)
            for each in backends
            if _needs_grant(each)
        ]


def _needs_grant(backend: Backend) -> bool:
    return not backend.engine.salts and not backend.settings.tenants


def _is_listed(tenant: str, backend: Backend) -> bool:
    return not backend.settings.tenants or tenant in backend.settings.tenants
