"""One model's way from requests to identities, with whichever tokenizer can be had."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, TypeVarTuple

import structlog

from milepost.dialects import Chat, Dialect, Raw, Uninterpretable
from milepost.identify import loading
from milepost.identify.accuracy import Accuracy
from milepost.identify.calibration import Calibration
from milepost.identify.identity import EngineRefused, EngineRoutes, EngineUnavailable, Identity
from milepost.identify.lineage import Lineage
from milepost.identify.outline import chat_outline, raw_bytes, raw_outline, scope
from milepost.identify.rendered import Rendered, Tokenised
from milepost.identify.structural import Structural
from milepost_tokenizers import counters
from milepost_tokenizers.template import RenderError
from milepost_tokenizers.tokenizer import INLINE_CHARACTERS, Run, inline

log = structlog.get_logger()

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

LOAD_WAIT_SECONDS = 3.0  # counted from the start of the load, so a slow one delays only the first requests
RETRY_SECONDS = 1.0
_VALUE_CHARACTERS = 32  # what handling one JSON value costs, in characters of text


@dataclass(frozen=True, slots=True)
class _Counted(Identity):
    """An identity whose count can be compared with the backend's."""

    source: Literal["rendered", "structural"] = "structural"
    unscaled: int = 0
    unchecked: Hashable | None = None


class _Reading(NamedTuple):
    scope: bytes
    request: Chat | Raw
    outline: Sequence[int]

    @property
    def whole(self) -> bool:
        """The backend will count just what we see."""
        request = self.request
        return not request.media and (request.verbatim if isinstance(request, Raw) else not request.continues)


