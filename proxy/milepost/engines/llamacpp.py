"""llama.cpp's `llama-server`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from milepost.cache.entry import Rewind
from milepost.cache.mirror import Mirror
from milepost.cache.rivals import RivalMirrors
from milepost.cache.slot_rules import UNLIMITED, SlotRules
from milepost.config import MIB, BackendSettings
from milepost.engines.engine import Card, Description, Hinting, habits_for
from milepost.engines.link import Link
from milepost.engines.llamacpp_slots import LlamaSlots, instance_of

AUTO_SLOTS = 4  # what the server takes when it is not given -np, along with a unified KV cache
MOST_SLOTS = 256
USUAL_WINDOW = 512


class LlamaCpp(LlamaSlots):
    name = "llama.cpp"

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not any(card.get("owned_by") == "llamacpp" for card in cards):
            return None
        props = (await link.call("/props")).fields
        slots = props.get("total_slots")
        if not isinstance(slots, int) or not 0 < slots <= MOST_SLOTS:
            return None  # its router mode, or it wants a key that Milepost lacks
        generation = props.get("default_generation_settings")
        context = generation.get("n_ctx") if isinstance(generation, dict) else None
        shape = [card.get("meta") for card in cards]
        return Description(
            cards,
            slots,
            context if isinstance(context, int) else None,
            model=repr((props.get("model_path"), shape, props.get("build_info"), slots, context)),
            instance=instance_of(props),
            asleep=props.get("is_sleeping") is True,
            props=props,
        )

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        slots = description.slots or 1
        # The engine keeps one micro-batch more than the window, and can rewind by that much.
        window = Rewind("window", settings.ubatch_size, settings.ubatch_size + (settings.window or USUAL_WINDOW))
        return RivalMirrors(slots, guesses(settings, slots), habits_for(settings, window))

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        ask, slot = hinting.demand.ask, hinting.offer.hint
        cold = ask and not ask.use_cache and "cache_prompt" not in hinting.fields
        named = ask and ask.may_hint and slot is not None
        return ({"id_slot": slot} if named else {}) | ({"cache_prompt": False} if cold else {})


def guesses(settings: BackendSettings, slots: int) -> list[SlotRules]:
    """The ways that the server may behave, given what the settings say, the likeliest first."""
    plain = SlotRules(
        similarity=settings.slot_prompt_similarity,
        checkpoints=settings.ctx_checkpoints,
        every=settings.checkpoint_every_n_tokens,
        batch=settings.batch_size,
        ubatch=settings.ubatch_size,
    )
    if settings.cache_ram:
        plain = replace(plain, cache_bytes=UNLIMITED if settings.cache_ram < 0 else settings.cache_ram * MIB)
    unified = [slots == AUTO_SLOTS, slots != AUTO_SLOTS] if settings.kv_unified is None else [settings.kv_unified]
    host_cache = [True, False] if settings.cache_ram is None else [settings.cache_ram != 0]
    found = []
    for later in (False, True):
        for host in host_cache:
            for shared in unified:
                idle = host and settings.cache_idle_slots and slots > 1
                parks, empties = idle and (shared or later), idle and shared
                found.append(replace(plain, host_cache=host, parks_idle=parks, empties_idle=empties, by_message=later))
    return list(dict.fromkeys(found))
