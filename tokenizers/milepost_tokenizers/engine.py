"""An engine's own tokenizer, through its HTTP routes."""

import asyncio
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from milepost_tokenizers.steps import batches

_CALL_SECONDS = 1.0  # a request that waits longer goes on with an estimate
_BYTES_PER_SECOND = 200_000  # a tenth of what /tokenize manages on an idle core
_REST_SECONDS = 5.0
# llama-server has four threads besides its slots', and each open connection keeps one, idle or not. Past that, a new
# connection may go unread until another closes. The fourth is for probes.
_SPARE_THREADS = 3
_SEPARATOR = -1  # /tokenize takes a list of texts and ids, tokenises each text alone and echoes the ids
_BATCH_CHARACTERS = 1 << 17  # bounds the answer, which is parsed in one go


class EngineUnavailable(Exception):
    """No backend answered; asking again later may work."""


class EngineRefused(Exception):
    """A backend answered with an error."""


class EngineRoutes(Protocol):
    """An engine's template and tokenize routes, on any healthy backend of one model."""

    @property
    def props(self) -> Mapping[str, Any]:
        """Describes the routes, in one of two forms.

        An engine that shows its template gives the answer to llama.cpp's `GET /props`. One that hides it gives
        `{"tokenize": {"drops_attribution": BOOL}}`, and is never called through these routes.
        """

    async def post(self, path: str, body: bytes) -> Any:
        """Sends JSON and returns the parsed answer, or raises one of the two errors above."""


class EngineTokenizer:
    """Renders through /apply-template and tokenises text through /tokenize, as llama.cpp offers them."""

    def __init__(self, routes: EngineRoutes) -> None:
        self._routes = routes
        self._turn = asyncio.Semaphore(_SPARE_THREADS)
        self._resting_until = 0.0
        self.batched = True  # several texts may go in one call

    async def _post(self, path: str, request: Mapping[str, Any]) -> Any:
        """Calls a route within a time limit. After a timeout it rests, or every request would wait as long."""
        loop, body = asyncio.get_running_loop(), msgspec.json.encode(request)
        if loop.time() < self._resting_until:
            raise EngineUnavailable("an earlier call timed out")
        try:
            async with asyncio.timeout(_CALL_SECONDS + len(body) / _BYTES_PER_SECOND), self._turn:
                return await self._routes.post(path, body)
        except TimeoutError:
            self._resting_until = loop.time() + _REST_SECONDS
            raise EngineUnavailable(f"{path} timed out") from None

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        results = []
        for batch in batches(texts, _BATCH_CHARACTERS if self.batched else 0):
            content = batch[0] if len(batch) == 1 else [item for text in batch for item in (text, _SEPARATOR)][:-1]
            request = {"content": content, "add_special": False, "parse_special": parse_special}
            tokens, start = [*(await self._post("/tokenize", request))["tokens"], _SEPARATOR], 0
            for _ in batch:
                end = tokens.index(_SEPARATOR, start)
                results.append(array("I", tokens[start:end]))
                start = end + 1
        return results

    async def encode_prompt(self, text: str) -> "array[int]":
        return array("I", (await self._post("/tokenize", {"content": text, "add_special": True}))["tokens"])

    async def apply_template(self, chat: Mapping[str, Any]) -> str:
        prompt = (await self._post("/apply-template", chat))["prompt"]
        if not isinstance(prompt, str):
            raise TypeError("/apply-template gave no text")
        return prompt
