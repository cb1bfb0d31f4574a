"""The ways in which a llama.cpp server may have been started, given what the settings say of it."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from milepost.config import MIB
from milepost.engines.llamacpp.cache.prompt_cache import UNLIMITED
from milepost.engines.llamacpp.cache.rules import SIMILARITY, SlotRules

if TYPE_CHECKING:
    from milepost.engines.llamacpp.options import LlamaOptions

AUTO_SLOTS = 4  # what the server takes when it is not given -np, along with a unified KV pool


def guesses(options: "LlamaOptions", n_slots: int, context: int | None = None) -> list[SlotRules]:
    """List the rules under each value of the flags that are unknown, the likeliest first."""
    similarities = [SIMILARITY, 0.0]
    if options.slot_prompt_similarity is not None:
        similarities = [options.slot_prompt_similarity]
    likely_unified = n_slots == AUTO_SLOTS
    pools = [likely_unified, not likely_unified]
    if options.kv_unified is not None:
        pools = [options.kv_unified]
    caches = [True, False]
    if options.cache_ram is not None:
        caches = [options.cache_ram != 0]

    known = _known_rules(options)
    found = []
    for similarity, is_unified, has_cache in product(similarities, pools, caches):
        saves_idle = has_cache and options.cache_idle_slots and n_slots > 1
        guess = replace(
            known,
            prompt_cache=has_cache,
            saves_idle=saves_idle,
            clears_idle=saves_idle and is_unified,
            similarity=similarity,
        )
        found.append(guess)

    idle_slots_stay = not any(guess.clears_idle for guess in found)
    if options.kv_unified and idle_slots_stay:  # so Milepost has to make room in the pool
        found = [replace(guess, pool=context or 0) for guess in found]
    return list(dict.fromkeys(found))


def _known_rules(options: "LlamaOptions") -> SlotRules:
    """Return the rules that the backend's settings fix, with defaults for all the rest."""
    rules = SlotRules(
        checkpoints=options.ctx_checkpoints,
        min_step=options.checkpoint_min_step,
        batch=options.batch_size,
        ubatch=options.ubatch_size,
    )
    if not options.cache_ram:
        return rules
    if options.cache_ram < 0:
        return replace(rules, cache_bytes=UNLIMITED)
    return replace(rules, cache_bytes=options.cache_ram * MIB)
