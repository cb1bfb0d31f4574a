"""Take one model's requests to their identities, with whichever tokenizer has loaded."""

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
from milepost.prompts.reading import Reading, read
from milepost.prompts.rendered import Rendered, Tokenised
from milepost.prompts.scope import scope_of, scope_within
from milepost.prompts.structural import Estimate, Structural
from milepost.prompts.traits import traits_of
from milepost_tokenizers.engine import EngineRoutes
from milepost_tokenizers.steps import finish, sliced
from milepost_tokenizers.template import RenderError

log = structlog.get_logger()

_MAX_INLINE_IDS = 16_384  # more are checked on a thread, since that cannot be done in steps
_MESSAGE_BYTES = 1000  # what a message takes in a `_Turn`, besides text that the body has too


@dataclass(slots=True)
class _Turn:
    """Each stage's result for one request, from which the conversation's next turn starts."""

    reading: Reading
    # The reading's scope, with a digest of the top-level fields that Milepost does not render.
    scope: bytes
    prompt_maker: Rendered | Structural  # the best at the time; it changes when a tokenizer loads
    traits: Traits | None = None
    estimate: Estimate | None = None
    tokenised: Tokenised | None = None

    def can_resume_from(self, earlier: "_Turn") -> bool:
        """Tell whether an earlier turn's prompt holds for the messages that this one has kept."""
        same_but_for_history = self.reading.kept_messages is not None
        return same_but_for_history and earlier.prompt_maker is self.prompt_maker

    def weight(self, body: Body) -> int:
        """Return roughly the bytes of memory that this takes, on top of its body."""
        weight = len(body.data) // 2  # a dialect copies text to join blocks or spell out arguments
        if isinstance(self.reading.request, Chat):
            weight += _MESSAGE_BYTES * len(self.reading.request.messages)
        if self.tokenised is not None:
            weight += self.tokenised.weight
        return weight


