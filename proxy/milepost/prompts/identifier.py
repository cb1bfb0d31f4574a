"""Takes one model's requests to their identities, with whichever tokenizer can be had."""

import asyncio
from array import array
from concurrent.futures import Executor
from dataclasses import dataclass

import structlog

from milepost.dialects import Chat, Dialect, Raw, Traits, Uninterpretable
from milepost.dialects.request import Json
from milepost.prompts.bodies import Body
from milepost.prompts.counts import Counts
from milepost.prompts.identity import Identity
from milepost.prompts.lineage import Lineage
from milepost.prompts.loading import Loader
from milepost.prompts.reading import Reading, read, scope_of, scope_within, traits_of
from milepost.prompts.rendered import Tokenised
from milepost.prompts.structural import Estimate
from milepost_tokenizers.engine import EngineRoutes
from milepost_tokenizers.steps import finish, sliced
from milepost_tokenizers.template import RenderError

log = structlog.get_logger()

_INLINE_IDS = 16_384  # more token ids are checked on a thread, since that cannot be done in steps
_MESSAGE_BYTES = 1000  # what a message takes in a `_Turn`, besides the text that it shares with the body


@dataclass(slots=True)
class _Turn:
    """Each stage's result for one request, from which the conversation's next turn starts."""

    reading: Reading
    scope: bytes  # the reading's, with a digest of the fields outside the messages that Milepost does not render
    source: object  # what makes the prompt; it changes when a tokenizer loads
    traits: Traits | None = None
    estimate: Estimate | None = None
    tokenised: Tokenised | None = None


