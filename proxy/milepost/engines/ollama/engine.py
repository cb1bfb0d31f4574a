"""The `Engine` for an Ollama server."""

import math
import re
from collections.abc import Iterator, Sequence

import structlog

from milepost.clock import now
from milepost.config import BackendSettings
from milepost.core.errors import Advice
from milepost.core.protocols import Mirror
from milepost.engines.base import (
    BackendInfo,
    Card,
    Engine,
    Fields,
    LoadWish,
    ModelUse,
    whole_number,
)
from milepost.engines.client import BackendClient
from milepost.engines.ollama import api
from milepost.engines.ollama.gate import Gate
from milepost.engines.ollama.launch import OllamaLauncher
from milepost.engines.ollama.mirror import OllamaMirror
from milepost.engines.ollama.model import OllamaModel
from milepost.engines.ollama.runners import Runners
from milepost.engines.routes import Document, models_in

log = structlog.get_logger()

DEFAULT_TAG = ":latest"  # it lists this, and its clients leave it out
START_SECONDS = 1.0  # to start the process that runs a model
LOAD_BYTES_PER_SECOND = 1e9
LLAMA_SERVER = "llama-server"  # as `BackendInfo.model`, where its runners are such
# Releases 0.1 to 0.29 have runners of their own. A build from source calls itself 0.0.0.
_OLDER_RELEASE = re.compile(r"0\.([1-9]|[12]\d)\..*")

TOO_OLD = Advice(
    "It saves no conversations, since an Ollama before 0.30 cannot be asked to save them",
    "Upgrade Ollama.",
)


class Ollama(Engine):
    """An Ollama server. Under `milepost run`, the models that it can save are its parts."""

    name = "ollama"
    launcher = OllamaLauncher
    routes = api.ROUTES
    always_answers = True

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self.swaps_models = settings.link is not None
        self.serves_the_rest = self.swaps_models  # such as cloud models, which it need not list
        self._unloaded_at: dict[str, float] = {}  # when each model was last seen out of memory
        self._runners: Runners | None = None  # while conversations can be saved
        self._why_no_saves: Advice | None = None

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether there are models, and all have a tag, as in `llama3:8b`."""
        return bool(cards) and all(":" in card["id"] for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Return which models are loaded and what the others cost, or None for another engine."""
        asked_at = now()
        listings = {path: (await self.client.call(path)).fields for path in self.routes.listings}
        if self.settings.engine == "auto" and not all(listings.values()):
            return None
        loaded = {model["name"] for model in models_in(listings["/api/ps"])}
        load_seconds = _load_seconds(listings["/api/tags"], loaded)
        earlier = {model: when for model, when in self._unloaded_at.items() if model in loaded}
        self._unloaded_at = earlier | dict.fromkeys(load_seconds, asked_at)

        runner_kind = LLAMA_SERVER
        if _OLDER_RELEASE.fullmatch(str(listings["/api/version"].get("version"))):
            runner_kind = ""
        self._follow_link(is_too_old=not runner_kind)
        parts: tuple[str, ...] = ()
        unloaded = frozenset[str]()
        if runners := self._runners:
            await runners.gate.sweep()
            runners.follow(models_in(listings["/api/tags"]))
            parts = runners.models
            unloaded = runners.unloaded

        n_slots = None  # its limit is for each model, so with several it is left to queue
        if len(cards) == 1:
            n_slots = self.settings.slots
        return BackendInfo(
            cards,
            n_slots,
            model=runner_kind,
            parts=parts,
            unloaded=unloaded,
            asleep=not loaded,
            unused=False,  # it shows an empty cache by being asleep
            paths=api.PATHS,
            aliases={card["id"].removesuffix(DEFAULT_TAG): card["id"] for card in cards},
            reports_reuse=False,
            load_seconds=load_seconds,
            listings=listings,
        )

    def engine_for_part(self, settings: BackendSettings, client: BackendClient) -> Engine:
        """Return the engine of one of its models."""
        assert self._runners, "it has no parts without them"
        return OllamaModel(settings, client, self._runners)

    async def load_model(self, part: str, wish: LoadWish) -> None:
        """Load a model with a request's own options, and test its runner."""
        if self._runners:
            await self._runners.load(part, wish)

    def model_use(self, path: str, fields: Fields) -> ModelUse:
        """Return what a request does with its model, which it has to load if that is not yet."""
        use = api.use_of(path, fields)
        name = str(fields.get("model"))
        if use is ModelUse.RUNS and self.info.aliases.get(name, name) in self.info.load_seconds:
            return ModelUse.LOADS
        return use

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Say why conversations are not saved under `milepost run`."""
        if self._why_no_saves:
            yield self._why_no_saves
        if self._runners:
            yield from list(self._runners.failed.values())

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror, which asks this engine when a model was last unloaded."""
        return OllamaMirror(
            self.settings,
            lambda model: self._unloaded_at.get(model, -math.inf),
            has_prompt_cache=self.info.model == LLAMA_SERVER,
        )

    def _follow_link(self, *, is_too_old: bool) -> None:
        """Turn saving on or off, as the latest start under `milepost run` allows, and say why."""
        link = self.settings.link
        if link is None:
            return
        if link.folder and is_too_old:
            link.why_no_saves = TOO_OLD
        why_not = link.why_no_saves
        if why_not and why_not != self._why_no_saves:
            log.warning(why_not.title, fix=why_not.fix, backend=self.settings.name)
        self._why_no_saves = why_not

        if why_not or link.folder is None or link.slot_folder is None:
            self._runners = None
        elif self._runners is None:
            self._runners = Runners(self.settings, self.client, Gate(link.folder, link.slot_folder))
        else:  # each start has a new one
            self._runners.gate.path = link.folder


def _load_seconds(tags: Document, loaded: set[str]) -> dict[str, float]:
    """Estimate the time to load each model of `/api/tags` that is local and not in memory."""
    seconds = {}
    for model in models_in(tags):
        if model["name"] in loaded or model.get("remote_host"):
            continue
        size = whole_number(model, "size") or 0
        seconds[model["name"]] = START_SECONDS + size / LOAD_BYTES_PER_SECOND
    return seconds
