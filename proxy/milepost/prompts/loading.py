"""Load a model's tokenizer in the background, and fall back to estimates if that goes wrong."""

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
from milepost.prompts.rendered import Rendered
from milepost.prompts.renderer import Renderer, Rendering
from milepost.prompts.structural import Structural
from milepost_tokenizers import counters, hf
from milepost_tokenizers.engine import (
    EngineRefused,
    EngineRoutes,
    EngineTokenizer,
    EngineUnavailable,
)
from milepost_tokenizers.families import family_of
from milepost_tokenizers.layout import SAMPLE, Layout
from milepost_tokenizers.template import Build, ChatTemplate, RenderError
from milepost_tokenizers.vocabulary import Tokenizer, Vocabulary

log = structlog.get_logger()

_Result = TypeVar("_Result")

# Keys change when a tokenizer loads, so a request that goes before it finds none of its saved
# files. That is worth waiting this long for, counted from the start of the load, and no more.
_WAIT_SECONDS = 0.25
# The engine's own tokenizer loads in a few calls, which are slow only while the machine is busy.
_ENGINE_WAIT_SECONDS = 3.0
_MIN_RETRY_SECONDS = 1.0
_RETRY_FACTOR = 10  # requests wait for a retry, so the slower a failure, the later the next try
_MAX_CAUSE_CHARACTERS = 200

# With a system message and without, since some templates refuse one.
_SAMPLE_CHATS = [Chat(messages, tools=(), options={}) for messages in (SAMPLE, SAMPLE[1:])]


class Loader:
    """Holds the best way of making one model's prompts that has loaded so far."""

    def __init__(
        self,
        spec: str,
        model: str,
        *,
        engine: EngineRoutes | None,
        executor: Executor,
    ) -> None:
        self._spec = spec
        self._model = model
        self._engine = engine
        self._executor = executor
        self._task: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._retry_at = 0.0
        self._warned = False

        self.mode = "estimate"
        self.exact: Rendered | None = None  # once the model's own tokenizer has loaded
        self.structural = Structural(counters.estimate)
        self.is_final = False  # nothing more will load
        # Such an engine reads requests as the dialects do, so it drops a chat's `skipped` fields.
        self.shows_template = engine is not None and "tokenize" not in engine.props

        self._uses_engine = spec == "engine" or (spec == "auto" and engine is not None)
        if engine is not None and self._uses_engine and not self.shows_template:
            self._learn_from_requests(engine)

    def start(self) -> "asyncio.Task[None]":
        """Return the task that loads. A new one starts only if the last found the engine down."""
        if self._task is not None and (self.is_final or not self._task.done()):
            return self._task
        wait_seconds = _WAIT_SECONDS
        is_first_try = self._task is None
        if is_first_try and self._uses_engine and self._engine is not None:
            wait_seconds = _ENGINE_WAIT_SECONDS
        self._wait_until = asyncio.get_running_loop().time() + wait_seconds
        self._task = asyncio.create_task(self._load())
        return self._task

    async def wait(self) -> None:
        """Start a load if one is due, and hold a request for it if it has only just started."""
        now = asyncio.get_running_loop().time()
        if now < self._retry_at:
            return
        task = self.start()
        if now < self._wait_until:
            await asyncio.wait([task], timeout=self._wait_until - now)

    def _learn_from_requests(self, engine: EngineRoutes) -> None:
        """Set up for an engine that hides its template, and has nothing to load; see `counts`."""
        drops_attribution = engine.props["tokenize"]["drops_attribution"]
        self.structural = Structural(
            counters.estimate,
            Counts(),
            drops_attribution=drops_attribution,
        )
        self.mode = "engine"
        self.is_final = True

    async def _load(self) -> None:
        """Load the tokenizer, or settle for an estimate. An engine that is away is tried again."""
        if self.is_final:
            return
        loop = asyncio.get_running_loop()
        started = loop.time()
        self._retry_at = 0.0
        try:
            await self._load_named()
        except EngineUnavailable as error:
            self._warn_once(error)
            failed = loop.time()
            self._retry_at = failed + _MIN_RETRY_SECONDS + _RETRY_FACTOR * (failed - started)
            return
        except Exception as error:
            self._warn_once(error)

        nothing_loaded = self.mode == "estimate"
        if nothing_loaded and self._spec != "estimate":
            await self._load_cached_tiktoken()
        self.is_final = True

    async def _load_named(self) -> None:
        """Load the tokenizer that the `--tokenizer` setting names, if it names one."""
        kind, _, name = self._spec.partition(":")
        if kind == "hf":
            self.exact = await self._load_hf(name)
            self.mode = "hf"
        elif kind == "tiktoken":
            await self._load_tiktoken(name)
        elif self._uses_engine:
            self.exact = await self._load_engine()
            self.mode = "engine"

    async def _load_cached_tiktoken(self) -> None:
        """Count with a tiktoken encoding if one is on disk already. Nothing is downloaded."""
        loop = asyncio.get_running_loop()
        try:
            cached = await loop.run_in_executor(self._executor, counters.cached_tiktoken)
            if cached is not None:
                await self._load_tiktoken(str(cached))
        except Exception as error:
            self._warn_once(error)

    async def _load_tiktoken(self, name: str) -> None:
        counter = await _on_daemon_thread(lambda: counters.load_tiktoken(name))
        self.structural = Structural(counter)
        self.mode = "tiktoken"

    async def _load_hf(self, name: str) -> Rendered:
        build = Build()
        if self._engine is not None and self.shows_template:
            build = Build.of(self._engine.props)
        tokenizer, template = await _on_daemon_thread(lambda: hf.load(name, self._executor, build))
        renderer = Renderer(template, engine=None, build=build)
        if template is None:  # a base model
            return await _study(renderer, tokenizer, source="", special_texts="")
        special_texts = f"{template.bos} {template.eos} {template.source}"
        source = template.source
        return await _study(renderer, tokenizer, source=source, special_texts=special_texts)

    async def _load_engine(self) -> Rendered:
        """Set up exact prompts through llama.cpp's own `/tokenize` and `/apply-template`."""
        if self._engine is None:
            raise EngineRefused("no backend offers a tokenizer")
        props = self._engine.props
        tokenizer = EngineTokenizer(self._engine)
        template = None
        with suppress(RenderError):  # Jinja that only the engine understands
            loop = asyncio.get_running_loop()
            template = await loop.run_in_executor(self._executor, ChatTemplate.from_props, props)
        try:  # whether `/tokenize` takes several texts in one call
            await tokenizer.encode(["one", "two"])
        except (EngineRefused, ValueError):
            tokenizer.batched = False

        renderer = Renderer(template, engine=tokenizer, build=Build.of(props))
        source = str(props.get("chat_template"))
        special_texts = f"{props.get('bos_token')} {props.get('eos_token')} {source}"
        return await _study(renderer, tokenizer, source=source, special_texts=special_texts)

    def _warn_once(self, error: Exception) -> None:
        if self._warned:
            return
        self._warned = True
        # The message is safe to log, since the tokenizer has seen no prompt yet.
        first_line = f"{type(error).__name__}: {error}".splitlines()[0]
        log.warning(
            "could not load the tokenizer; estimating",
            model=self._model,
            tokenizer=self._spec,
            cause=first_line[:_MAX_CAUSE_CHARACTERS],
        )


