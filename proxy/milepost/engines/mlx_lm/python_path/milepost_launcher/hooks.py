"""The subclasses that take the place of the server's own, and the saves and restores they allow.

mlx's arrays belong to the thread that made them. So whatever touches an entry is a *job*, which
waits in the server's queue of requests, and runs on its generating thread.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import mlx_lm
from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.utils import hf_repo_to_path

from . import files
from .identity import Identifier, ModelKey
from .protocol import N_SLOTS, SLOT_FIELD
from .routes import Moved, Refused
from .slots import SYSTEM, Chain, Layers, Slots

T = TypeVar("T")

TRIAL_SLOT = N_SLOTS
RESTORED_TIMEOUT = 60.0  # for which a restored file is kept for a request that has not come
JOB_POLL = 1.0  # seconds between looks at whether the generating thread still lives


class _Job(NamedTuple):
    work: Callable[[], Any]
    outcome: "Future[Any]"


class _Restored(NamedTuple):
    """A file's entries, apart from the server's own so that they evict none."""

    entries: Any  # an LRUPromptCache
    at: float


class Provider(server.ModelProvider):  # type: ignore[misc]
    """Loads models as the server does, and knows the identity of the one that it holds."""

    def __init__(self, cli_args: Any) -> None:
        super().__init__(cli_args)
        self.identifier = Identifier(mlx_lm.__version__, dict(vars(cli_args)), hf_repo_to_path)
        self.identity = ""

    def _load(self, *key: str | None) -> None:
        before = self.identifier.versions(key)
        super()._load(*key)
        self.identity = self.identifier.identity(key, before)


class PromptCache(LRUPromptCache):  # type: ignore[misc]
    """The server's cache, with entries that go by their weights' identity and not by a name.

    So no entry can serve other weights, whatever file it came from.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.provider: Provider  # set by the generator
        self.slots = Slots()
        self.models: dict[int, ModelKey] = {}  # by slot, since its entry may outlast a swap
        self.next_slot: int | None = None  # that of the request which is being admitted
        self._restored: dict[int, _Restored] = {}  # by slot

    def fetch_nearest_cache(self, model: object, tokens: list[int]) -> tuple[Any, list[int]]:
        """Return the state that spares the most of a prompt, and the tokens that are left."""
        identity = self.provider.identity
        layers, rest = super().fetch_nearest_cache(identity, tokens)
        slot = self.next_slot
        if slot is None:
            return layers, rest
        self.slots.begin(slot, identity, tokens)
        self.models[slot] = self.provider.model_key
        if restored := self._restored.pop(slot, None):
            files_layers, files_rest = restored.entries.fetch_nearest_cache(identity, tokens)
            if 0 < len(files_rest) < len(rest):  # the server dies of a prompt with nothing left
                return files_layers, files_rest
        return layers, rest

    def insert_cache(
        self, model: object, tokens: list[int], layers: list[Any], *, cache_type: str = "assistant"
    ) -> None:
        """Keep an entry of the model that is loaded."""
        self._keep(self.provider.identity, tokens, layers, cache_type)

    def offer(self, slot: int, chain: Chain) -> None:
        """Offer a file's entries to the next request that names a slot."""
        entries = LRUPromptCache(len(chain.checkpoints) + 1)
        for state in (*chain.checkpoints, chain.end):
            tokens = chain.tokens[: state.length]
            entries.insert_cache(chain.identity, tokens, state.layers, cache_type=state.role)
            if state.role == SYSTEM:  # the request would have left this one, had it begun cold
                self._keep(chain.identity, tokens, state.layers, SYSTEM)
        self._restored[slot] = _Restored(entries, time.monotonic())

    def drop_unclaimed(self) -> None:
        """Let go of the restored files whose requests were cancelled."""
        oldest = time.monotonic() - RESTORED_TIMEOUT
        self._restored = {slot: kept for slot, kept in self._restored.items() if kept.at > oldest}

    def _keep(self, identity: str, tokens: list[int], layers: list[Any], role: str) -> None:
        kept = Layers(layers)
        if files.can_be_read_back(kept):
            self.slots.note(identity, tokens, role, kept)
        super().insert_cache(identity, tokens, kept, cache_type=role)