class Identifier:
    """Makes the identities of one model's requests, and learns from the backends' token counts."""

    def __init__(
        self,
        spec: str,
        model: str,
        engine: EngineRoutes | None,
        executor: Executor,
    ) -> None:
        """Prepare to use the tokenizer that `spec`, a value of `--tokenizer`, names."""
        self._model = model
        self._executor = executor
        self._loader = Loader(spec, model, engine=engine, executor=executor)
        self._lineage = Lineage()
        self._latest_traits: Traits | None = None  # the next request often has that system prompt
        self._disagreements = 0  # counts that should have been exact, and were not the backend's
        self.failures = 0  # requests that could not be tokenised, and were estimated

    @property
    def mode(self) -> str:
        """Return what counts tokens at present: "engine", "hf", "tiktoken" or "estimate"."""
        return self._loader.mode

    @property
    def learns(self) -> bool:
        """Tell whether the engine's counts are learnt after each request is sent; see `counts`."""
        return self._loader.structural.counts is not None

    async def load(self) -> None:
        """Load the tokenizer. This never raises, and tries again only if the engine was down."""
        await asyncio.shield(self._loader.start())

    async def identify(self, dialect: Dialect, body: Json, tenant: str = "") -> Identity:
        """Return a request's identity, or raise Uninterpretable if the body is not one prompt.

        A body that came from `Bodies` gets the same identity as any other, but sooner.
        """
        earlier: _Turn | None = None
        if isinstance(body, Body) and body.earlier is not None:
            earlier = body.earlier.notes
        try:
            turn = await self._read(dialect, body, tenant, earlier)
            if earlier is not None and not turn.can_resume_from(earlier):
                earlier = None
            identity = await self._tokenise(turn, earlier)
            if identity is None:
                identity = await self._estimate(turn, earlier)
            else:  # after a failure too, since its cause may stay in the history for good
                self._lineage.remember(turn.scope, turn.reading, identity)
        except RecursionError:
            raise Uninterpretable("the request is nested too deeply") from None
        identity.traits = turn.traits
        if isinstance(body, Body):
            body.keep(turn, turn.weight(body))
        return identity

    def observe(self, identity: Identity, prompt_tokens: int) -> None:
        """Take the backend's count of a prompt, and calibrate later estimates by it.

        If Milepost's count should have been exact, a different one only draws a warning, since the
        cause may lie in this one request.
        """
        if prompt_tokens <= 0:
            return
        structural = self._loader.structural
        if structural.counts is not None and identity.learns:
            structural.counts.learn_count(identity.prompt, prompt_tokens, identity.closed_loop)
        if not identity.unscaled:
            return
        if not identity.exact:
            structural.calibration.observe(identity.unscaled, prompt_tokens - identity.counted)
        elif identity.unscaled != prompt_tokens:
            self._note_disagreement(identity.unscaled, prompt_tokens)

    def observe_ids(self, identity: Identity, ids: "array[int]") -> None:
        """Take the engine's own tokens for a prompt whose identity had `wants_ids`."""
        counts = self._loader.structural.counts
        if counts is not None:
            earlier_ids = identity.earlier_ids or array("I")
            counts.learn_ids(identity.prompt, ids, identity.closed_loop, earlier_ids)

    async def _read(
        self,
        dialect: Dialect,
        body: Json,
        tenant: str,
        earlier: _Turn | None,
    ) -> _Turn:
        """Do all that needs no tokenizer, and then wait a moment for one that is loading."""
        earlier_reading = None
        similar_traits = None
        if earlier is not None:
            earlier_reading = earlier.reading
            similar_traits = earlier.traits

        steps = read(dialect, body, scope_of(self._model, tenant, dialect, body), earlier_reading)
        if "prompt" in body and _has_many_ids(body["prompt"]):
            loop = asyncio.get_running_loop()
            reading = await loop.run_in_executor(self._executor, finish, steps)
        else:
            reading = await sliced(steps)
        if not self._loader.is_final:
            await self._loader.wait()

        prompt_maker = self._loader.exact or self._loader.structural
        turn = _Turn(reading, self._full_scope(reading, tenant), prompt_maker)
        if isinstance(reading.request, Chat):
            if earlier is None:
                similar_traits = self._latest_traits
            same_settings = reading.kept_messages is not None
            turn.traits = traits_of(reading.request, similar_traits, same_settings)
            self._latest_traits = turn.traits
        return turn

    def _full_scope(self, reading: Reading, tenant: str) -> bytes:
        """Return a reading's scope, with the top-level fields that only the engine may render."""
        request = reading.request
        unrendered = request.unknown.encode()
        if isinstance(request, Chat) and not self._loader.shows_template:
            unrendered += request.skipped.encode()
        if tenant:
            return scope_within(reading.scope, unrendered)
        return reading.scope + unrendered

    async def _tokenise(self, turn: _Turn, earlier: _Turn | None) -> Identity | None:
        """Return the identity by the model's own tokens, or else by an earlier turn's, or None."""
        rendered = self._loader.exact
        if rendered is None:
            return None
        reading = turn.reading
        request = reading.request
        earlier_tokenised = None
        if earlier is not None:
            earlier_tokenised = earlier.tokenised
        try:
            if isinstance(request, Raw):
                tokenised = await rendered.raw(turn.scope, request)
            else:
                tokenised = await rendered.chat(turn.scope, request, reading, earlier_tokenised)
        except Exception as error:  # the backend may still be able to serve it
            self._note_failure(error)
            structural = self._loader.structural
            return await sliced(self._lineage.continued(turn.scope, reading, structural))

        turn.tokenised = tokenised
        identity = Identity(
            tokenised.prompt,
            reading.message_hashes,
            media=request.media,
            user_starts=tokenised.user_starts,
        )
        all_was_rendered = tokenised.is_sure and turn.scope == reading.scope
        if all_was_rendered and _is_all_visible(request):
            identity.exact = True
            identity.pieces = tokenised.ids
            identity.unscaled = tokenised.prompt.tokens
        return identity

    async def _estimate(self, turn: _Turn, earlier: _Turn | None) -> Identity:
        """Return the identity by the request's structure, with estimated counts."""
        structural = self._loader.structural
        reading = turn.reading
        request = reading.request
        if isinstance(request, Raw):
            estimate = await sliced(structural.raw(turn.scope, request))
        else:
            earlier_estimate = None
            if earlier is not None:
                earlier_estimate = earlier.estimate
            kept_messages = reading.kept_messages or 0
            steps = structural.chat(turn.scope, request, earlier_estimate, kept_messages)
            estimate = await sliced(steps)
            turn.estimate = estimate

        identity = Identity(
            estimate.prompt,
            reading.message_hashes,
            media=request.media,
            user_starts=estimate.user_starts,
        )
        if _is_all_visible(request) and not _is_only_ids(request):
            identity.unscaled = estimate.row.tokens
        is_rearranged = isinstance(request, Raw) and not request.verbatim
        if structural.counts is not None and not is_rearranged:
            _add_known_tokens(identity, request, estimate, structural.counts)
        return identity

    def _note_failure(self, error: Exception) -> None:
        self.failures += 1
        if not _is_worth_logging(self.failures):
            return
        cause = type(error).__name__  # its message may quote the prompt
        if isinstance(error, RenderError):
            cause = str(error)
        log.warning(
            "could not tokenise a request; estimated it",
            model=self._model,
            cause=cause,
            n=self.failures,
        )

    def _note_disagreement(self, counted: int, reported: int) -> None:
        self._disagreements += 1
        if _is_worth_logging(self._disagreements):
            log.warning(
                "token counts disagree with the backend",
                model=self._model,
                counted=counted,
                reported=reported,
                n=self._disagreements,
                hint="check that --tokenizer has the backend's own tokenizer and chat template",
            )


