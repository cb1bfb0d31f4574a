"""When a request may use llama.cpp's cache on a server that several tenants share.

The engine has no salt. It looks beyond a named slot, in its prompt cache, only if the prompt shares too little with
that slot. So a request may resume if it names a slot of its own with which it shares enough, and else must not.
"""

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask

SIMILARITY = 0.1  # the engine's default --slot-prompt-similarity
SAVE_BELOW = 0.5  # a request that would keep less of its slot makes the engine consult the prompt cache
MARGIN = 8  # tokens


def stays_in_slot(ask: Ask, held: Entry | None, length: int = 0, similarity: float = SIMILARITY) -> bool:
    """`length` is the slot's, if the engine has given it. Keys include the tenant, so another's prompt shares none."""
    if held is None or not (ask.exact and held.exact and ask.may_hint):
        return False
    common = held.common(ask.prompt) - MARGIN
    return common > similarity * ask.prompt.tokens and common >= SAVE_BELOW * max(length, held.length)
