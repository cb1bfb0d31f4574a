"""Detect llama.cpp, build its mirror and word its hints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from milepost.cache.entry import Rewind
from milepost.cache.mirror import Mirror
from milepost.config import MIB, BackendSettings
from milepost.core.compat import Capabilities, CompatGroup
from milepost.engines.engine import Card, Description, Hinting, habits_for
from milepost.engines.link import Link
from milepost.engines.llamacpp.driver import LlamaDriver, instance_of
from milepost.engines.llamacpp.estimator import ConfigEstimator
from milepost.engines.llamacpp.probe import probe_capabilities
from milepost.engines.llamacpp.prompt_cache import UNLIMITED
from milepost.engines.llamacpp.routes import ROUTES
from milepost.engines.llamacpp.rules import SlotRules

AUTO_SLOTS = 4  # what the server takes when it is not given -np, along with a unified KV pool
MOST_SLOTS = 256


class LlamaCpp:
    name = "llama.cpp"
    routes = ROUTES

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
            outdated="model_ftype" not in props,  # build_info is no guide
        )

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        # A slot keeps one micro-batch more than the window, and can rewind by that much.
        habits = habits_for(settings, Rewind("window", settings.ubatch_size))
        n_slots = description.slots or 1
        return ConfigEstimator(n_slots, guesses(settings, n_slots, description.outdated), habits)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        ask, slot = hinting.demand.ask, hinting.offer.hint
        return {"id_slot": slot} if ask and ask.may_hint and slot is not None else {}

    def driver(self, link: Link) -> LlamaDriver:
        return LlamaDriver(link)

    async def probe_capabilities(
        self,
        link: Link,
        settings: BackendSettings,
        description: Description,
        groups: Sequence[CompatGroup],
        founder: str,
    ) -> tuple[Capabilities, CompatGroup | None]:
        return await probe_capabilities(self.driver(link), settings, description, groups, founder)


def guesses(settings: BackendSettings, n_slots: int, old_build: bool) -> list[SlotRules]:
    """List the ways that the server may have been started, given what the settings say, the likeliest first."""
    plain = SlotRules(
        checkpoints=settings.ctx_checkpoints,
        min_step=settings.checkpoint_min_step,
        every=settings.checkpoint_every_n_tokens,
        batch=settings.batch_size,
        ubatch=settings.ubatch_size,
        old_build=old_build,
    )
    if settings.cache_ram:
        plain = replace(plain, cache_bytes=UNLIMITED if settings.cache_ram < 0 else settings.cache_ram * MIB)
    similarities = (
        [plain.similarity, 0.0] if settings.slot_prompt_similarity is None else [settings.slot_prompt_similarity]
    )
    pools = [n_slots == AUTO_SLOTS, n_slots != AUTO_SLOTS] if settings.kv_unified is None else [settings.kv_unified]
    caches = [True, False] if settings.cache_ram is None else [settings.cache_ram != 0]
    found = []
    for similarity, unified, cache in product(similarities, pools, caches):
        idle = cache and settings.cache_idle_slots and n_slots > 1
        saves, clears = idle and (unified or not old_build), idle and unified
        found.append(replace(plain, prompt_cache=cache, saves_idle=saves, clears_idle=clears, similarity=similarity))
    return list(dict.fromkeys(found))
