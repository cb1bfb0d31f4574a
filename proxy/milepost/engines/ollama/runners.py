"""Have Ollama load models, and keep track of which runner each has."""

import asyncio
import re
from collections.abc import Iterable

import structlog
from cachetools import TTLCache

from milepost.config import BackendSettings
from milepost.core.errors import Advice, ProxyError, quoted
from milepost.core.protocols import Unreachable
from milepost.engines.base import LoadWish
from milepost.engines.client import Answer, BackendClient
from milepost.engines.ollama import api
from milepost.engines.ollama.gate import Gate
from milepost.engines.ollama.runner import Runner
from milepost.engines.routes import Document

log = structlog.get_logger()

MAX_FAILED = 256
RETEST_SECONDS = 3600.0
NOT_SEEN = Advice(
    "it runs in no llama-server that Milepost can see",
    "Use a GGUF model, and start Ollama as Milepost's own user, outside any container.",
)
CANNOT_SAVE = Advice(
    "Ollama's llama-server is too old to be given a folder for slots",
    "Upgrade Ollama. Its llama-server has to know LLAMA_ARG_SLOT_SAVE_PATH.",
)

_WEIGHTS = re.compile(r"^FROM (.+)$", re.MULTILINE)  # the first such line of a Modelfile


class Runners:
    """The runners of one Ollama that Milepost has started, by model.

    Models that have the same weights share a runner. It then belongs to the one that was asked for
    last, and the others count as unloaded, so that no slot has two mirrors.
    """

    def __init__(self, settings: BackendSettings, client: BackendClient, gate: Gate) -> None:
        self.gate = gate
        # The models whose runner has failed its test, with the advice on that.
        self.failed: TTLCache[str, Advice] = TTLCache(MAX_FAILED, RETEST_SECONDS)
        self._settings = settings
        self._client = client
        self._digests: dict[str, object] = {}  # of each of `models`
        self._held: dict[str, Runner] = {}

    @property
    def models(self) -> tuple[str, ...]:
        """Return the models whose conversations can be saved, as far as is known."""
        return tuple(sorted(self._digests.keys() - self.failed.keys()))

    @property
    def unloaded(self) -> frozenset[str]:
        """Return those of `models` that have no runner of their own."""
        return frozenset(self.models).difference(self._held)

    def follow(self, listed: Iterable[Document]) -> None:
        """Take the models that `/api/tags` lists now."""
        chatting = filter(_may_have_slots, listed)
        self._digests = {model["name"]: model.get("digest") for model in chatting}
        self._held = {model: self._held[model] for model in self.models if model in self._held}

    async def of(self, model: str) -> Runner | None:
        """Return a model's runner, unless Ollama has ended it."""
        runner = self._held.get(model)
        if runner is None:
            return None
        has_ended = await runner.driver().instance() != runner.info.instance
        if has_ended and self._held.get(model) is runner:
            del self._held[model]
        return self._held.get(model)

    def is_loaded_for(self, model: str, wish: LoadWish) -> bool:
        """Tell whether Ollama is known to keep a model's runner for a request."""
        return model in self._held and self._wanted(model, wish) in self._held[model].suited

    async def load(self, model: str, wish: LoadWish) -> None:
        """Have a model loaded as a request would, and take its runner if that can save.

        Raises ProxyError with Ollama's own error, or one of NETWORK_ERRORS.
        """
        fields = api.load_fields(wish.path, wish.fields)
        loaded, shown = await asyncio.gather(
            self._client.call("/api/generate", {"model": model, **fields}),
            self._client.call("/api/show", {"model": model}),
        )
        if loaded.status != 200:
            raise ProxyError(loaded.status, "model_not_loaded", _error_in(loaded, model))
        runner = None
        if weights := _WEIGHTS.search(str(shown.fields.get("modelfile"))):
            runner = await Runner.find(weights[1], self._settings, self._client, self.gate)
        if runner is None:
            self._fail(model, NOT_SEEN)
            return
        try:
            can_save = await runner.driver().can_save()
        except Unreachable:
            return  # it has been evicted already
        if can_save:
            self._hold(model, runner).suited.append(self._wanted(model, wish))
        else:
            self._fail(model, CANNOT_SAVE)

    def _hold(self, model: str, runner: Runner) -> Runner:
        """Give a process to a model, and to no other. Return the runner that stands for it."""
        for holder, held in list(self._held.items()):
            if held.info.instance != runner.info.instance:
                continue
            if holder == model:
                return held
            del self._held[holder]
        self._held[model] = runner
        return runner

    def _fail(self, model: str, cause: Advice) -> None:
        """Leave a model to Ollama alone for a while, and say why."""
        advice = Advice(f"It saves no conversations of {quoted(model)}: {cause.title}", cause.fix)
        self.failed[model] = advice
        log.warning(advice.title, fix=advice.fix, backend=self._settings.name)

    def _wanted(self, model: str, wish: LoadWish) -> int:
        """Hash what decides a runner's flags: the model's own parameters, and the request's."""
        return hash((str(self._digests.get(model)), api.runner_wanted(wish.path, wish.fields)))


def _may_have_slots(model: Document) -> bool:
    """Tell whether an item of `/api/tags` is a local model that generates text."""
    capabilities = model.get("capabilities")
    generates = not isinstance(capabilities, list) or "completion" in capabilities
    return generates and not model.get("remote_host")


def _error_in(answer: Answer, model: str) -> str:
    """Return the message of one of Ollama's errors."""
    if isinstance(answer.body, dict) and "error" in answer.body:
        return str(answer.body["error"])
    return f"Ollama did not load {quoted(model)}."
