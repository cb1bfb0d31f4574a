"""One model's way from requests to identities, with whichever tokenizer can be had."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, TypeVarTuple

import structlog

from milepost.dialects import Chat, Dialect, Raw, Uninterpretable
from milepost.dialects.traits import Traits, traits_of
from milepost.prompts import loading
from milepost.prompts.bodies import Body
from milepost.prompts.calibration import Calibration, Scaled
from milepost.prompts.delegated import Delegated
from milepost.prompts.identity import EngineRefused, EngineRoutes, EngineUnavailable, Identity
from milepost.prompts.lineage import Lineage
from milepost.prompts.message_hashes import scope
from milepost.prompts.reading import Reading, read
from milepost.prompts.rendered import Rendered, Tokenised
from milepost.prompts.structural import Outlaid, Structural
from milepost_tokenizers import counters
from milepost_tokenizers.steps import Steps, finish, sliced
from milepost_tokenizers.template import RenderError

log = structlog.get_logger()

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

LOAD_WAIT_SECONDS = 3.0  # counted from the start of the load, so a slow one delays only the first requests
RETRY_SECONDS = 1.0
_INLINE_IDS = 16_384
_MESSAGE_BYTES = 1000  # what a message takes in the notes, besides the text that it shares with the body


@dataclass(slots=True)
class _Counted(Identity):
    """An identity whose count can be compared with the backend's."""

    _: KW_ONLY
    source: Literal["rendered", "structural"] = "structural"
    unscaled: int = 0


@dataclass(slots=True)
class _Notes:
    """Each stage's result for one request, from which the conversation's next turn starts."""

    reading: Reading
    source: object  # what made the next two; it changes when a tokenizer loads
    outlaid: Outlaid | None = None
    tokenised: Tokenised | None = None
    scaled: Scaled | None = None
    traits: Traits | None = None

    def weight(self, body: Body) -> int:
        """Reading may copy text, where it joins blocks or spells out a call's arguments; allow for half of it."""
        request = self.reading.request
        messages = len(request.messages) if isinstance(request, Chat) else 0
        tokenised = self.tokenised.weight if self.tokenised else 0
        return _MESSAGE_BYTES * messages + len(body.scan.data) // 2 + tokenised