class Identifier:
    def __init__(self, spec: str, model: str, engine: EngineRoutes | None, executor: Executor) -> None:
        self._model, self._executor = model, executor
        self._loader = Loader(spec, model, engine=engine, executor=executor)
        self._lineage = Lineage()
        self._traits: Traits | None = None  # the latest, whose system prompt the next request often shares
        self.failures = 0  # requests that fell back to an estimate
        self._disagreements = 0

    @property
    def mode(self) -> str:
        """Names what counts tokens at present."""
        return self._loader.mode

    @property
    def learns(self) -> bool:
        """Tells whether the engine's counts are learnt behind each request."""
        return self._loader.structural.counts is not None

    async def load(self) -> None:
        """Loads the tokenizer. It never raises, and loads once, unless the engine could not be reached."""
        await asyncio.shield(self._loader.start())

    async def identify(self, dialect: Dialect, body: Json, tenant: str = "") -> Identity:
        """Returns a request's identity. A body that came from `Bodies` gives the same one as any other, sooner."""
        earlier = body.earlier.notes if isinstance(body, Body) and body.earlier else None
        try:
            turn = await self._read(dialect, body, tenant, earlier=earlier)
            if turn.reading.kept is None or (earlier and earlier.source is not turn.source):
                earlier = None
            identity = await self._tokenise(turn, earlier) or await self._estimate(turn, earlier)
        except RecursionError:
            raise Uninterpretable("the request is nested too deeply") from None
        identity.traits = turn.traits
        if isinstance(body, Body):
            request = turn.reading.request
            messages = len(request.messages) if isinstance(request, Chat) else 0
            copied = len(body.data) // 2  # a dialect may copy text, where it joins blocks or spells out arguments
            body.keep(turn, _MESSAGE_BYTES * messages + copied + (turn.tokenised.weight if turn.tokenised else 0))
        return identity

    def observe(self, identity: Identity, prompt_tokens: int) -> None:
        """Takes the backend's count of a prompt, which calibrates an estimate.

        A count that should have been exact only draws a warning, since the cause may lie in this one request.
        """
        counted, structural = identity.unscaled, self._loader.structural
        if structural.counts and identity.learns and prompt_tokens > 0:
            structural.counts.learn_count(identity.prompt, prompt_tokens, identity.closed_loop)
        if prompt_tokens <= 0 or not counted:
            return
        if not identity.exact:
            structural.calibrate(counted, prompt_tokens - identity.counted)
        elif counted != prompt_tokens:
            self._disagreements += 1
            if self._disagreements.bit_count() == 1:  # ever more rarely
                hint = "check that --tokenizer has the backend's own tokenizer and chat template"
                counts = {"counted": counted, "reported": prompt_tokens, "n": self._disagreements}
                log.warning("token counts disagree with the backend", model=self._model, **counts, hint=hint)

    def observe_ids(self, identity: Identity, ids: "array[int]") -> None:
        """Takes the engine's own tokens for a prompt that wanted them."""
        if counts := self._loader.structural.counts:
            counts.learn_ids(identity.prompt, ids, identity.closed_loop, identity.earlier_ids or array("I"))

    async def _read(self, dialect: Dialect, body: Json, tenant: str, *, earlier: _Turn | None) -> _Turn:
        loader = self._loader
        steps = read(dialect, body, scope_of(self._model, tenant, dialect, body), earlier.reading if earlier else None)
        if "prompt" in body and _has_many_ids(body["prompt"]):
            reading = await asyncio.get_running_loop().run_in_executor(self._executor, finish, steps)
        else:
            reading = await sliced(steps)
        if not loader.is_final:
            await loader.wait()
        request = reading.request
        unrendered = request.unknown.encode()
        if isinstance(request, Chat) and not loader.shows_template:
            unrendered += request.skipped.encode()
        scope = scope_within(reading.scope, unrendered) if tenant else reading.scope + unrendered
        turn = _Turn(reading, scope, loader.exact or loader.structural)
        if isinstance(request, Chat):
            similar = earlier.traits if earlier else self._traits
            turn.traits = self._traits = traits_of(request, similar, same_settings=reading.kept is not None)
        return turn

    async def _tokenise(self, turn: _Turn, earlier: _Turn | None) -> Identity | None:
        """Returns the identity by the model's own tokens, or by an earlier turn's if that fails, or None."""
        exact, reading, request = self._loader.exact, turn.reading, turn.reading.request
        if exact is None:
            return None
        try:
            if isinstance(request, Raw):
                tokenised = await exact.raw(turn.scope, request)
            else:
                tokenised = await exact.chat(turn.scope, request, reading, earlier.tokenised if earlier else None)
        except Exception as error:
            self._note_failure(error)
            identity = await sliced(self._lineage.continued(turn.scope, reading, self._loader.structural))
        else:
            turn.tokenised, prompt = tokenised, tokenised.prompt
            identity = Identity(prompt, reading.message_hashes, media=request.media, user_starts=tokenised.user_starts)
            if tokenised.is_sure and _is_whole(request) and turn.scope == reading.scope:
                identity.exact, identity.pieces, identity.unscaled = True, tokenised.ids, prompt.tokens
        if identity:  # after a failure too, since its cause may stay in the history for good
            self._lineage.remember(turn.scope, reading, identity)
        return identity

    async def _estimate(self, turn: _Turn, earlier: _Turn | None) -> Identity:
        structural, reading, request = self._loader.structural, turn.reading, turn.reading.request
        calibrates = _is_whole(request)
        if isinstance(request, Raw):
            estimate = await sliced(structural.raw(turn.scope, request))
            calibrates &= any(isinstance(part, str) for part in request.parts)
        else:
            before = earlier.estimate if earlier else None
            estimate = turn.estimate = await sliced(structural.chat(turn.scope, request, before, reading.kept or 0))
        unscaled = estimate.row.ends[-1] if calibrates else 0
        identity = Identity(
            estimate.prompt,
            reading.message_hashes,
            media=request.media,
            user_starts=estimate.user_starts,
            unscaled=unscaled,
        )
        if structural.counts and (isinstance(request, Chat) or request.verbatim):
            _add_what_is_known(identity, request, estimate, structural.counts)
        return identity

    def _note_failure(self, error: Exception) -> None:
        self.failures += 1
        if self.failures.bit_count() == 1:  # ever more rarely
            cause = str(error) if isinstance(error, RenderError) else type(error).__name__
            log.warning("could not tokenise a request; estimated it", model=self._model, cause=cause, n=self.failures)


def _add_what_is_known(identity: Identity, request: Chat | Raw, estimate: Estimate, counts: Counts) -> None:
    """Gives an estimate the tokens that are known of it, and says what is left to learn."""
    prompt = identity.prompt
    if isinstance(request, Raw) and all(isinstance(part, list) for part in request.parts):
        identity.pieces = [array("I", part) for part in request.parts if isinstance(part, list)]
        identity.exact = True
        return
    identity.learns, identity.closed_loop = True, estimate.closed_loop
    if estimate.counted and identity.unscaled:
        identity.counted = prompt.ends[estimate.counted - 1]
        identity.unscaled -= estimate.row.ends[estimate.counted - 1]
    if request.media:  # a picture's tokens do not tell it from another
        return
    ids = counts.token_ids(prompt, estimate.closed_loop)
    identity.pieces = [ids] if ids else ()
    identity.wants_ids = estimate.counted < len(prompt.ends) or len(ids) < prompt.tokens
    if estimate.closed_loop is not None:
        identity.earlier_ids = counts.token_ids(prompt, None)


def _is_whole(request: Chat | Raw) -> bool:
    """Tells whether the backend will count just what Milepost sees."""
    if request.media:
        return False
    return request.verbatim if isinstance(request, Raw) else not request.continues


def _has_many_ids(prompt: object) -> bool:
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    return isinstance(prompt, list) and len(prompt) > _INLINE_IDS
