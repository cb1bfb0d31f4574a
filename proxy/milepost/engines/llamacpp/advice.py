"""What `llama-server`'s own flags have to do with a cache miss."""

import re
from collections.abc import Iterator, Sequence

from xxhash import xxh32_intdigest

from milepost.engines.llamacpp import flags
from milepost.engines.llamacpp.options import LlamaOptions

UNLIMITED_CACHE_RAM = -1
_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")


def fixes_for(kind: str, options: LlamaOptions, *, has_ram_tier: bool) -> Iterator[str]:
    """Yield a sentence for each flag that would help against a kind of miss.

    With the RAM tier, --cache-ram would turn that off. And a shorter step between checkpoints would
    push the early ones out of the short list that the engine then keeps.
    """
    if kind == "no_checkpoint" and options.ctx_checkpoints == 0:
        yield "Start the engine with --ctx-checkpoints above 0."
    elif has_ram_tier:
        return
    elif kind == "no_checkpoint" and options.checkpoint_min_step:
        step = options.checkpoint_min_step
        yield f"A --checkpoint-min-step below {step} makes the engine keep more."
    elif kind == "evicted" and options.cache_ram != UNLIMITED_CACHE_RAM:
        yield "A larger --cache-ram lets the engine keep more."


def state_flags(command: Sequence[str]) -> dict[str, int]:
    """Return a command's flags that change the computed state, each with a hash of its values."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in command:
        if _FLAG.fullmatch(word):
            current = values.setdefault(word, [])
        else:
            current.append(word)
    return {
        name: xxh32_intdigest(ascii(words).encode())
        for name, words in values.items()
        if not flags.is_harmless(flags.plain_name(name))
    }
