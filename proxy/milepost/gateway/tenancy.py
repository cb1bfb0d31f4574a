"""Keep tenants' caches apart: by the engine's salt, by backend, or on llama.cpp by slot."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import structlog

from milepost.config import Settings, Tenant
from milepost.core.drivers import StepFailed
from milepost.core.isolation import SIMILARITY, stays_in_slot
from milepost.engines.backend import Backend
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.llamacpp.mirror import LENGTH_SLACK
from milepost.gateway.access import salt_for
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Pool
from milepost.gateway.refusal import Refusal
from milepost.state.claims import Claim
from milepost.state.grants import Occupancy, grant, tenants_by_backend, to_grant
from milepost.state.interface import State

log = structlog.get_logger()

NO_BACKEND = (
    "Every backend of this model is another tenant's, and its engine cannot keep two tenants' caches apart."
    " Add a backend, or list those who may share one under `tenants` in its [[backend]] table."
)


@dataclass(frozen=True, slots=True)
class Tenancy:
    """Whoever uses --api-key counts as one more tenant, whose name is empty."""

    settings: Settings
    state: State
    clock: Callable[[], float]

    async def pool_for(self, tenant: Tenant | None, pool: Pool) -> Pool:
        """Narrow a pool to the backends that a tenant may use, and give it some if it is owed any. Raises Refusal."""
        if not self.settings.tenants:
            return pool
        name = tenant.name if tenant else ""
        if self._owed(name, pool):
            await self.state.sync()  # another replica may have given them away
            for backend in self._owed(name, pool):
                self.state.record(grant(backend, name, self.clock()))
                log.info("backend given to a tenant", backend=backend, tenant=name)
            await self.state.sync()
        if not (backends := self.open_to(name, pool)):
            raise Refusal(403, "no_backend_for_tenant", NO_BACKEND)
        return replace(pool, backends=backends)

    async def check_owner(self, exchange: Exchange) -> None:
        """Refuse a request that names another tenant's response, just as one that names nobody's."""
        if not self.settings.tenants:
            return
        name, responses = exchange.tenant_name, self.state.ledger.responses
        chosen = exchange.fields.get("request_id")  # vLLM stores a response under it, in place of any other
        if exchange.response_id and exchange.response_id not in responses:
            await self.state.sync()
        named = responses.get(exchange.response_id or "")
        replaced = responses.get(chosen) if isinstance(chosen, str) else None
        if (exchange.response_id and (named is None or named.tenant != name)) or (replaced and replaced.tenant != name):
            raise Refusal(404, "response_not_found", "No response has that id.")

    def open_to(self, tenant: str, pool: Pool) -> list[Backend]:
        granted = {each.backend: each.admits(tenant) for each in self._occupancies(pool.backends)}
        return [each for each in pool.backends if granted.get(each.name, _is_listed(tenant, each))]

    def is_shared(self, *backends: Backend) -> bool:
        return bool(self.settings.tenants) and any(each.shared for each in self._occupancies([*backends]))

    async def fields(self, exchange: Exchange, attempt: Attempt, backend: Backend) -> Mapping[str, Any]:
        """Give the fields that keep a request from other tenants' caches. They override the client's own."""
        if exchange.pool is None or (exchange.request.content_type == "multipart/form-data" and not exchange.dialect):
            return {}
        if backend.salts and exchange.tenant:
            fields: dict[str, Any] = {"cache_salt": salt_for(exchange.tenant, exchange.fields)}
        elif not self.is_shared(backend):
            return {}
        elif await _may_resume(attempt.claim, backend, attempt.restored):
            fields = {"id_slot": attempt.claim.bid.offer.hint}
        else:
            fields = {"cache_prompt": False}
            if exchange.dialect and exchange.dialect.name in ("messages", "responses"):
                own = exchange.fields.get("extra_params")
                fields["extra_params"] = {**(own if isinstance(own, dict) else {}), "cache_prompt": False}
        if not exchange.fields:
            raise Refusal(400, "invalid_json", "The body must be a JSON object.")
        return fields

    def _owed(self, tenant: str, pool: Pool) -> list[str]:
        everyone = [each.name for each in self.settings.tenants] + [""] * (self.settings.api_key is not None)
        has_other = any(_is_listed(tenant, each) for each in pool.backends if not _needs_grant(each))
        return to_grant(tenant, everyone, self._occupancies(pool.backends), has_other)

    def _occupancies(self, backends: list[Backend]) -> list[Occupancy]:
        given = tenants_by_backend(self.state.ledger.orders.of("tenant").values())
        return [
            Occupancy(each.name, given.get(each.name, ()), each.is_current_llama)
            for each in backends
            if _needs_grant(each)
        ]


def _needs_grant(backend: Backend) -> bool:
    return not backend.salts and not backend.settings.tenants


def _is_listed(tenant: str, backend: Backend) -> bool:
    return not backend.settings.tenants or tenant in backend.settings.tenants


async def _may_resume(claim: Claim, backend: Backend, restored: bool) -> bool:
    """Check the slot against the engine's own account of it, since a wrong prediction would show another's prompt."""
    ask, offer, plan = claim.demand.ask, claim.bid.offer, claim.bid.plan
    similarity = max(backend.settings.slot_prompt_similarity or 0.0, SIMILARITY)
    if ask is None or not ask.isolated or offer.hint is None or (held := offer.source) is None:
        return False
    if not stays_in_slot(ask, held, similarity=similarity):
        return False
    if plan and plan.restore:
        return restored and stays_in_slot(ask, held, plan.restore.file.tokens, similarity)
    with suppress(StepFailed, IndexError):
        if (length := (await LlamaDriver(backend.link).inspect())[offer.hint]) is not None:
            unchanged = length >= held.length - LENGTH_SLACK and (
                not held.reply or length <= held.length + LENGTH_SLACK
            )
            return unchanged and stays_in_slot(ask, held, length, similarity)
    return False
