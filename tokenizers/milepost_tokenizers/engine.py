"""Use an engine's own template and tokenizer, through its HTTP routes."""

import asyncio
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from milepost_tokenizers.steps import batches

_MIN_CALL_TIMEOUT = 1.0  # seconds; a request whose call times out goes on with an estimate
_MIN_BYTES_PER_SECOND = 200_000  # a tenth of what /tokenize manages on an idle core
_BACKOFF_SECONDS = 5.0  # without calls after a timeout, or every request would wait as long
# llama-server has four threads besides its slots', and each open connection keeps one, idle or not.
# Past that, a new connection may go unread until another closes. The fourth is left for probes.
_MAX_CONCURRENT_CALLS = 3
# /tokenize takes a list of texts and ids. It tokenises each text alone, and echoes the ids.
_SEPARATOR_ID = -1
_MAX_BATCH_CHARACTERS = 1 << 17  # bounds the answer, which is parsed in one go


class EngineUnavailable(Exception):
    """No backend answered. Asking again later may work."""


class EngineRefused(Exception):
    """A backend answered with an error."""


class EngineRoutes(Protocol):
    """An engine's template and tokenize routes, on any healthy backend of one model."""

    @property
    def props(self) -> Mapping[str, Any]:
        """Return a description of the routes, in one of two forms.

        For an engine that shows its template, it is the answer to llama.cpp's `GET /props`. For one
        that hides it, it is `{"tokenize": {"drops_attribution": BOOL}}`, and `post` is not used.
        """

    async def post(self, path: str, body: bytes) -> Any:
        """Send JSON and return the parsed answer. Raise EngineUnavailable or EngineRefused."""


class EngineTokenizer:
    """Renders through llama.cpp's /apply-template, and tokenises through its /tokenize."""

    def __init__(self, routes: EngineRoutes) -> None:
        self.batched = True  # several texts may go in one call
        self._routes = routes
        self._call_limit = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._backoff_until = 0.0

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """Return each text's own tokens, with nothing added."""
        max_characters = 0  # so that each text goes alone
        if self.batched:
            max_characters = _MAX_BATCH_CHARACTERS
        results = []
        for batch in batches(texts, max_characters):
            content = _separated(batch)
            request = {"content": content, "add_special": False, "parse_special": parse_special}
            answer = await self._post("/tokenize", request)
            results += _split_at_separators(answer["tokens"], len(batch))
        return results

    async def encode_prompt(self, text: str) -> "array[int]":
        """Return a text's tokens with whatever the model puts around a prompt, such as BOS."""
        answer = await self._post("/tokenize", {"content": text, "add_special": True})
        return array("I", answer["tokens"])

    async def apply_template(self, chat: Mapping[str, Any]) -> str:
        """Return the text that the engine makes of a chat request's body."""
        answer = await self._post("/apply-template", chat)
        prompt = answer["prompt"]
        if not isinstance(prompt, str):
            raise TypeError("/apply-template gave no text")
        return prompt

    async def _post(self, path: str, request: Mapping[str, Any]) -> Any:
        """Call a route, within a time limit that grows with the request."""
        loop = asyncio.get_running_loop()
        body = msgspec.json.encode(request)
        if loop.time() < self._backoff_until:
            raise EngineUnavailable("an earlier call timed out")
        timeout = _MIN_CALL_TIMEOUT + len(body) / _MIN_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(timeout), self._call_limit:
                return await self._routes.post(path, body)
        except TimeoutError:
            self._backoff_until = loop.time() + _BACKOFF_SECONDS
            raise EngineUnavailable(f"{path} timed out") from None


def _separated(texts: Sequence[str]) -> str | list[str | int]:
    """Return the `content` for /tokenize: a lone text, or the texts with separators between."""
    if len(texts) == 1:
        return texts[0]
    content: list[str | int] = []
    for text in texts:
        content += [text, _SEPARATOR_ID]
    return content[:-1]


def _split_at_separators(tokens: list[int], count: int) -> "list[array[int]]":
    """Return the tokens of each of `count` texts. Raise ValueError if separators are missing."""
    tokens = [*tokens, _SEPARATOR_ID]
    results = []
    start = 0
    for _ in range(count):
        end = tokens.index(_SEPARATOR_ID, start)
        results.append(array("I", tokens[start:end]))
        start = end + 1
    return results