class Generator(server.ResponseGenerator):  # type: ignore[misc]
    """Serves requests as the server does, and runs jobs between them."""

    def __init__(self, provider: Provider, cache: PromptCache) -> None:
        cache.provider = provider
        super().__init__(provider, cache)

    def run_job(self, work: Callable[[], T]) -> T:
        """Have the generating thread do some work, and wait for its result."""
        outcome: Future[T] = Future()
        self.requests.put(_Job(work, outcome))
        while not wait([outcome], JOB_POLL).done:
            if not self.generation_available():
                raise Refused("its generating thread has died")
        return outcome.result()

    def _next_request(self, *arguments: Any, **options: Any) -> Any:
        request = super()._next_request(*arguments, **options)
        if request is None:
            self.prompt_cache.drop_unclaimed()
        if not isinstance(request, _Job):
            return request
        try:
            request.outcome.set_result(request.work())
        except Exception as error:
            request.outcome.set_exception(error)
        return None

    def _tokenize(self, tokenizer: Any, request: Any, *arguments: Any) -> Any:
        self.prompt_cache.next_slot = getattr(request, SLOT_FIELD, None)
        return super()._tokenize(tokenizer, request, *arguments)


class HookedServer:
    """The slots of the server that is about to start in this process. See `routes.Saver`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.generator: Generator  # set when the server makes it, before its port opens
        stock_handle = server.APIHandler.handle_completion

        def make_generator(provider: Provider, cache: PromptCache) -> Generator:
            self.generator = Generator(provider, cache)
            return self.generator

        def handle_completion(handler: Any, request: Any, *arguments: Any) -> Any:
            slot = handler.body.get(SLOT_FIELD)
            if isinstance(slot, int) and 0 <= slot <= TRIAL_SLOT:
                setattr(request, SLOT_FIELD, slot)
            return stock_handle(handler, request, *arguments)

        server.ModelProvider = Provider
        server.LRUPromptCache = PromptCache
        server.ResponseGenerator = make_generator
        server.APIHandler.handle_completion = handle_completion

    def lengths(self) -> list[int]:
        """Return the tokens in each slot."""
        return [self.generator.prompt_cache.slots.length(slot) for slot in range(N_SLOTS)]

    def write_marker(self, name: str) -> int:
        """Write a small file that shows which folder is the launcher's, and return its size."""
        marker = b"Milepost saves the conversations of mlx-lm here.\n"
        files.write_private(self._folder / name, marker)
        return len(marker)

    def save(self, slot: int, name: str) -> Moved:
        """Write a slot to a file."""
        return self.generator.run_job(lambda: self.save_now(slot, self._folder / name))

    def restore(self, slot: int, name: str) -> Moved:
        """Load a file, for the next request that names this slot."""
        return self.generator.run_job(lambda: self.restore_now(slot, self._folder / name))

    def save_now(self, slot: int, path: Path) -> Moved:
        """Write a slot to a file. Call it only in a job."""
        cache = self.generator.prompt_cache
        chain = cache.slots.chain(slot)
        if chain is None:
            raise Refused("the slot's entry has been evicted")
        files.write(path, chain, cache.models[slot])
        return Moved(len(chain.tokens), path.stat().st_size)

    def restore_now(self, slot: int, path: Path) -> Moved:
        """Load a file, unless its model has changed since. Call it only in a job."""
        chain, key = files.read(path)
        provider = self.generator.model_provider
        # Its model need not be the one that is loaded. The request will swap to it.
        if chain.identity not in (provider.identity, provider.identifier.identity(key)):
            raise Refused("the file's model or flags have changed since it was saved")
        self.generator.prompt_cache.offer(slot, chain)
        return Moved(len(chain.tokens), path.stat().st_size)
