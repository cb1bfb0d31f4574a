"""Any other server with OpenAI's API. It tells nothing about its cache, so the settings do."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.config.kinds import choice, integer
from milepost.config.option import setting
from milepost.core.protocols import Mirror
from milepost.engines.base import BackendInfo, Card, Engine, owned_by
from milepost.engines.llamacpp.routes import ROUTES as LLAMA_ROUTES
from milepost.engines.llamacpp.routes import public_props
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.engines.routes import ASSET_FOLDERS, OLLAMA_API, SCORING, Read, Routes
from milepost.engines.strata.engine import StrataOptions
from milepost.engines.strata.mirror import StrataMirror


@dataclass(frozen=True)
class GenericOptions(StrataOptions):
    """Any other compatible server."""

    cache: str = setting(
        "paged",
        choice(("paged", "entries", "chain")),
        "How the cache works. `paged`: shared blocks. `entries`: whole conversations. "
        "`chain`: one conversation, with Strata's `prompt-cache`, `prompt-cache-every`, "
        "`prompt-cache-policy` and `prompt-cache-tail`.",
    )
    block_size: int = setting(16, integer(1), "Tokens in a block of a `paged` cache.")
    cache_tokens: int | None = setting(None, integer(1), "Its capacity in tokens.", unset="unknown")
    prompt_cache_entries: int = setting(
        1,
        integer(),
        "Conversations in a cache of `entries`.",
        raised_to=1,
    )


class Generic(Engine):
    """A server that no other engine has recognised."""

    name = "openai"
    options_type = GenericOptions
    options: GenericOptions
    routes = Routes(  # it may be a gateway in front of any engine
        posts=LLAMA_ROUTES.posts | SCORING | OLLAMA_API,
        reads={"/props": Read(public_props), "/version": Read()},
        pages=ASSET_FOLDERS,
    )

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        """Return what the settings say, and note whether it is llama.cpp with its routes hidden."""
        is_llama = owned_by(cards, "llamacpp")
        if is_llama:
            self.routes = LLAMA_ROUTES
        else:
            self.routes = Generic.routes
        n_slots = self.settings.slots or None
        if n_slots is None and self.options.cache != "paged":
            n_slots = 1
        is_set_to_generic = self.settings.engine == self.name
        return BackendInfo(cards, n_slots, hides_settings=is_llama and not is_set_to_generic)

    async def may_take(self, name: str, path: str) -> bool:
        """Return True, since the server may have unlisted aliases, as llama-swap does."""
        return True

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror of the kind that the `cache` option names."""
        options = self.options
        memory_type = MemoryTypeEstimator.of(self.settings)
        if options.cache == "chain":
            return StrataMirror(options.retention, options.prompt_cache_tail)
        if options.cache == "entries":
            return EntryMirror(memory_type, min(options.prompt_cache_entries, max_entries))
        return PagedMirror(memory_type, options.block_size, options.cache_tokens, max_entries)
