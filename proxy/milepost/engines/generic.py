"""Any other server with OpenAI's API. It tells nothing about its cache, so the settings say what kind it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.config.kinds import choice, integer
from milepost.config.option import setting
from milepost.core.protocols import Mirror
from milepost.engines.base import BackendInfo, Card, Engine, owned_by
from milepost.engines.entry_mirror import EntryMirror
from milepost.engines.llamacpp.routes import ROUTES as LLAMA_ROUTES
from milepost.engines.llamacpp.routes import public_props
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.paged_mirror import PagedMirror
from milepost.engines.routes import ASSET_FOLDERS, OLLAMA_API, SCORING, Read, Routes
from milepost.engines.strata.engine import StrataOptions
from milepost.engines.strata.mirror import StrataMirror


@dataclass(frozen=True)
class GenericOptions(StrataOptions):
    """Any other compatible server."""

    cache: str = setting(
        "paged",
        choice(("paged", "entries", "chain")),
        "How the cache works. `paged`: shared blocks. `entries`: whole conversations. `chain`: one conversation, "
        "with Strata's `prompt-cache`, `prompt-cache-every`, `prompt-cache-policy` and `prompt-cache-tail`.",
    )
    block_size: int = setting(16, integer(1), "Tokens in a block of a `paged` cache.")
    cache_tokens: int | None = setting(None, integer(1), "Its capacity in tokens.", unset="unknown")
    prompt_cache_entries: int = setting(1, integer(), "Conversations in a cache of `entries`.", raised_to=1)


class Generic(Engine):
    name = "openai"
    options_type = GenericOptions
    options: GenericOptions
    routes = Routes(  # it may be a gateway in front of any engine
        posts=LLAMA_ROUTES.posts | SCORING | OLLAMA_API,
        reads={"/props": Read(public_props), "/version": Read()},
        pages=ASSET_FOLDERS,
    )

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        is_llama = owned_by(cards, "llamacpp")
        self.routes = LLAMA_ROUTES if is_llama else Generic.routes
        n_slots = self.settings.slots or (None if self.options.cache == "paged" else 1)
        return BackendInfo(cards, n_slots, hides_settings=is_llama and self.settings.engine != self.name)

    async def may_take(self, name: str, path: str) -> bool:
        return True  # it may have aliases, as llama-swap does

    def mirror(self, max_entries: int) -> Mirror:
        options, memory_type = self.options, MemoryTypeEstimator.of(self.settings)
        if options.cache == "chain":
            return StrataMirror(options.retention, options.prompt_cache_tail)
        if options.cache == "entries":
            return EntryMirror(memory_type, min(options.prompt_cache_entries, max_entries))
        return PagedMirror(memory_type, options.block_size, options.cache_tokens, max_entries)