def _add_known_tokens(
    identity: Identity,
    request: Chat | Raw,
    estimate: Estimate,
    counts: Counts,
) -> None:
    """Add to an estimated identity the tokens that are known of it, and what is left to learn."""
    if isinstance(request, Raw) and _is_only_ids(request):
        identity.pieces = [array("I", part) for part in request.parts if isinstance(part, list)]
        identity.exact = True
        return

    prompt = identity.prompt
    identity.learns = True
    identity.closed_loop = estimate.closed_loop
    if estimate.counted_blocks and identity.unscaled:
        last_counted_block = estimate.counted_blocks - 1
        identity.counted = prompt.ends[last_counted_block]
        identity.unscaled -= estimate.row.ends[last_counted_block]
    if request.media:  # token ids do not tell one picture from another
        return

    ids = counts.token_ids(prompt, estimate.closed_loop)
    if ids:
        identity.pieces = [ids]
    has_uncounted_blocks = estimate.counted_blocks < len(prompt.ends)
    identity.wants_ids = has_uncounted_blocks or len(ids) < prompt.tokens
    if estimate.closed_loop is not None:
        identity.earlier_ids = counts.token_ids(prompt, closed_loop=None)


def _is_all_visible(request: Chat | Raw) -> bool:
    """Tell whether the backend will count just what Milepost sees, so the counts can compare."""
    if request.media:
        return False
    if isinstance(request, Raw):
        return request.verbatim
    return not request.continues


def _is_only_ids(request: Chat | Raw) -> bool:
    """Tell whether a request is token ids alone, whose count needs no estimate."""
    return isinstance(request, Raw) and all(isinstance(part, list) for part in request.parts)


def _has_many_ids(prompt: object) -> bool:
    """Tell whether a body's `prompt` is a long list, or a batch of one such list."""
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    return isinstance(prompt, list) and len(prompt) > _MAX_INLINE_IDS


def _is_worth_logging(occurrence: int) -> bool:
    """Tell whether this is the 1st, 2nd, 4th, 8th... time, so that a warning grows ever rarer."""
    return occurrence.bit_count() == 1
