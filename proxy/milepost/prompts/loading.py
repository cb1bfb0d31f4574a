"""Loads a model's tokenizer in the background, and falls back to an estimate from whatever goes wrong."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import TypeVar

import structlog

from milepost.dialects import Chat
from milepost.prompts.counts import Counts
from milepost.prompts.pieces import Encoder
from milepost.prompts.rendered import Rendered, Renderer, Rendering
from milepost.prompts.structural import Structural
from milepost_tokenizers import counters, hf
from milepost_tokenizers.engine import EngineRefused, EngineRoutes, EngineTokenizer, EngineUnavailable
from milepost_tokenizers.families import family_of
from milepost_tokenizers.layout import SAMPLE, Layout
from milepost_tokenizers.template import Build, ChatTemplate, RenderError
from milepost_tokenizers.vocabulary import Tokenizer, Vocabulary

log = structlog.get_logger()

_Result = TypeVar("_Result")

# Keys change when a tokenizer loads, so a request that goes before it finds none of its saved files. That is worth a
# moment, counted from the start of the load, and no more.
_WAIT_SECONDS = 0.25
_ENGINE_WAIT_SECONDS = 3.0  # the engine's own takes a few calls, which are slow only while the machine is busy
_RETRY_SECONDS = 1.0
_SAMPLES = [Chat(messages, (), {}) for messages in (SAMPLE, SAMPLE[1:])]  # some templates refuse a system message


class Loader:
    """Holds the best way of making prompts that has loaded so far."""

    def __init__(self, spec: str, model: str, *, engine: EngineRoutes | None, executor: Executor) -> None:
        self._spec, self._model, self._engine, self._executor = spec, model, engine, executor
        self.mode = "estimate"
        self.exact: Rendered | None = None
        self.structural = Structural(counters.estimate)
        self.is_final = False  # nothing more will load
        # The engine converts requests as the dialects do, and so drops a chat's `skipped` fields.
        self.shows_template = engine is not None and "tokenize" not in engine.props
        self._task: asyncio.Task[None] | None = None
        self._wait_until = self._retry_at = 0.0
        self._warned = False
        if engine and not self.shows_template and spec in ("auto", "engine"):  # there is nothing to load
            drops_attribution = engine.props["tokenize"]["drops_attribution"]
            self.structural = Structural(counters.estimate, Counts(), drops_attribution=drops_attribution)
            self.mode, self.is_final = "engine", True

    def start(self) -> "asyncio.Task[None]":
        """Returns the task that loads. A new one starts only if the last could not reach the engine."""
        if self._task is None or (self._task.done() and not self.is_final):
            first_from_engine = self._task is None and self._engine is not None and self._spec in ("auto", "engine")
            seconds = _ENGINE_WAIT_SECONDS if first_from_engine else _WAIT_SECONDS
            self._wait_until = asyncio.get_running_loop().time() + seconds
            self._task = asyncio.create_task(self._load())
        return self._task

    async def wait(self) -> None:
        """Holds a request while a load is young, and starts one that is due."""
        now = asyncio.get_running_loop().time()
        if now >= self._retry_at:
            task = self.start()
            if now < self._wait_until:
                await asyncio.wait([task], timeout=self._wait_until - now)

    async def _load(self) -> None:
        if self.is_final:
            return
        kind, _, name = self._spec.partition(":")
        loop = asyncio.get_running_loop()
        started, self._retry_at = loop.time(), 0.0
        try:
            if kind == "hf":
                self.exact, self.mode = await self._load_hf(name), "hf"
            elif kind == "tiktoken":
                await self._load_tiktoken(name)
            elif kind == "engine" or (kind == "auto" and self._engine):
                self.exact, self.mode = await self._load_engine(), "engine"
        except Exception as error:
            self._warn_once(error)
            if isinstance(error, EngineUnavailable):  # the slower the failure, the rarer the retry that requests await
                self._retry_at = loop.time() + _RETRY_SECONDS + 10 * (loop.time() - started)
                return
        if kind != "estimate" and self.mode == "estimate":
            try:
                if cached := await loop.run_in_executor(self._executor, counters.cached_tiktoken):
                    await self._load_tiktoken(str(cached))
            except Exception as error:
                self._warn_once(error)
        self.is_final = True

    async def _load_tiktoken(self, name: str) -> None:
        self.structural, self.mode = Structural(await _detached(lambda: counters.load_tiktoken(name))), "tiktoken"

    async def _load_hf(self, name: str) -> Rendered:
        build = Build.of(self._engine.props) if self._engine and self.shows_template else Build()
        tokenizer, template = await _detached(lambda: hf.load(name, self._executor, build))
        source = template.source if template else ""
        samples = f"{template.bos} {template.eos} {source}" if template else ""
        return await _study(Renderer(template, None, build), tokenizer, samples=samples, source=source)

    async def _load_engine(self) -> Rendered:
        if self._engine is None:
            raise EngineRefused("no backend offers a tokenizer")
        props, template, tokenizer = self._engine.props, None, EngineTokenizer(self._engine)
        with suppress(RenderError):  # Jinja that only the engine understands
            template = await asyncio.get_running_loop().run_in_executor(self._executor, ChatTemplate.from_props, props)
        try:
            await tokenizer.encode(["one", "two"])
        except (EngineRefused, ValueError):
            tokenizer.batched = False
        renderer, source = Renderer(template, tokenizer, Build.of(props)), str(props.get("chat_template"))
        samples = f"{props.get('bos_token')} {props.get('eos_token')} {source}"
        return await _study(renderer, tokenizer, samples=samples, source=source)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]  # no prompt has been near it yet
            log.warning(
                "could not load the tokenizer; estimating", model=self._model, tokenizer=self._spec, cause=cause
            )


async def _detached(function: Callable[[], _Result]) -> _Result:
    """Runs on a daemon thread, so that a stalled download neither takes a worker nor keeps the process alive."""
    future: Future[_Result] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:  # a panic in a Rust library is no Exception
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(type(error).__name__))

    threading.Thread(target=work, name="tokenizer-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _study(renderer: Renderer, tokenizer: Tokenizer, *, samples: str, source: str) -> Rendered:
    """Learns a template's vocabulary and layout, by rendering a sample chat."""
    if renderer.template and renderer.template.bos:
        bare, bos = await tokenizer.encode(["a", renderer.template.bos])
        if (await tokenizer.encode_prompt("a"))[: len(bos) + len(bare)] == bos + bare:
            renderer.added_bos = renderer.template.bos
    text = ""
    for chat in _SAMPLES:
        with suppress(RenderError, EngineRefused):
            text = text or (await renderer.render(chat, settings=0, earlier=Rendering(), kept=0)).text
    vocabulary = await Vocabulary.discover(tokenizer, f"{text} {samples}")
    layout, family = Layout.learn(text, vocabulary), family_of(source)
    user = layout.user if family.user_delimiter is None else family.user_delimiter
    delimiters = await tokenizer.encode([user, family.tool_delimiter])
    return Rendered(renderer, Encoder(tokenizer, vocabulary), layout, delimiters)