class Identifier:
    def __init__(self, spec: str, model: str, engine: EngineRoutes | None, executor: Executor) -> None:
        self._spec, self._model, self._engine, self._executor = spec, model, engine, executor
        self._mode = "estimate"
        self._structural, self._calibration = Structural(counters.estimate), Calibration()
        self._rendered: Rendered | None = None
        self._accuracy, self._lineage = Accuracy(model), Lineage()
        self._loading: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._retry_at: float | None = None  # set while the engine is yet to answer
        self._warned = False
        self.failures = 0  # requests that fell back to an estimate

    @property
    def mode(self) -> str:
        """What counts tokens at present."""
        return self._mode if self._accuracy.exact else f"{self._mode} (approximate)"

    async def load(self) -> None:
        """Never raises, and loads once, unless the engine could not be reached."""
        await asyncio.shield(self._start_loading(retry=self._retry_at is not None))

    async def identify(self, dialect: Dialect, body: Mapping[str, Any], tenant: str = "") -> Identity:
        run: Run = inline if _is_small(body) else self._offload
        try:
            reading = await run(self._read, dialect, body, tenant)
            await self._wait_for_load()
            if self._rendered is None:
                return await run(self._from_structure, reading)
            try:
                tokenised = await self._rendered.prompt(reading.scope, reading.request, run)
            except Exception as error:
                self._note_failure(error)
                return await run(self._from_lineage, reading)
            return await run(self._from_tokens, reading, tokenised)
        except RecursionError:
            raise Uninterpretable("the request is nested too deeply") from None

    def observe(self, identity: Identity, prompt_tokens: int) -> None:
        """Take the backend's count of a prompt."""
        if not isinstance(identity, _Counted) or prompt_tokens <= 0 or not identity.unscaled:
            return
        if identity.source == "structural":
            self._calibration.observe(identity.unscaled, prompt_tokens)
        elif identity.unchecked is None or identity.unscaled == prompt_tokens or self._rendered is None:
            self._accuracy.observe(identity.unscaled, prompt_tokens)
        elif self._rendered.renderer.distrust(identity.unchecked):
            log.warning(
                "token counts disagree with the backend, which will now render such requests itself",
                model=self._model,
                counted=identity.unscaled,
                reported=prompt_tokens,
            )

    def _read(self, dialect: Dialect, body: Mapping[str, Any], tenant: str) -> _Reading:
        request, within = dialect.read(body), scope(self._model, tenant, body)
        if isinstance(request, Raw):
            return _Reading(within, request, raw_outline(within, raw_bytes(request)))
        return _Reading(within, request, chat_outline(within, request))

    def _from_tokens(self, reading: _Reading, tokenised: Tokenised) -> Identity:
        prompt, outline = tokenised.prompt, reading.outline
        if not self._accuracy.exact:
            prompt = self._accuracy.calibration.apply(prompt)
        self._lineage.remember(*reading, prompt)
        if not reading.whole:
            return Identity(prompt, outline, media=reading.request.media)
        exact = self._accuracy.exact and prompt is tokenised.prompt
        ids = tokenised.ids if exact else ()
        return _Counted(prompt, outline, exact, False, ids, "rendered", tokenised.prompt.tokens, tokenised.unchecked)

    def _from_structure(self, reading: _Reading) -> Identity:
        request = reading.request
        prompt = self._structural.prompt(reading.scope, request)
        if isinstance(request, Raw) and not any(isinstance(part, str) for part in request.parts):
            return Identity(prompt, reading.outline)  # token ids need no scaling
        scaled = self._calibration.apply(prompt)
        return _Counted(scaled, reading.outline, media=request.media, unscaled=prompt.tokens if reading.whole else 0)

    def _from_lineage(self, reading: _Reading) -> Identity:
        prompt = self._lineage.continued(*reading, self._structural)
        if prompt is None:
            return self._from_structure(reading)
        self._lineage.remember(*reading, prompt)  # the cause may stay in the history for good
        return Identity(prompt, reading.outline, media=reading.request.media)

    def _note_failure(self, error: Exception) -> None:
        self.failures += 1
        if self.failures.bit_count() == 1:  # ever more rarely
            cause = str(error) if isinstance(error, RenderError) else type(error).__name__
            log.warning("could not tokenise a request; estimated it", model=self._model, cause=cause, n=self.failures)

    async def _offload(self, function: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    async def _wait_for_load(self) -> None:
        now = asyncio.get_running_loop().time()
        task = self._start_loading(retry=self._retry_at is not None and now >= self._retry_at)
        if not task.done() and now < self._wait_until:
            await asyncio.wait([task], timeout=self._wait_until - now)

    def _start_loading(self, retry: bool) -> "asyncio.Task[None]":
        if self._loading is None or (retry and self._loading.done()):
            self._wait_until = asyncio.get_running_loop().time() + LOAD_WAIT_SECONDS
            self._loading = asyncio.create_task(self._load())
        return self._loading

    async def _load(self) -> None:
        kind, _, name = self._spec.partition(":")
        loop = asyncio.get_running_loop()
        started, self._retry_at = loop.time(), None
        try:
            if kind == "hf":
                self._rendered, self._mode = await loading.load_hf(name, self._offload), "hf"
            elif kind == "tiktoken":
                await self._count_with(name)
            elif kind == "engine" or (kind == "auto" and self._engine):
                if self._engine is None:
                    raise EngineRefused("no backend offers a tokenizer")
                self._rendered, self._mode = await loading.load_engine(self._engine, self._offload), "engine"
        except Exception as error:
            if isinstance(error, EngineUnavailable):  # the slower the failure, the rarer the retry that requests await
                self._retry_at = loop.time() + RETRY_SECONDS + 10 * (loop.time() - started)
            self._warn_once(error)
        if kind != "estimate" and self._mode == "estimate" and self._retry_at is None:
            try:
                if cached := await self._offload(counters.cached_tiktoken):
                    await self._count_with(str(cached))
            except Exception as error:
                self._warn_once(error)

    async def _count_with(self, name: str) -> None:
        count = await loading.detached(lambda: counters.load_tiktoken(name))
        self._structural, self._calibration, self._mode = Structural(count), Calibration(), "tiktoken"

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]  # no prompt has been near it yet
            log.warning(
                "could not load the tokenizer; estimating", model=self._model, tokenizer=self._spec, cause=cause
            )


def _is_small(body: Mapping[str, Any]) -> bool:
    """Gives up early, so that its own cost does not grow with the body."""
    budget = INLINE_CHARACTERS
    pending: list[Iterable[Any]] = [body.values()]
    while pending:
        for value in pending.pop():
            budget -= _VALUE_CHARACTERS + (len(value) if isinstance(value, str) else 0)
            if budget < 0:
                return False
            if isinstance(value, dict | list):
                pending.append(value.values() if isinstance(value, dict) else value)
    return True
