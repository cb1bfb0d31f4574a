"""Try out what a llama.cpp server's slot files can do, and fingerprint its answers.

The server's version says neither. A *step* is one prompt that a trial sends. A request that arrives
waits for the step in progress, so steps are short: the first is one token, and a longer one is
taken only once a shorter one has shown that it will be quick. No step repeats a prompt with the
cache on, which would abort an older build on a hybrid model.

A compat group's *marker* is a small slot file, which an engine restores to show that it belongs.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from milepost.core.file_sizes import FileSizes
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, CompatGroup, Likeliest, Resumes, Weights
from milepost.engines.base import BackendInfo, whole_number
from milepost.engines.launch import Command
from milepost.engines.llamacpp.cache.rules import LAST_TOKENS
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.llamacpp.model_files import PROGRAM, Installation, read_installation
from milepost.engines.llamacpp.sources import FlagSources
from milepost.engines.llamacpp.window import WindowFlags, has_window
from milepost.engines.local_process import LocalProcess, find_process
from milepost.engines.slots.probe import GaveWay, Survey, TooSlow, Turn
from milepost.engines.slots.routes import reported_milliseconds
from milepost.engines.slots.weights import fingerprint

MAX_STEP_SECONDS = 0.5

# Two prompts, of ids that every vocabulary has. RoPE settings and windows show only in a long one.
SHORT = [*range(100, 220, 10)]
LONG = [100 + index // 8 for index in range(1024)]
# The starts of SHORT whose files are measured. Only the last two get a checkpoint.
MEASURED_LENGTHS = (1, 2, LAST_TOKENS + 1, LAST_TOKENS + 2)
BRANCH_AT = 4  # past the marker's one checkpoint, and short of its end
BRANCH = [*SHORT[:BRANCH_AT], 7]

# Tokens in a step. It is part of the fingerprint, since the size of a batch changes the rounding.
CHUNK = 128
N_LIKELIEST = 4  # next tokens, whose probabilities are an answer
# The engine gives no probabilities with half a character, so a grammar has it sample a whole one.
# The probabilities are from before sampling.
WHOLE_CHARACTER_GRAMMAR = 'root ::= "a"'

NO_SAVE_PATH = "it does not save slots; start it with --slot-save-path"
WINDOW_FAULT = "llama.cpp can answer wrongly once it has restored a sliding-window model"


class _WindowFault(NamedTuple):
    """Why a server's restores would be wrong, if its model has a sliding window."""

    reason: str | None = None
    is_settled: bool = False  # no trial is to show whether it has one


