"""Turn an identified request into what routing needs."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.cache.mirror import Ask
from milepost.config import Settings, Tenant
from milepost.core.prompt import Prompt
from milepost.dialects import Dialect
from milepost.dialects.priming import tools_alone
from milepost.dialects.request import utf8
from milepost.engines.llama_fields import engine_fields
from milepost.engines.sightings import sightings
from milepost.engines.strata import client_pin
from milepost.gateway.access import salt_for
from milepost.gateway.fleet import Pool
from milepost.gateway.headers import conversation_id, is_side_request
from milepost.prompts import Identity
from milepost.routing.choice import Demand
from milepost.routing.threads import Turn

BYTES_PER_TOKEN = 4
PRIMER_SLACK = 256  # tokens of a primer that the request itself may lack
STRATA_HINTS = {"strata_prefix", "strata_checkpoint"}


async def identify(
    pool: Pool,
    dialect: Dialect,
    fields: Mapping[str, Any],
    headers: Mapping[str, str],
    tenant: Tenant | None,
    settings: Settings,
    request: str = "",
    isolated: bool = False,
) -> tuple[Identity, Demand]:
    """Raises Uninterpretable."""
    name = tenant.name if tenant else ""
    identity = await pool.identifier.identify(dialect, fields, name)
    # As the engine will see it, so that its events match.
    salted = {**fields, "cache_salt": salt_for(tenant, fields)} if tenant else fields
    ask, turn = _ask_for(identity, dialect.name, salted, headers, settings.steer != "off", pool)
    prompt = identity.prompt
    if isolated:
        ask = replace(ask, isolated=True)
    elif (
        settings.steer == "store"
        and prompt.first_turn_end >= prompt.last_message_end
        and (cut := tools_alone(dialect.name, fields))
    ):
        primer = (await pool.identifier.identify(dialect, cut, name)).prompt
        if primer.tokens - primer.common(prompt) <= PRIMER_SLACK:  # or the template writes the tools further on
            ask = replace(ask, primer=primer.tokens)
    return identity, Demand(ask, turn, request, name, identity.traits)


def _ask_for(
    identity: Identity,
    dialect: str,
    fields: Mapping[str, Any],
    headers: Mapping[str, str],
    hints: bool,
    pool: Pool,
) -> tuple[Ask, Turn]:
    prompt = identity.prompt
    label = conversation_id(headers)
    key = xxh3_64_intdigest(utf8(label) + prompt.cut(prompt.system_end).keys) if label else None
    turn = Turn(identity.message_hashes, key, is_side_request(headers), prompt.chain)
    own = engine_fields(dialect, fields)
    slot = own.get("id_slot")
    # Several completions at once take several slots, which one hint cannot name.
    single = own.get("n") in (None, 1) and own.get("n_cmpl") in (None, 1)
    ask = Ask(
        prompt,
        turn.last_message_hash,
        identity.exact,
        slot=slot if type(slot) is int and slot >= 0 else None,
        may_hint=hints and single and "id_slot" not in own,
        use_cache=own.get("cache_prompt") is not False,
        route=dialect,
        model=pool.model,
        media=identity.media,
        user_last=_last_role(fields) == "user",
        side=turn.side,
        steers=hints and not fields.keys() & STRATA_HINTS,
        pin=client_pin(fields, prompt) if "strata_prefix" in fields else None,
        fleeting=fields.get("strata_checkpoint") is False,
        requantised=fields.get("kv_bits") is not None,
        sightings=sightings(pool.backends, pool.model, identity, fields),
        user_starts=identity.user_starts,
    )
    return ask, turn


def _last_role(fields: Mapping[str, Any]) -> object:
    messages = fields.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    return last.get("role") if isinstance(last, dict) else None


def opaque_demand(body: bytes) -> Demand:
    """A prompt that could not be read still takes a slot and overwrites it. It matches only itself."""
    ends = array("I", [len(body) // BYTES_PER_TOKEN + 1])
    return Demand(Ask(Prompt(xxh32_digest(body, seed=2), ends), exact=False))
