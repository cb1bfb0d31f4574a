"""Keep tenants' caches apart, in one of three ways, none of which rests on a prediction.

- A *salt* puts a request in its tenant's own part of the cache.
- *Slot isolation* erases a slot between two tenants, on an engine with no other cache.
- Any other cache is *granted*: it serves only those who own all that is in it.

Whoever has a key of no tenant's, such as --api-key, counts as one more, whose name is empty. Users
share their tenant's cache, so only their stored responses are kept apart here.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import structlog

from milepost.config import Settings, Tenant
from milepost.core.errors import ProxyError, unavailable
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.request import Lease
from milepost.engines.base import CacheUse
from milepost.fleet.cache_users import ANYONE, CacheUsers
from milepost.fleet.pools import Backend, Fleet, Pool
from milepost.fleet.slot_isolation import SlotIsolation
from milepost.gateway.exchange import Attempt, Caller, Exchange, NotServed
from milepost.gateway.metering import Meter
from milepost.state.grants import to_grant
from milepost.state.local import State
from milepost.state.slot_users import slot_of

log = structlog.get_logger()

USUAL_PATH = "/v1/chat/completions"  # by which backends are judged before any request has come
NO_BACKEND = (
    "No backend of this model can keep this tenant's cache apart on this route: each is another"
    " tenant's, or may still hold another's prompts."
)
WAY_OUT = (
    "Start llama.cpp with --cache-ram 0 and --slot-save-path DIR, so that tenants can share it."
    " Otherwise run a backend for each tenant, name the tenant under `tenants` in its table, and"
    " restart the engine while Milepost runs."
)


def tenant_secret(tenant: Tenant | None, settings: Settings) -> str | None:
    """Return the key that only a request's tenant knows, or None if there is no such key."""
    if tenant:
        return tenant.key
    if settings.tenants:
        return settings.api_key
    return None


