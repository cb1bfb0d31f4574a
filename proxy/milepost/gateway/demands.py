"""Turn an identified request into what routing needs."""

from array import array
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.cache.mirror import Ask
from milepost.cache.prompt import Prompt
from milepost.gateway.headers import conversation_id, is_side_request
from milepost.identify import Identity
from milepost.identify.outline import utf8
from milepost.routing.choice import Demand
from milepost.routing.threads import Turn

BYTES_PER_TOKEN = 4
IGNORES_SLOT = ("messages",)  # llama.cpp drops extra fields on this route in some builds


def demand_for(
    identity: Identity, dialect: str, fields: Mapping[str, Any], headers: Mapping[str, str], hints: bool
) -> Demand:
    prompt = identity.prompt
    label = conversation_id(headers)
    root = prompt.cut(prompt.root).keys
    turn = Turn(identity.outline, xxh3_64_intdigest(utf8(label) + root) if label else None, is_side_request(headers))
    obeyed = dialect not in IGNORES_SLOT
    slot = fields.get("id_slot")
    # Several completions at once take several slots, which one hint cannot name.
    single = fields.get("n") in (None, 1) and fields.get("n_cmpl") in (None, 1)
    ask = Ask(
        prompt,
        turn.tip,
        identity.exact,
        slot=slot if obeyed and type(slot) is int and slot >= 0 else None,
        may_hint=hints and obeyed and single and "id_slot" not in fields,
        use_cache=not obeyed or fields.get("cache_prompt") is not False,
        route=dialect,
        primeable=bool(identity.pieces) and single,
    )
    return Demand(ask, turn)


def opaque_demand(body: bytes) -> Demand:
    """A prompt that could not be read still takes a slot and overwrites it. It matches only itself."""
    ends = array("I", [len(body) // BYTES_PER_TOKEN + 1])
    return Demand(Ask(Prompt(xxh32_digest(body, seed=2), ends), exact=False))
