"""mlx-lm's `mlx_lm.server`, and the mirror of its cache.

A request leaves up to three entries, each of a *role*: its system prompt, its messages up to the
user's last, and the whole with the assistant's output. In a full cache, the role that has the most
entries gives up its oldest.

The server holds one model, lists all that are downloaded, and swaps on demand. No route says which
it holds, so Milepost goes by the latest request.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from milepost.config import BackendSettings
from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.engines.base import BackendInfo, Card, Engine, Fields
from milepost.engines.client import BackendClient
from milepost.engines.mirrors.base import BaseMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mlx_lm.launch import MlxLmLauncher

PATHS = frozenset({"/v1/chat/completions", "/chat/completions", "/v1/completions"})
DEFAULT_MODEL = "default_model"  # its name for the model that it was started with
USER_LAST = "user_last"  # in `RoutingRequest.engine`: whether the last message is the user's
SWAP_SECONDS = 30.0  # to load a model, and for the displaced one's next request to load that again
# The price of a load on a server whose model is unknown. It keeps a model on the server that is
# known to hold it, and leaves the others for other models.
UNKNOWN_SECONDS = 1.0

# The roles. Snapshots store these numbers.
ASSISTANT = 0
USER = 1
SYSTEM = 2


class RoleEntry(NamedTuple):
    """An entry, with the role under which mlx-lm counts it."""

    role: int
    entry: Entry


Held = tuple[RoleEntry, ...]  # oldest first; a hit does not make an entry younger


@dataclass(frozen=True, slots=True)
class MlxLmOptions:
    """The server does not report this flag, so repeat it if you set it there."""

    prompt_cache_size: int = setting(10, integer(1, 1024), "Entries kept.")


class MlxLm(Engine):
    """An mlx-lm server."""

    name = "mlx-lm"
    launcher = MlxLmLauncher
    options_type = MlxLmOptions
    options: MlxLmOptions

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._loaded: str | None = None  # the model of the latest request
        # `BackendInfo` shares this. It is changed in place, since a swap cannot wait for a probe.
        self._load_seconds: dict[str, float] = {}

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether the cards are as bare as those of mlx-lm, which never names itself.

        An empty list passes too, since with no Hugging Face cache folder it lists no model.
        """
        return all(card.keys() == {"id", "object", "created"} for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Return its models and the time to load each, or None if it is another engine."""
        if self.settings.engine == "auto":
            health = await self.client.call("/health")
            is_python_server = health.server.startswith("BaseHTTP/")
            if not is_python_server or "status" not in health.fields:
                return None
        if self.settings.models:
            cards = [card for card in cards if card["id"] in self.settings.models]
        # A model that is listed by its folder is the one that the server was started with.
        started_with = next((card["id"] for card in cards if card["id"].startswith("/")), None)
        self._price_loads(cards, self._loaded or started_with)
        aliases = {}
        if started_with:
            aliases[DEFAULT_MODEL] = started_with
        return BackendInfo(
            cards,
            self.settings.slots,
            paths=PATHS,
            aliases=aliases,
            load_seconds=self._load_seconds,
        )

    async def may_take(self, name: str, path: str) -> bool:
        """Tell whether an unlisted name is safe to send, which only DEFAULT_MODEL is.

        For any other the server would unload its model, and look for one to download.
        """
        return name == DEFAULT_MODEL

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror, which tells this engine the model of each request."""
        capacity = min(self.options.prompt_cache_size, max_entries)
        return MlxLmMirror(MemoryTypeEstimator.of(self.settings), capacity, self._note_model)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return whether the last message is the user's, which decides the entries it leaves."""
        messages = fields.get("messages")
        if not isinstance(messages, list) or not messages:
            return {USER_LAST: False}
        last = messages[-1]
        return {USER_LAST: isinstance(last, dict) and last.get("role") == "user"}

    def _note_model(self, model: str) -> None:
        if model != self._loaded:
            self._loaded = model
            self._price_loads(self.info.cards, model)

    def _price_loads(self, cards: Sequence[Card], loaded: str | None) -> None:
        """Set the time to load every model but `loaded`. A server with one model never swaps."""
        self._load_seconds.clear()
        if len(cards) <= 1:
            return
        seconds = UNKNOWN_SECONDS
        if loaded:
            seconds = SWAP_SECONDS
        for card in cards:
            if card["id"] != loaded:
                self._load_seconds[card["id"]] = seconds


class MlxLmMirror(BaseMirror):
    """A mirror of at most `capacity` entries, each with its role."""

    def __init__(
        self,
        memory_type: MemoryTypeEstimator,
        capacity: int,
        note_model: Callable[[str], None],
    ) -> None:
        super().__init__(memory_type)
        self._note_model = note_model
        self._capacity = capacity
        self._held: Held = ()

    def entries(self) -> list[Entry]:
        """List the entries, oldest first."""
        return [item.entry for item in self._held]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, and which makes the server load its model."""
        self._note_model(request.model)
        super().begin(ticket, request, hint, now)

    def snapshot(self) -> MirrorSnapshot:
        """Return the entries for another replica, each with its role as its place."""
        stored = (SnapshotEntry(item.entry, item.role) for item in self._held)
        return self.memory_type.snapshot(stored)

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        return Entry(request.prompt, now, request.last_message_hash)

    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        kept = [item.entry for item in self._held_after(request, result, source)]
        return tuple(self._loss(entry, kept) for entry in self.entries() if entry not in kept)

    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        self._held = self._held_after(request, replace(result, output=output), hit)

    def _held_after(self, request: RoutingRequest, result: Entry, source: Entry | None) -> Held:
        """Return what the cache holds once a request has saved its starts, and then its result."""
        prompt = request.prompt
        reuse = self._reuse(source, prompt)
        held = self._held
        for role, end in _saved_starts(request).items():
            if end > reuse:
                start = Entry(prompt.cut(end), result.used, request.last_message_hash)
                held = self._inserted(held, RoleEntry(role, start))
        return self._inserted(held, RoleEntry(ASSISTANT, result))

    def _inserted(self, held: Held, new: RoleEntry) -> Held:
        """Return the entries with a new one, less those that it makes redundant or pushes out.

        An entry is redundant if the new one has all of it, and equals it or can rewind to it.
        """
        length = new.entry.length
        rewinds = self.memory_type.current.rewinds_fully(length)

        def is_redundant(old: Entry) -> bool:
            is_prefix = self.memory_type.common(old, new.entry.prompt) >= old.length
            return is_prefix and (rewinds or old.length == length)

        kept = [item for item in held if not is_redundant(item.entry)]
        kept.append(new)
        if len(kept) > self._capacity:
            del kept[_victim([item.role for item in kept])]
        return tuple(kept)

    def _restore(self, stored: SnapshotEntry) -> None:
        held = (*self._held, RoleEntry(stored.place, stored.entry))
        self._held = held[-self._capacity :]

    def _empty(self) -> None:
        self._held = ()


def _saved_starts(request: RoutingRequest) -> dict[int, int]:
    """Return the positions at which a prefill saves the start of its prompt, by role, in order."""
    prompt = request.prompt
    if request.media:
        return {}
    if request.engine.get(USER_LAST):
        return {SYSTEM: prompt.system_end, USER: prompt.last_message_end}
    return {ASSISTANT: prompt.last_message_end}  # it always stops before the last token, and saves


def _victim(roles: list[int]) -> int:
    """Return the index of the entry that a full cache evicts, given all their roles in order."""
    for role, next_role in ((ASSISTANT, USER), (USER, SYSTEM)):
        if role in roles and roles.count(role) >= roles.count(next_role):
            return roles.index(role)
    return roles.index(SYSTEM)
