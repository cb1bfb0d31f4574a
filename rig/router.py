"""llama-server in router mode, and conversations that take turns on its models."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rig.agents import Message, say
from rig.make_models import model_path
from rig.servers import Argument, Server, counter
from rig.tools import llama_server


class LlamaRouter(Server):
    """Serves a model of `make_models` under each name in `kinds`. Its slot files go to `slots`."""

    def __init__(self, kinds: Mapping[str, str], *flags: Argument, folder: Path) -> None:
        models, self.slots = folder / "models", folder / "slots"
        for each in (models, self.slots):
            each.mkdir()
        for name, kind in kinds.items():
            (models / f"{name}.gguf").symlink_to(model_path(kind).absolute())
        program, env = llama_server()
        command: list[Argument] = [
            program,
            "--models-dir",
            models,
            "--slot-save-path",
            self.slots,
            "--metrics",
            "-t",
            1,
        ]
        super().__init__([*command, *flags], folder, label="router", env={**env, "LLAMA_CACHE": str(folder / "cache")})

    async def loaded(self) -> list[str]:
        async with aiohttp.ClientSession() as http, http.get(f"{self.url}/v1/models") as response:
            cards = json.loads(await response.read())["data"]
        return [card["id"] for card in cards if card["status"]["value"] != "unloaded"]

    async def tokens_read(self, model: str) -> int:
        """Prompt tokens that a model's process has computed since it was loaded, Milepost's probes included."""
        return round(await counter(self.url, "llamacpp:prompt_tokens_total", f"?model={model}&autoload=false"))


@dataclass
class Conversation:
    model: str
    rng: random.Random
    messages: list[Message]
    tokens: int = 0  # of its latest prompt
    cached: int = 0  # of those

    @classmethod
    def begin(cls, model: str, system_tokens: int) -> "Conversation":
        rng = random.Random(model)
        return cls(model, rng, [say("system", system_tokens, rng)])

    async def turn(self, url: str, new_tokens: int) -> None:
        self.messages.append(say("user", new_tokens, self.rng))
        body = {"model": self.model, "messages": self.messages, "max_tokens": 1, "temperature": 0}
        async with (
            aiohttp.ClientSession() as http,
            http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response,
        ):
            timings = (await response.json())["timings"]
        self.tokens, self.cached = timings["cache_n"] + timings["prompt_n"], timings["cache_n"]
        self.messages.append(say("assistant", 8, self.rng))
