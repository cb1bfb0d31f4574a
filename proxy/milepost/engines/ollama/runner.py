"""Find the llama-server in which Ollama runs a model, and work its slots through the gate."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Self

import psutil

from milepost.config import BackendSettings
from milepost.core.plan import Transfer
from milepost.core.protocols import Unreachable
from milepost.engines.base import Fields
from milepost.engines.client import BackendClient
from milepost.engines.launch import LOOPBACK, Command
from milepost.engines.llamacpp import flags
from milepost.engines.llamacpp.driver import UNLOADED, LlamaDriver
from milepost.engines.llamacpp.engine import LlamaCpp
from milepost.engines.llamacpp.model_files import PROGRAM
from milepost.engines.llamacpp.options import options_of_command
from milepost.engines.llamacpp.probe import LlamaProbe
from milepost.engines.ollama.gate import Gate

MAX_SUITED = 16


class Runner(LlamaCpp):
    """One runner. It is no backend: only the store's own calls go to it directly."""

    def __init__(self, settings: BackendSettings, client: BackendClient, gate: Gate) -> None:
        super().__init__(settings, client)
        self._gate = gate
        # Hashes of what requests have wanted, for which Ollama kept this very process.
        self.suited: deque[int] = deque(maxlen=MAX_SUITED)

    @classmethod
    async def find(
        cls, weights: str, settings: BackendSettings, client: BackendClient, gate: Gate
    ) -> Self | None:
        """Return the llama-server that has loaded the file `weights`, if one can be seen.

        `settings` and `client` are Ollama's. Raises one of NETWORK_ERRORS.
        """
        own = await asyncio.to_thread(_settings_of_process, weights, settings, gate)
        if own is None:
            return None
        runner = cls(own, client.beside(own), gate)
        cards = (await runner.client.call("/v1/models")).fields.get("data", ())
        info = await runner.describe(cards)
        if info is None or not info.instance:
            return None
        runner.info = info
        return runner

    def driver(self, fields: Fields | None = None, dialect: str = "") -> LlamaDriver:
        """Return a driver for the slots. No field of a request reaches them through Ollama."""
        return GatedDriver(self.client, self._gate)

    def slot_probe(self) -> LlamaProbe:
        """Return new trials of the slot files, which are not in the runner's own folder."""
        probe = super().slot_probe()
        probe.linked_folder = self._gate.slot_folder
        return probe


class GatedDriver(LlamaDriver):
    """The driver of a runner, which is never told a file's real name."""

    def __init__(self, client: BackendClient, gate: Gate) -> None:
        super().__init__(client)
        self._gate = gate

    async def instance(self) -> str:
        """Name the runner's process, or return UNLOADED if Ollama has ended it."""
        with suppress(Unreachable):
            return await super().instance() or UNLOADED
        return UNLOADED

    async def save(self, slot: int, name: str) -> Transfer:
        """Write a slot to the named file of the store's folder."""
        async with self._gate.lending(name) as secret:
            return await super().save(slot, secret)

    async def restore(self, slot: int, name: str) -> Transfer:
        """Replace a slot's contents with those of the named file of the store's folder."""
        async with self._gate.lending(name) as secret:
            return await super().restore(slot, secret)


def _settings_of_process(
    weights: str, settings: BackendSettings, gate: Gate
) -> BackendSettings | None:
    """Return the settings of the runner of these weights that has this gate. It blocks."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if not PROGRAM.fullmatch(process.name()):
                continue
            command = Command(process.cmdline(), 1, process.environ())
            has_gate = command.value(flags.SLOT_SAVE_PATH) == str(gate.path)
            if has_gate and command.value(flags.MODEL) == weights:
                url = f"http://{LOOPBACK}:{command.value(flags.PORT)}"
                options = options_of_command(command.words, command.environ)
                return replace(settings, url=url, options=options, command=(), link=None)
    return None