class Tenancy:
    """Decides which backends a tenant may use, and what keeps its requests apart there."""

    def __init__(
        self, settings: Settings, fleet: Fleet, state: State, users: CacheUsers, meter: Meter
    ) -> None:
        self.keys = users.keys
        self.meter = meter
        self.own_key = secrets.token_hex(32)  # with which Milepost calls itself, as no tenant
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._users = users
        self._slots = SlotIsolation(state)
        self._granting = asyncio.Lock()
        self._review_due = asyncio.Event()
        self._unserved: dict[str, list[str]] = {}  # by model: the tenants that the log has named

    @property
    def tells_callers_apart(self) -> bool:
        """Tell whether there are tenants or users, so that it matters whose a request is."""
        settings = self._settings
        return bool(settings.tenants or settings.user_header) or self.keys.have_existed

    @property
    def has_only_tenants(self) -> bool:
        """Tell whether every client is of some tenant."""
        return bool(self._settings.tenants) and ANYONE not in self._users.everyone

    def applies(self, pool: Pool) -> bool:
        """Tell whether a pool's caches must be kept apart.

        They must still, once the last tenant has been removed.
        """
        if self._settings.tenants:
            return True
        return self._settings.guarded and any(map(self._users.has_served_tenants, pool.backends))

    def isolates(self, pool: Pool) -> bool:
        """Tell whether a request to this pool may be sent to a slot that tenants take turns in."""
        can_isolate = any(backend.engine.isolates_slots for backend in pool.backends)
        return can_isolate and self.applies(pool)

    def salt_key(self, caller: Caller) -> str | None:
        """Return the secret from which a caller's salt is derived, or None if it gets no salt.

        Users of no tenant need one too, since routes that ignore the salt put a tenant's prompts
        in the unsalted part of the cache. Without --api-key, theirs comes from the admin key.
        """
        settings = self._settings
        if not settings.tenants and not caller.tenant:
            return None
        return tenant_secret(caller.tenant, settings) or settings.admin_key or self.own_key

    # Between requests

    def note_probe(self, backend: Backend) -> None:
        """Note that a backend has answered a probe, perhaps as a new process."""
        self._users.note_probe(backend)
        if self._settings.tenants:
            self._review_due.set()

    async def review(self) -> None:
        """Test each new process before a request needs it, and warn of tenants without a backend.

        This runs until it is cancelled.
        """
        try:
            while True:
                await self._review_due.wait()
                self._review_due.clear()
                for pool in self._fleet.pools:
                    await self._test_isolation(pool.backends, USUAL_PATH)
                self._warn_of_unserved()
        finally:
            self._slots.close()

    def _warn_of_unserved(self) -> None:
        """Log the tenants whom no backend of a model can serve, whenever that list changes."""
        unserved: dict[str, list[str]] = {}
        for pool in self._fleet.pools:
            if all(backend.usable for backend in pool.backends):
                unserved[pool.model] = self._without_backend(pool)
        for model, tenants in unserved.items():
            if tenants and tenants != self._unserved.get(model):
                message = "some tenants cannot be served"
                log.warning(message, model=model, tenants=tenants, fix=WAY_OUT)
        self._unserved = unserved

    def _without_backend(self, pool: Pool) -> list[str]:
        """List the tenants who have no backend in a pool, unless there is a free one for each."""
        grantable = [backend for backend in pool.backends if _needs_grant(backend, USUAL_PATH)]
        occupancies = [self._users.occupancy(backend) for backend in grantable]
        waiting = []
        for tenant in self._users.everyone:
            listed = [backend for backend in pool.backends if _is_listed(tenant, backend)]
            shares_one = any(not _needs_grant(backend, USUAL_PATH) for backend in listed)
            if not shares_one and not any(occupancy.admits(tenant) for occupancy in occupancies):
                waiting.append(tenant or "--api-key")
        free = [occupancy for occupancy in occupancies if occupancy.is_free]
        if len(waiting) <= len(free):
            return []
        return waiting

    # Before a backend is chosen

    async def check_owner(self, exchange: Exchange) -> None:
        """Refuse a request that names another's response, as if it named nobody's."""
        account = exchange.caller.account
        responses = self._state.ledger.responses
        if response_id := exchange.target.response_id:
            if response_id not in responses:
                await self._state.sync()
            named = responses.get(response_id)
            if named is None or named.owner != account:
                raise _response_not_found()
        # vLLM stores a response under this field, in place of any other with that id.
        new_id = exchange.fields.get("request_id")
        if isinstance(new_id, str):
            replaced = responses.get(new_id)
            if replaced and replaced.owner != account:
                raise _response_not_found()

    async def pool_for(self, exchange: Exchange, pool: Pool) -> Pool | None:
        """Narrow a pool to the backends that a request's tenant may use, granting any it is owed.

        Return None if it has none yet, since a backend is down or untested, or since Redis is away.
        Raises a 403 if it will have none.
        """
        tenant = exchange.caller.tenant_name
        path = exchange.path
        listed = [backend for backend in pool.backends if _is_listed(tenant, backend)]
        await self._test_isolation(listed, path)
        if self._owed(tenant, pool, path):
            await self._grant(tenant, pool, path)
        if backends := self.open_to(exchange, pool):
            return replace(pool, backends=backends)
        some_are_down = not all(backend.usable for backend in listed)
        some_are_untested = any(backend.engine.isolates_slots is None for backend in listed)
        if some_are_down or some_are_untested or self._owed(tenant, pool, path):
            return None
        raise ProxyError(403, "no_backend_for_tenant", f"{NO_BACKEND} {WAY_OUT}")

    def open_to(self, exchange: Exchange, pool: Pool) -> list[Backend]:
        """List the backends of a pool that a request may use now, with no new grant."""
        return [backend for backend in pool.backends if self._admits(backend, exchange)]

    def _admits(self, backend: Backend, exchange: Exchange) -> bool:
        """Tell whether a request can be kept from other tenants' prompts on a backend."""
        tenant = exchange.caller.tenant_name
        engine = backend.engine
        if not _is_listed(tenant, backend):
            return False
        if engine.cache_use(exchange.path) is not CacheUse.SHARED:
            return True
        if not _can_keep_apart(tenant, backend):
            return False
        if engine.isolates_slots is None:
            return backend.unloaded  # it is not tested yet, and has to be loaded to be tested
        if engine.isolates_slots:
            return exchange.dialect is not None  # other routes cannot name a slot
        return self._users.occupancy(backend).admits(tenant)

    async def _test_isolation(self, backends: Sequence[Backend], path: str) -> None:
        """Find out whether untested backends with a shared cache can isolate their slots."""
        untested = [backend for backend in backends if backend.engine.isolates_slots is None]
        shared = [backend for backend in untested if _shares_cache(backend, path)]
        await asyncio.gather(*map(self._slots.test, shared))

    def _owed(self, tenant: str, pool: Pool, path: str) -> list[Backend]:
        """List the free backends of a pool that should now be granted to a tenant."""
        grantable = {
            backend.name: backend
            for backend in pool.backends
            if _needs_grant(backend, path) and _can_keep_apart(tenant, backend)
        }
        if not grantable:
            return []
        occupancies = [self._users.occupancy(backend) for backend in grantable.values()]
        return [grantable[name] for name in to_grant(tenant, self._users.everyone, occupancies)]

    async def _grant(self, tenant: str, pool: Pool, path: str) -> None:
        """Claim the backends that a tenant is owed, and give up any that another replica claims."""
        async with self._granting:
            await self._state.sync()
            if self._is_offline():
                return
            claimed = self._owed(tenant, pool, path)
            for backend in claimed:
                self._users.add(backend, tenant)
            await self._state.sync()
            for backend in claimed:
                if not self._is_offline() and self._users.occupancy(backend).admits(tenant):
                    log.info("backend given to a tenant", backend=backend.name, tenant=tenant)
                else:
                    self._users.withdraw(backend, tenant)

    def _is_offline(self) -> bool:
        """Tell whether Redis is away, so that other replicas' claims cannot be seen."""
        return self._state.status == "offline"

    # On the chosen backend

    async def wait_for_slot(self, attempt: Attempt) -> None:
        """Wait until an attempt may use its slot, if tenants take turns in that."""
        request = attempt.lease.request
        if request and request.origin.isolated and attempt.backend.engine.isolates_slots:
            await self._slots.wait_for_slot(attempt.lease)

    async def fields(self, exchange: Exchange, attempt: Attempt) -> Mapping[str, Any] | None:
        """Return the fields that keep a request from other tenants' caches.

        They override the client's own. None means that the backend must be chosen again, because
        the settings or the engine have changed since it was.
        """
        backend = attempt.backend
        tenant = exchange.caller.tenant_name
        cache_use = backend.engine.cache_use(exchange.path)
        if exchange.pool is None or cache_use is CacheUse.NONE:
            return {}
        if not self.applies(exchange.pool):
            self._users.add(backend, tenant)
            return {}
        if not self._admits(backend, exchange):
            return None
        salt_key = self.salt_key(exchange.caller)
        if cache_use is CacheUse.SALTED and salt_key:
            _require_object(exchange)
            return backend.engine.salt_fields(exchange.fields, salt_key)
        if backend.engine.isolates_slots:
            _require_object(exchange)
            return await self._slot_fields(exchange, attempt)
        self._users.add(backend, tenant)
        return {}

    async def _slot_fields(self, exchange: Exchange, attempt: Attempt) -> Mapping[str, Any] | None:
        """Erase an attempt's slot unless it is the tenant's own, and return fields that name it.

        None means that the backend must be chosen again.
        """
        lease = attempt.lease
        backend = attempt.backend
        if lease.request is None:
            raise unavailable("no_backend", "No slot could be chosen for this tenant.")
        if not lease.request.origin.isolated:
            return None
        self._users.add_isolated(backend, exchange.caller.tenant_name)
        try:
            if not await self._slots.clean_slot(lease, backend):
                return None
        except Unreachable as error:
            raise NotServed("no connection", unreachable=error.__cause__) from error
        except StepFailed as error:
            message = f"Backend {backend.name} did not erase its slot ({error})."
            raise unavailable("no_backend", message) from None
        reuses = self._slots.stays_own(lease)
        return backend.engine.slot_fields(exchange.fields, slot_of(lease), reuses=reuses)

    async def may_extend(self, pool: Pool, backend: Backend, lease: Lease) -> bool:
        """Tell whether Milepost itself may add a tenant's tokens to a lease's slot.

        It may only if that takes no erase and no new grant. Raises StepFailed.
        """
        request = lease.request
        assert request is not None
        if not self.applies(pool):
            return True
        if not _is_listed(request.origin.tenant, backend) or backend.engine.isolates_slots is None:
            return False
        if not backend.engine.isolates_slots:
            return self._users.occupancy(backend).admits(request.origin.tenant)
        is_own = request.origin.isolated and self._state.ledger.slot_users.is_own(lease)
        if not is_own or not self._slots.stays_own(lease):
            return False
        return await self._slots.clean_slot(lease, backend)


def _shares_cache(backend: Backend, path: str) -> bool:
    """Tell whether all requests on a route use one cache, which no salt can divide."""
    return backend.engine.cache_use(path) is CacheUse.SHARED


def _needs_grant(backend: Backend, path: str) -> bool:
    """Tell whether a backend is known to have no way of keeping tenants apart on a route."""
    return _shares_cache(backend, path) and backend.engine.isolates_slots is False


def _can_keep_apart(tenant: str, backend: Backend) -> bool:
    """Tell whether a backend's record shows all who could reach a tenant's prompts there.

    If it shares its cache with another backend, only those of no tenant may go on using it.
    """
    return backend.engine.has_own_cache or tenant == ANYONE


def _is_listed(tenant: str, backend: Backend) -> bool:
    """Tell whether a backend's settings allow a tenant. With no list they allow everyone."""
    return not backend.settings.tenants or tenant in backend.settings.tenants


def _require_object(exchange: Exchange) -> None:
    """Refuse a body to which no fields can be added."""
    if not exchange.fields:
        raise ProxyError(400, "invalid_json", "The body must be a JSON object.")


def _response_not_found() -> ProxyError:
    return ProxyError(404, "response_not_found", "No response has that id.")
