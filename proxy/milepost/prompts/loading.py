"""Sets up each kind of tokenizer. Whatever goes wrong is raised, for the `Identifier` to fall back from."""

import asyncio
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from milepost.dialects import Chat
from milepost.prompts.delegated import Delegated, Headers
from milepost.prompts.identity import EngineRefused, EngineRoutes, EngineUnavailable
from milepost.prompts.rendered import DelimiterIds, Rendered
from milepost.prompts.rendering import Renderer
from milepost_tokenizers import hf
from milepost_tokenizers.build import Build
from milepost_tokenizers.engine import EngineTokenizer, template_from_props
from milepost_tokenizers.families import family_of
from milepost_tokenizers.layout import SAMPLE, Layout
from milepost_tokenizers.template import Prepared, RenderError
from milepost_tokenizers.tokenizer import Run, Tokenizer
from milepost_tokenizers.vocabulary import Vocabulary
from milepost_tokenizers.whole import WholeTokenizer

_Result = TypeVar("_Result")

CALL_SECONDS = 5.0
_BYTES_PER_SECOND = 200_000  # a tenth of what /tokenize manages on an idle core
_REST_SECONDS = 5.0
# llama-server has four threads besides its slots', and each open connection keeps one, idle or not. Past that, a new
# connection may go unread until another closes. The fourth is for probes.
LLAMA_CALLS = 3


async def detached(function: Callable[[], _Result]) -> _Result:
    """Run on a thread of its own: a stalled download must neither take a worker nor keep the process alive."""
    future: Future[_Result] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:  # a panic in a Rust library is no Exception
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(type(error).__name__))

    threading.Thread(target=work, name="tokenizer-load", daemon=True).start()
    return await asyncio.wrap_future(future)


def is_llama_cpp(engine: EngineRoutes) -> bool:
    return "tokenize" not in engine.props


async def load_hf(name: str, engine: EngineRoutes | None, offload: Run) -> Rendered:
    build = Build.of(engine.props) if engine and is_llama_cpp(engine) else Build()
    tokenizer, template = await detached(lambda: hf.load(name, offload, build))
    samples = f"{template.bos} {template.eos} {template.source}" if template else ""
    return await _study(Renderer(template, None, build), tokenizer, samples, template.source if template else "")


async def load_engine(engine: EngineRoutes, offload: Run) -> Rendered | Delegated:
    props, template = engine.props, None
    if not is_llama_cpp(engine):
        return await _study_whole(WholeTokenizer(_TimedRoutes(engine).post, props["tokenize"], props["model"]))
    post = _TimedRoutes(engine, LLAMA_CALLS).post
    with suppress(RenderError):  # Jinja that only the engine understands
        template = await offload(template_from_props, props)
    tokenizer = EngineTokenizer(post)
    try:
        await tokenizer.encode(["one", "two"])
    except (EngineRefused, ValueError):
        tokenizer = EngineTokenizer(post, batched=False)
    samples = " ".join(str(props.get(field)) for field in ("bos_token", "eos_token", "chat_template"))
    return await _study(Renderer(template, post, Build.of(props)), tokenizer, samples, str(props.get("chat_template")))


async def _study(renderer: Renderer, tokenizer: Tokenizer, samples: str, source: str) -> Rendered:
    if renderer.template and (bos := renderer.template.bos):
        (bare, bos_ids), whole = await tokenizer.encode(["a", bos]), await tokenizer.encode_prompt("a")
        renderer.added_bos = bos if whole[: len(bos_ids) + len(bare)] == bos_ids + bare else ""
    rendered = ""
    for messages in (SAMPLE, SAMPLE[1:]):  # some templates refuse a system message
        with suppress(RenderError, EngineRefused):
            rendered = rendered or (await renderer.render(Chat(messages, (), {}), Prepared())).text
    vocabulary = await Vocabulary.discover(tokenizer, f"{rendered} {samples}")
    layout = Layout.learn(rendered, vocabulary)
    family = family_of(source)
    user = layout.user if family.user_delimiter is None else family.user_delimiter
    delimiters = DelimiterIds(*await tokenizer.encode([user, family.tool_delimiter]))
    return Rendered(renderer, tokenizer, vocabulary, layout, delimiters)


async def _study_whole(tokenizer: WholeTokenizer) -> Delegated:
    rendered = ""
    for messages in (SAMPLE, SAMPLE[1:]):
        with suppress(EngineRefused):
            rendered = rendered or await tokenizer.decode(await tokenizer.encode_chat(messages, (), {}))
    vocabulary = await Vocabulary.discover(tokenizer, rendered)
    layout = Layout.learn(rendered, vocabulary)
    user, assistant = await tokenizer.encode([layout.user, layout.assistant]) if layout.user else [array("I")] * 2
    openers = frozenset(vocabulary.specials[opener] for opener in layout.openers if opener in vocabulary.specials)
    return Delegated(tokenizer, vocabulary, layout, Headers(openers, user, assistant))


class _TimedRoutes:
    """After one call times out the next are not tried for a while, or every request would wait as long."""

    def __init__(self, engine: EngineRoutes, at_once: int | None = None) -> None:
        self._engine = engine
        self._turn = nullcontext() if at_once is None else asyncio.Semaphore(at_once)
        self._resting_until = 0.0

    async def post(self, path: str, body: bytes) -> Any:
        loop = asyncio.get_running_loop()
        if loop.time() < self._resting_until:
            raise EngineUnavailable("an earlier call timed out")
        try:
            async with asyncio.timeout(CALL_SECONDS + len(body) / _BYTES_PER_SECOND), self._turn:
                return await self._engine.post(path, body)
        except TimeoutError:
            self._resting_until = loop.time() + _REST_SECONDS
            raise EngineUnavailable(f"{path} timed out") from None