class Identifier:
    def __init__(self, spec: str, model: str, engine: EngineRoutes | None, executor: Executor) -> None:
        self._spec, self._model, self._engine, self._executor = spec, model, engine, executor
        self._mode = "estimate"
        self._structural, self._calibration = Structural(counters.estimate), Calibration()
        self._rendered: Rendered | Delegated | None = None
        self._lineage = Lineage()
        self._is_llama_cpp = engine is not None and loading.is_llama_cpp(engine)
        self._loading: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._retry_at: float | None = None  # set while the engine is yet to answer
        self._warned = False
        self._traits: Traits | None = None  # the latest, whose system prompt the next request often shares
        self.failures = 0  # requests that fell back to an estimate
        self._disagreements = 0

    @property
    def mode(self) -> str:
        """What counts tokens at present."""
        return self._mode

    async def load(self) -> None:
        """Never raises, and loads once, unless the engine could not be reached."""
        await asyncio.shield(self._start_loading(retry=self._retry_at is not None))

    async def identify(self, dialect: Dialect, body: Mapping[str, Any], tenant: str = "") -> Identity:
        """A body that came from `Bodies` gives the same identity as any other, sooner."""
        earlier = body.earlier if isinstance(body, Body) and isinstance(body.earlier, _Notes) else None
        try:
            steps = read(
                dialect, body, scope(self._model, tenant, body, dialect.name), earlier.reading if earlier else None
            )
            reading = await (self._offload(finish, steps) if _has_many_ids(body) else sliced(steps))
            if self._loading is None or not self._loading.done() or self._retry_at is not None:
                await self._wait_for_load()
            notes = _Notes(reading, self._rendered or self._structural)
            if isinstance(reading.request, Chat):
                known = earlier.traits if earlier else self._traits
                notes.traits = self._traits = traits_of(
                    reading.request, known, bool(earlier) and reading.kept is not None
                )
            if reading.kept is None or (earlier and earlier.source is not notes.source):
                earlier = None
            identity = await (
                self._by_tokens(self._rendered, notes, earlier)
                if self._rendered
                else sliced(self._by_structure(notes, earlier))
            )
        except RecursionError:
            raise Uninterpretable("the request is nested too deeply") from None
        if isinstance(body, Body):
            body.keep(notes, notes.weight(body))
        identity.traits = notes.traits
        return identity

    def observe(self, identity: Identity, prompt_tokens: int) -> None:
        """Takes the backend's count of a prompt.

        It calibrates an estimate. Where the count should have been exact, a difference changes nothing for any other
        request, since the cause may lie in this one alone.
        """
        if not isinstance(identity, _Counted) or prompt_tokens <= 0 or not identity.unscaled:
            return
        if identity.source == "structural":
            self._calibration.observe(identity.unscaled, prompt_tokens)
        elif identity.unscaled != prompt_tokens:
            self._note_disagreement(identity.unscaled, prompt_tokens)

    def _unread(self, request: Chat | Raw) -> str:
        """Returns a digest of the fields outside the messages that the backend may render, and Milepost does not."""
        if isinstance(request, Raw) or self._is_llama_cpp:
            return request.unknown
        return request.unknown + request.skipped

    def _first_block(self, reading: Reading) -> bytes:
        return reading.scope + self._unread(reading.request).encode()

    async def _by_tokens(self, rendered: Rendered | Delegated, notes: _Notes, earlier: _Notes | None) -> Identity:
        reading = notes.reading
        first, request = self._first_block(reading), reading.request
        try:
            tokenised = notes.tokenised = await (
                rendered.raw(first, request)
                if isinstance(request, Raw)
                else rendered.chat(first, request, earlier.tokenised if earlier else None, reading.kept or 0)
            )
        except Exception as error:
            self._note_failure(error)
            return await sliced(self._by_lineage(notes))
        identity = _Counted(
            tokenised.prompt, reading.message_hashes, media=request.media, user_starts=tokenised.user_starts
        )
        if reading.whole and not self._unread(request) and _is_sure(rendered, request):
            identity.exact, identity.pieces = True, tokenised.ids
            identity.source, identity.unscaled = "rendered", tokenised.prompt.tokens
        self._lineage.remember(first, request, identity)
        return identity

    def _by_structure(self, notes: _Notes, earlier: _Notes | None) -> Steps[Identity]:
        reading, calibration = notes.reading, self._calibration
        first, request = self._first_block(reading), reading.request
        user_starts: list[int] = []
        if isinstance(request, Raw):
            prompt = yield from self._structural.raw(first, request)
            if not any(isinstance(part, str) for part in request.parts):
                return Identity(prompt, reading.message_hashes)  # token ids need no scaling
        else:
            before = earlier.outlaid if earlier else None
            notes.outlaid = yield from self._structural.chat(first, request, before, reading.kept or 0)
            prompt, user_starts = notes.outlaid.prompt, notes.outlaid.user_starts
        scaled = notes.scaled = yield from calibration.apply(prompt, earlier.scaled if earlier else None)
        return _Counted(
            scaled.prompt,
            reading.message_hashes,
            media=request.media,
            user_starts=scaled.positions(user_starts),
            unscaled=prompt.tokens if reading.whole else 0,
        )

    def _by_lineage(self, notes: _Notes) -> Steps[Identity]:
        first, request = self._first_block(notes.reading), notes.reading.request
        identity = yield from self._lineage.continued(first, request, notes.reading.message_hashes, self._structural)
        if identity is None:
            return (yield from self._by_structure(notes, None))
        self._lineage.remember(first, request, identity)  # the cause may stay in the history for good
        return identity

    def _note_disagreement(self, counted: int, reported: int) -> None:
        self._disagreements += 1
        if self._disagreements.bit_count() == 1:  # ever more rarely
            log.warning(
                "token counts disagree with the backend",
                model=self._model,
                counted=counted,
                reported=reported,
                n=self._disagreements,
                hint="check that --tokenizer has the backend's own tokenizer and chat template",
            )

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
                self._rendered, self._mode = await loading.load_hf(name, self._engine, self._offload), "hf"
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


def _is_sure(rendered: Rendered | Delegated, request: Chat | Raw) -> bool:
    """Tells whether the messages, if there are any, were rendered just as the backend will render them."""
    if isinstance(request, Raw):
        return True
    if request.has_unknown_in_messages:
        return False
    return isinstance(rendered, Delegated) or rendered.renderer.is_sure_of(request)


def _has_many_ids(body: Mapping[str, Any]) -> bool:
    """Checking them cannot be done in steps."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    return isinstance(prompt, list) and len(prompt) > _INLINE_IDS
