"""mlx-lm's `mlx_lm.server`.

The server holds one model, lists all that are downloaded, and swaps on demand. No route says which
it holds, so Milepost goes by the latest request.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.config import BackendSettings
from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import CompatGroup, Probed
from milepost.engines.base import BackendInfo, Card, Engine, Fields
from milepost.engines.client import BackendClient
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mlx_lm.driver import NO_LAUNCHER, LauncherDriver, status_in
from milepost.engines.mlx_lm.launch import MlxLmLauncher
from milepost.engines.mlx_lm.mirror import UNBATCHED, USER_LAST, MlxLmMirror
from milepost.engines.mlx_lm.python_path.milepost_launcher import protocol
from milepost.engines.mlx_lm.slotted import SlottedMirror

PATHS = frozenset({"/v1/chat/completions", "/chat/completions", "/v1/completions"})
DEFAULT_MODEL = "default_model"  # its name for the model that it was started with
SWAP_SECONDS = 30.0  # to load a model, and for the displaced one's next request to load that again
# The price of a load on a server whose model is unknown. It keeps a model on the server that is
# known to hold it, and leaves the others for other models.
UNKNOWN_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class MlxLmOptions:
    """The server does not report this flag, so repeat it if you set it there."""

    prompt_cache_size: int = setting(10, integer(1, 1024), "Entries kept.")


class MlxLm(Engine):
    """An mlx-lm server."""

    name = "mlx-lm"
    launcher = MlxLmLauncher
    options_type = MlxLmOptions
    counts_if_asked = True
    options: MlxLmOptions

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._loaded: str | None = None  # the model of the latest request
        # `BackendInfo` shares this. It is changed in place, since a swap cannot wait for a probe.
        self._load_seconds: dict[str, float] = {}
        self._status = NO_LAUNCHER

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
        if self.driver():
            body = {protocol.KEY_FIELD: self.settings.key}
            self._status = status_in(await self.client.call(protocol.STATUS_PATH, body))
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
            model=self._status.identity,
            instance=self._status.instance,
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
        memory_type = MemoryTypeEstimator.of(self.settings)
        if self.driver() is None:
            return MlxLmMirror(memory_type, capacity, self._note_model)
        saves = not self._status.reason
        if saves:
            memory_type.settle(self._status.rewinds)
        return SlottedMirror(memory_type, capacity, self._note_model, names_slots=saves)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return what decides the entries that a request leaves."""
        if fields.get("seed") is not None or not self._status.batches:
            return {UNBATCHED: True}
        messages = fields.get("messages")
        if not isinstance(messages, list) or not messages:
            return {USER_LAST: False}
        last = messages[-1]
        return {USER_LAST: isinstance(last, dict) and last.get("role") == "user"}

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Return the field that tells the launcher a request's slot, if it has one."""
        if candidate.slot is None:
            return {}
        return {protocol.SLOT_FIELD: candidate.slot}

    def driver(self, fields: Fields | None = None, dialect: str = "") -> LauncherDriver | None:
        """Return the way to the launcher's slots, if `milepost run` has started the server."""
        if self.settings.link is None or self.settings.key is None:
            return None
        return LauncherDriver(self.client, self.settings.key)

    async def probe_capabilities(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Ask the launcher, which has made its own trial."""
        driver = self.driver()
        assert driver, "only a backend with slots is probed"
        return await driver.probe(groups, founder)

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
