"""One model of an Ollama that Milepost has started, as a backend whose slots can be saved."""

from collections.abc import Sequence
from pathlib import Path

from milepost.config import BackendSettings
from milepost.core.plan import Thinned
from milepost.core.prompt import Prompt
from milepost.core.protocols import Keep, Mirror, SlotDriver
from milepost.engines.base import BackendInfo, Card, Engine, Fields, LoadWish, ModelUse
from milepost.engines.client import BackendClient
from milepost.engines.llamacpp.cache.rules import ID_SLOT
from milepost.engines.ollama import api
from milepost.engines.ollama.runner import Runner
from milepost.engines.ollama.runners import Runners
from milepost.engines.slots.probe import SlotProbe


class OllamaModel(Engine):
    """The model `settings.part`. Its requests go to Ollama, and the store's calls to its runner."""

    name = "ollama"
    routes = api.ROUTES
    always_answers = True
    swaps_models = True
    has_own_cache = False  # models with the same weights share a runner

    def __init__(self, settings: BackendSettings, client: BackendClient, runners: Runners) -> None:
        super().__init__(settings, client)
        self._runners = runners
        # The latest that it has had. The first only stands in, for the mirror's sake.
        self._runner = Runner(settings, client, runners.gate)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        """Describe the model by its runner, or by the last one while it is unloaded.

        The runner's template is left out, since Ollama may render prompts with one of its own.
        """
        model = self.settings.part
        instance = ""
        unloaded = frozenset([model])
        if runner := await self._runners.of(model):
            self._runner = runner
            instance = runner.info.instance
            unloaded = frozenset()
        latest = self._runner.info
        return BackendInfo(
            [card for card in cards if card["id"] == model],
            latest.n_slots,
            latest.context,
            model=f"{latest.model} {self._runner.options}",
            instance=instance,
            unloaded=unloaded,
            unused=False,
            paths=api.PATHS,
            reports_reuse=False,
        )

    def is_loaded_for(self, wish: LoadWish) -> bool:
        """Tell whether Ollama will keep the runner for a request's options, such as `num_ctx`."""
        return self._runners.is_loaded_for(self.settings.part, wish)

    def model_use(self, path: str, fields: Fields) -> ModelUse:
        """Take only the requests that have a prompt, and leave the others to the server."""
        if api.runs_prompt(path, fields):
            return ModelUse.RUNS
        return ModelUse.NONE

    def mirror(self, max_entries: int) -> Mirror:
        """Return a mirror of the runner's slots and prompt cache."""
        return self._runner.mirror(max_entries)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Tell the mirror that the runner picks the slot, since Ollama passes no name on."""
        return {ID_SLOT: None}

    def driver(self, fields: Fields | None = None, dialect: str = "") -> SlotDriver:
        """Return a driver for the runner's slots."""
        return self._runner.driver()

    def slot_probe(self) -> SlotProbe:
        """Return new trials of the runner's slot files."""
        return self._runner.slot_probe()

    def thin_file(self, path: Path, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a slot file. It blocks."""
        return self._runner.thin_file(path, keep)