async def _on_daemon_thread(function: Callable[[], _Result]) -> _Result:
    """Run a function on a new thread, so a stalled download blocks no worker, nor the exit."""
    future: Future[_Result] = Future()

    def work() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # a panic in a Rust library is no Exception
            future.set_exception(RuntimeError(type(error).__name__))

    threading.Thread(target=work, name="tokenizer-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _study(
    renderer: Renderer,
    tokenizer: Tokenizer,
    *,
    source: str,
    special_texts: str,
) -> Rendered:
    """Learn a model's special tokens and how its template marks messages, from a sample chat.

    `source` is the template's. `special_texts` is any text in which special tokens may be found.
    """
    template = renderer.template
    if template is not None and template.bos and await _adds_bos(tokenizer, template.bos):
        renderer.added_bos = template.bos
    sample = await _render_sample(renderer)
    vocabulary = await Vocabulary.discover(tokenizer, f"{sample} {special_texts}")
    layout = Layout.learn(sample, vocabulary)

    family = family_of(source)
    user_delimiter = family.user_delimiter
    if user_delimiter is None:
        user_delimiter = layout.user
    user_ids, tool_ids = await tokenizer.encode([user_delimiter, family.tool_delimiter])
    encoder = Encoder(tokenizer, vocabulary)
    return Rendered(renderer, encoder, layout, user_delimiter=user_ids, tool_delimiter=tool_ids)


async def _adds_bos(tokenizer: Tokenizer, bos: str) -> bool:
    """Tell whether the tokenizer starts every prompt with this token of its own accord."""
    text_ids, bos_ids = await tokenizer.encode(["a", bos])
    expected = bos_ids + text_ids
    prompt_ids = await tokenizer.encode_prompt("a")
    return prompt_ids[: len(expected)] == expected


async def _render_sample(renderer: Renderer) -> str:
    """Return the text of the first sample chat that the template takes, or "" if it takes none."""
    for chat in _SAMPLE_CHATS:
        with suppress(RenderError, EngineRefused):
            rendering = await renderer.render(chat, settings=0, earlier=Rendering(), kept=0)
            if rendering.text:
                return rendering.text
    return ""
