"""Keep tenants' caches apart, in one of three ways, none of which rests on a prediction.

A *salt* puts a request in its tenant's own part of the cache. *Slot isolation* erases a slot between two tenants, on an
engine with no other cache. Any other cache is *granted*: it serves only those who own all that is in it.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import structlog

from milepost.config import Settings
from milepost.core.errors import ProxyError, unavailable
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.request import Lease
from milepost.engines.base import CacheUse
from milepost.fleet.cache_users import CacheUsers
from milepost.fleet.pools import Backend, Fleet, Pool
from milepost.fleet.slot_isolation import SlotIsolation
from milepost.gateway.exchange import Attempt, Exchange, NotServed
from milepost.state.grants import to_grant
from milepost.state.local import State
from milepost.state.slot_users import slot_of

log = structlog.get_logger()

USUAL_PATH = "/v1/chat/completions"
NO_BACKEND = (
    "No backend of this model can keep this tenant's cache apart on this route: each is another tenant's, or may still"
    " hold another's prompts."
)
WAY_OUT = (
    "Start llama.cpp with --cache-ram 0 and --slot-save-path DIR, so that tenants can share it. Otherwise run a backend"
    " for each tenant, name the tenant under `tenants` in its table, and restart the engine while Milepost runs."
)


class Tenancy:
    """Whoever uses --api-key beside tenants counts as one more, whose name is empty."""

    def __init__(self, settings: Settings, fleet: Fleet, state: State, users: CacheUsers) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._users = users
        self._slots = SlotIsolation(state)
        self._granting = asyncio.Lock()
        self._review_due = asyncio.Event()
        self._unserved: dict[str, list[str]] = {}  # by model: the tenants that the log has warned of

    def applies(self, pool: Pool) -> bool:
        """Tell whether a pool's caches must be kept apart. They must still, once the last tenant has been removed."""
        if self._settings.tenants:
            return True
        return self._settings.guarded and any(map(self._users.has_served_tenants, pool.backends))

    def note_probe(self, backend: Backend) -> None:
        self._users.note_probe(backend)
        if self._settings.tenants:
            self._review_due.set()

    async def review(self) -> None:
        """Test each new process before a tenant's request needs it, and warn of tenants whom nothing can serve."""
        try:
            while True:
                await self._review_due.wait()
                self._review_due.clear()
                for pool in self._fleet.pools:
                    await self._test(pool.backends, USUAL_PATH)
                pools = [pool for pool in self._fleet.pools if all(backend.usable for backend in pool.backends)]
                unserved = {pool.model: self._without_backend(pool) for pool in pools}
                for model, tenants in unserved.items():
                    if tenants and tenants != self._unserved.get(model):
                        log.warning("some tenants cannot be served", model=model, tenants=tenants, fix=WAY_OUT)
                self._unserved = unserved
        finally:
            self._slots.close()

    async def pool_for(self, exchange: Exchange, pool: Pool) -> Pool | None:
        """Narrow a pool to the backends that a request's tenant may use, and grant it those that it is owed.

        Return None if it has none yet, since a backend is down or untested, or since Redis is away.
        """
        tenant, path = exchange.tenant_name, exchange.path
        listed = [backend for backend in pool.backends if _is_listed(tenant, backend)]
        await self._test(listed, path)
        if self._owed(tenant, pool, path):
            await self._grant(tenant, pool, path)
        if backends := self.open_to(exchange, pool):
            return replace(pool, backends=backends)
        undecided = any(not backend.usable or backend.engine.isolates_slots is None for backend in listed)
        if undecided or self._owed(tenant, pool, path):
            return None
        raise ProxyError(403, "no_backend_for_tenant", f"{NO_BACKEND} {WAY_OUT}")

    def open_to(self, exchange: Exchange, pool: Pool) -> list[Backend]:
        return [backend for backend in pool.backends if self._admits(backend, exchange)]

    def isolates(self, pool: Pool) -> bool:
        """Tell whether a request to this pool may be sent to a slot that tenants take turns in."""
        return any(backend.engine.isolates_slots for backend in pool.backends) and self.applies(pool)

    def salt_key(self, exchange: Exchange) -> str | None:
        """Return the secret from which a request's salt is derived, or None if it gets no salt."""
        if exchange.tenant:
            return exchange.tenant.key
        return self._settings.api_key if self._settings.tenants else None

    async def check_owner(self, exchange: Exchange) -> None:
        """Refuse a request that names another tenant's response, just as one that names nobody's."""
        name, responses = exchange.tenant_name, self._state.ledger.responses
        chosen = exchange.fields.get("request_id")  # vLLM stores a response under it, in place of any other
        if exchange.response_id and exchange.response_id not in responses:
            await self._state.sync()
        named = responses.get(exchange.response_id or "")
        replaced = responses.get(chosen) if isinstance(chosen, str) else None
        if (exchange.response_id and (named is None or named.tenant != name)) or (replaced and replaced.tenant != name):
            raise ProxyError(404, "response_not_found", "No response has that id.")

    async def wait_for_slot(self, attempt: Attempt) -> None:
        request = attempt.lease.request
        if request and request.isolated and attempt.backend.engine.isolates_slots:
            await self._slots.wait_for_slot(attempt.lease)

    async def fields(self, exchange: Exchange, attempt: Attempt) -> Mapping[str, Any] | None:
        """Return the fields that keep a request from other tenants' caches, and that override the client's own.

        None means that the backend must be chosen again: the settings or the engine have changed since it was.
        """
        backend, tenant = attempt.backend, exchange.tenant_name
        use = backend.engine.cache_use(exchange.path)
        if exchange.pool is None or use is CacheUse.NONE:
            return {}
        if not self.applies(exchange.pool):
            self._users.add(backend, tenant)
            return {}
        if not self._admits(backend, exchange):
            return None
        if use is CacheUse.SALTED and (key := self.salt_key(exchange)):
            _require_object(exchange)
            return backend.engine.salt_fields(exchange.fields, key)
        if backend.engine.isolates_slots:
            _require_object(exchange)
            return await self._slot_fields(exchange, attempt)
        self._users.add(backend, tenant)
        return {}

    async def may_extend(self, pool: Pool, backend: Backend, lease: Lease) -> bool:
        """Tell whether Milepost itself may add a tenant's tokens to a lease's slot, with no erase and no new grant.

        Raises StepFailed.
        """
        assert lease.request is not None
        if not self.applies(pool):
            return True
        if not _is_listed(lease.request.tenant, backend) or backend.engine.isolates_slots is None:
            return False
        if not backend.engine.isolates_slots:
            return self._users.occupancy(backend).admits(lease.request.tenant)
        is_own = lease.request.isolated and self._state.ledger.slot_users.is_own(lease)
        return is_own and self._slots.stays_own(lease) and await self._slots.clean_slot(lease, backend)

    async def _slot_fields(self, exchange: Exchange, attempt: Attempt) -> Mapping[str, Any] | None:
        lease, backend = attempt.lease, attempt.backend
        if lease.request is None:
            raise unavailable("no_backend", "No slot could be chosen for this tenant.")
        if not lease.request.isolated:
            return None
        self._users.add_isolated(backend, exchange.tenant_name)
        try:
            if not await self._slots.clean_slot(lease, backend):
                return None
        except Unreachable as error:
            raise NotServed("no connection", unreachable=error.__cause__) from error
        except StepFailed as error:
            raise unavailable("no_backend", f"Backend {backend.name} did not erase its slot ({error}).") from None
        return backend.engine.slot_fields(exchange.fields, slot_of(lease), reuses=self._slots.stays_own(lease))

    def _admits(self, backend: Backend, exchange: Exchange) -> bool:
        if not _is_listed(exchange.tenant_name, backend):
            return False
        if backend.engine.cache_use(exchange.path) is not CacheUse.SHARED:
            return True
        if backend.engine.isolates_slots is None:  # it is not tested yet, and an unloaded model has to be loaded first
            return backend.unloaded
        if backend.engine.isolates_slots:
            return exchange.dialect is not None  # other routes cannot name a slot
        return self._users.occupancy(backend).admits(exchange.tenant_name)

    async def _test(self, backends: Sequence[Backend], path: str) -> None:
        untested = [backend for backend in backends if backend.engine.isolates_slots is None]
        shared = [backend for backend in untested if backend.engine.cache_use(path) is CacheUse.SHARED]
        await asyncio.gather(*map(self._slots.test, shared))

    def _owed(self, tenant: str, pool: Pool, path: str) -> list[Backend]:
        granted = {backend.name: backend for backend in pool.backends if _needs_grant(backend, path)}
        if not granted:
            return []
        occupancies = [self._users.occupancy(backend) for backend in granted.values()]
        return [granted[name] for name in to_grant(tenant, self._users.everyone, occupancies)]

    async def _grant(self, tenant: str, pool: Pool, path: str) -> None:
        """Claim the backends that a tenant is owed, and withdraw from any that another replica has claimed too."""
        async with self._granting:
            await self._state.sync()
            if self._state.status == "offline":
                return
            claimed = self._owed(tenant, pool, path)
            for backend in claimed:
                self._users.add(backend, tenant)
            await self._state.sync()
            for backend in claimed:
                if self._state.status != "offline" and self._users.occupancy(backend).admits(tenant):
                    log.info("backend given to a tenant", backend=backend.name, tenant=tenant)
                else:
                    self._users.withdraw(backend, tenant)

    def _without_backend(self, pool: Pool) -> list[str]:
        """List the tenants who have no backend in a pool, unless there is a free one for each."""
        waiting = []
        occupancies = [self._users.occupancy(b) for b in pool.backends if _needs_grant(b, USUAL_PATH)]
        for tenant in self._users.everyone:
            listed = [backend for backend in pool.backends if _is_listed(tenant, backend)]
            shares_one = any(not _needs_grant(backend, USUAL_PATH) for backend in listed)
            if not shares_one and not any(occupancy.admits(tenant) for occupancy in occupancies):
                waiting.append(tenant or "--api-key")
        free = sum(occupancy.is_free for occupancy in occupancies)
        return waiting if len(waiting) > free else []


def _needs_grant(backend: Backend, path: str) -> bool:
    return backend.engine.cache_use(path) is CacheUse.SHARED and backend.engine.isolates_slots is False


def _is_listed(tenant: str, backend: Backend) -> bool:
    return not backend.settings.tenants or tenant in backend.settings.tenants


def _require_object(exchange: Exchange) -> None:
    if not exchange.fields:
        raise ProxyError(400, "invalid_json", "The body must be a JSON object.")