class LlamaProbe:
    """The `SlotProbe` of one llama-server, which listens at `address`.

    `flags` is what the server's flags already say of its files. `declared` holds for a server
    whose process cannot be seen.
    """

    def __init__(
        self,
        driver: LlamaDriver,
        info: BackendInfo,
        address: tuple[str, int],
        flags: Capabilities,
        declared: WindowFlags,
    ) -> None:
        self._driver = driver
        self._info = info
        self._address = address
        self._flags = flags
        self._declared = declared
        self.linked_folder: Path | None = None  # has the files, if its own has only links to them
        self._adapters: tuple[float, ...] = ()
        # How far the trials have come.
        self._sizes: list[int] = []  # of the files of MEASURED_LENGTHS
        self._samples = Weights(_shape(info))
        self._answers: list[Likeliest] = []  # to each chunk of the vocabulary
        # In tokens: the longest step so far, and the longest that would take MAX_STEP_SECONDS.
        self._longest_step = 0
        self._quick_step = 1

    async def survey(self, adapters: tuple[float, ...] | None = None) -> Survey:
        """Look at the server and its process. Given its `adapters`, no call is made to wake it."""
        info = self._info
        found = replace(self._flags, instance=info.instance, model=info.model, context=info.context)
        process = await asyncio.to_thread(find_process, PROGRAM, *self._address)
        installation = await asyncio.to_thread(self._read_installation, process)
        files, slot_folder, projector_seen = installation
        if adapters is None:
            if not await self._driver.can_save():
                return Survey(replace(found, reason=NO_SAVE_PATH))
            adapters = await self._driver.adapters()
        fault = await asyncio.to_thread(self._window_fault, process)
        if fault.is_settled:
            return Survey(replace(found, reason=fault.reason))
        self._adapters = adapters
        if files and adapters:
            files = replace(files, settings=(*files.settings, adapters))

        modalities = info.props.get("modalities")
        has_projector = isinstance(modalities, dict) and any(modalities.values())
        projector_known = projector_seen and files is not None and files.loaded
        found = replace(
            found,
            erases=True,
            adapters=adapters,
            unknown_projector=has_projector and not projector_known,
            window_fault=fault.reason,
        )
        slot_folder = self.linked_folder or slot_folder
        return Survey(found, _shape(info), files, slot_folder, str(info.props.get("build_info")))

    async def measure(self, turn: Turn, group: CompatGroup) -> CompatGroup:
        """Save a few short prompts to learn files' sizes, then branch from the last.

        That file stays as the group's marker, and what the branch reuses shows where files resume.
        """
        # A trial that goes on keeps its sizes, but writes the marker again.
        del self._sizes[len(MEASURED_LENGTHS) - 1 :]
        for length in MEASURED_LENGTHS[len(self._sizes) :]:
            await self._answer(turn, SHORT[:length])
            self._sizes.append(await self._save(turn.slot, group.marker, length))
        await self._driver.restore(turn.slot, group.marker)
        branched = await self._complete(turn, BRANCH, cache_prompt=True)
        resumes = _resumes(whole_number(branched, "timings", "cache_n"))
        sizes = replace(_file_sizes(self._sizes), window=group.sizes.window)
        return replace(group, sizes=sizes, marker_bytes=self._sizes[-1], resumes=resumes)

    async def restores_marker(self, turn: Turn, group: CompatGroup) -> bool:
        """Tell whether the server reads the whole of a group's marker."""
        try:
            restored = await self._driver.restore(turn.slot, group.marker)
        except Unreachable:
            raise
        except StepFailed:
            return False
        return restored.size == group.marker_bytes

    async def sample_answers(self, turn: Turn, like: Weights) -> Weights:
        """Answer SHORT, and then LONG if `like` has an answer to it and matches so far."""
        if not self._samples.answer:
            short_answer = await self._answer(turn, SHORT)
            self._samples = replace(self._samples, answer=short_answer)
        alike_so_far = replace(like, long_answer=()).match(self._samples)
        if like.long_answer and alike_so_far and not self._samples.long_answer:
            long_answer = await self._answer(turn, self._long_prompt(), **self._all_adapters())
            self._samples = replace(self._samples, long_answer=long_answer)
        return self._samples

    async def read_vocabulary(self, turn: Turn) -> str | None:
        """Answer the vocabulary's next chunk. After the last, return the `answers` fingerprint.

        Every bit of each answer counts, since one changed embedding moves a chunk's probabilities
        very little.
        """
        first_id = len(self._answers) * CHUNK
        if first_id < self._vocabulary:
            chunk = range(first_id, min(first_id + CHUNK, self._vocabulary))
            self._answers.append(await self._answer(turn, chunk, **self._all_adapters()))
            return None
        long_answers = await self._answer_long_prompt_in_chunks(turn)
        return fingerprint("answers", self._answers, long_answers, self._adapters)

    def repeat_last_trial(self) -> None:
        """Have `measure` start again. `read_vocabulary` always repeats its last step."""
        self._sizes.clear()

    def tokens_to_measure(self) -> int:
        """Return how many tokens `measure` prefills."""
        return sum(MEASURED_LENGTHS) + BRANCH_AT

    def tokens_to_sample(self, like: Weights) -> int:
        """Return the most tokens that `sample_answers` prefills."""
        if like.long_answer:
            return len(SHORT) + len(LONG)
        return len(SHORT)

    def tokens_of_vocabulary_left(self) -> int:
        """Return how many tokens `read_vocabulary` has yet to prefill."""
        ids_left = max(self._vocabulary - len(self._answers) * CHUNK, 0)
        return ids_left + len(LONG)

    @property
    def _vocabulary(self) -> int:
        """Return the size of the model's vocabulary, or 0 if its card does not say."""
        sizes = [whole_number(card, "meta", "n_vocab") or 0 for card in self._info.cards]
        return max(sizes, default=0)

    def _read_installation(self, process: LocalProcess | None) -> Installation:
        if process is None:
            return Installation()
        model_path = str(self._info.props.get("model_path"))
        return read_installation(process, model_path, self._info.context)

    def _window_fault(self, process: LocalProcess | None) -> _WindowFault:
        """Judge the flags of the server's process, or else the declared ones. It blocks."""
        given = self._declared
        if process:
            given = WindowFlags.of(FlagSources(Command(process.arguments, 1, process.environ)))
        remedy = given.remedy()
        if remedy is None:
            return _WindowFault()
        reason = f"{WINDOW_FAULT}; start it {remedy}"
        # Under --swa-full, short files look like those of a model that has no window.
        if process is None:
            return _WindowFault(f"{reason}, and say so in its [[backend]] table", given.swa_full)
        model = process.folder / str(self._info.props.get("model_path"))
        return _WindowFault(reason, given.swa_full and has_window(model))

    def _long_prompt(self) -> list[int]:
        """Return as much of LONG as leaves some room in the context."""
        context = self._info.context or len(LONG)
        return LONG[: context - N_LIKELIEST]

    def _all_adapters(self) -> dict[str, Any]:
        """Return the field that applies every LoRA adapter, so that each shows in the answers."""
        if not self._adapters:
            return {}
        return {"lora": [{"id": index, "scale": 1.0} for index in range(len(self._adapters))]}

    async def _save(self, slot: int, name: str, tokens: int) -> int:
        """Save a slot that should hold this many tokens, and return the file's size."""
        try:
            saved = await self._driver.save(slot, name)
        except Unreachable:
            raise
        except StepFailed as error:
            message = f"a trial save failed ({error}); is its --slot-save-path writable?"
            raise StepFailed(message) from None
        if saved.tokens != tokens:
            raise StepFailed("the slot did not hold the trial prompt")
        return saved.size

    async def _answer_long_prompt_in_chunks(self, turn: Turn) -> list[Likeliest]:
        """Return the answer after each chunk. Each step resumes from the one before it."""
        prompt = self._long_prompt()
        answers = []
        for start in range(0, len(prompt), CHUNK):
            options = {"cache_prompt": start > 0, **self._all_adapters()}
            answer = await self._answer(turn, prompt[: start + CHUNK], cached=start, **options)
            answers.append(answer)
        return answers

    async def _answer(self, turn: Turn, ids: Sequence[int], **options: Any) -> Likeliest:
        """Return a prompt's likeliest next tokens, with their log probabilities."""
        options.setdefault("cache_prompt", False)
        answer = await self._complete(
            turn,
            ids,
            n_predict=1,
            n_probs=N_LIKELIEST,
            temperature=0,
            grammar=WHOLE_CHARACTER_GRAMMAR,
            **options,
        )
        try:
            likeliest = answer["completion_probabilities"][0]["top_logprobs"][:N_LIKELIEST]
            return tuple((int(token["id"]), float(token["logprob"])) for token in likeliest)
        except (LookupError, TypeError, ValueError):
            message = "/completion gave no probabilities, so its weights cannot be told from others"
            raise StepFailed(message) from None

    async def _complete(
        self,
        turn: Turn,
        ids: Sequence[int],
        cached: int = 0,
        **options: Any,
    ) -> Mapping[str, Any]:
        """Take a step for a prompt whose first `cached` tokens are in the slot. Raises TooSlow."""
        new_tokens = len(ids) - cached
        if not turn.urgent:
            await self._prove_quick(turn, new_tokens)
        return await self._step(turn, ids, new_tokens, **options)

    async def _prove_quick(self, turn: Turn, tokens: int) -> None:
        """Time ever longer prompts, until a step of this many tokens is known to be quick.

        Raises TooSlow once the next could not be twice as long as the longest so far.
        """
        while tokens > self._quick_step:
            if self._quick_step < 2 * self._longest_step:
                # The engine may only have been held up, so a later turn times it again.
                self._longest_step = 0
                raise TooSlow
            await self._step(turn, LONG[: self._quick_step], self._quick_step, cache_prompt=False)

    async def _step(
        self,
        turn: Turn,
        ids: Sequence[int],
        new_tokens: int,
        **options: Any,
    ) -> Mapping[str, Any]:
        """Send a prompt, and learn from its time how long a step may be. Raises GaveWay."""
        if not turn.urgent and turn.is_wanted():
            raise GaveWay
        answer = await self._driver.complete(turn.slot, ids, **options)
        self._longest_step = max(self._longest_step, new_tokens)
        milliseconds = reported_milliseconds(answer, "prompt_ms")
        if milliseconds is not None:
            seconds = max(milliseconds, 1) / 1000
            self._quick_step = max(self._quick_step, int(new_tokens * MAX_STEP_SECONDS / seconds))
        return answer


def _shape(info: BackendInfo) -> str:
    """Return what the model's card says of its dimensions, as a text to compare."""
    return repr([card.get("meta") for card in info.cards])


def _file_sizes(sizes: Sequence[int]) -> FileSizes:
    """Work out the bytes of a token and of a checkpoint, from the files of MEASURED_LENGTHS."""
    per_token = sizes[1] - sizes[0]
    base = sizes[0] - per_token
    # The other two files also hold a checkpoint: after one token, and after two.
    first_checkpoint = sizes[2] - base - per_token * MEASURED_LENGTHS[2]
    second_checkpoint = sizes[3] - base - per_token * MEASURED_LENGTHS[3]
    checkpoint_per_token = max(second_checkpoint - first_checkpoint, 0)
    checkpoint_base = max(first_checkpoint - checkpoint_per_token, 0)
    return FileSizes(base, per_token, checkpoint_base, checkpoint_per_token)


def _resumes(cached: int | None) -> Resumes:
    """Return where files resume, given how many tokens of the marker served BRANCH."""
    if cached == BRANCH_AT:
        return "anywhere"
    if cached:
        return "checkpoints"
    return "end"
