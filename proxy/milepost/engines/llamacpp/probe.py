"""Try out what a llama.cpp server's slot files can do, since its version does not say, and fingerprint its answers.

A request that arrives waits for the step in progress, so steps are short: the first is one token, and a longer one is
taken only once a shorter one has shown that it will be quick. No step repeats a prompt with the cache on, which would
abort an older build on a hybrid model.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from milepost.core.file_sizes import FileSizes
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, CompatGroup, Likeliest, Resumes, Weights
from milepost.engines.base import BackendInfo, whole_number
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.llamacpp.model_files import PROGRAM, Installation, read_installation
from milepost.engines.llamacpp.rules import LAST_TOKENS
from milepost.engines.local_process import find_process
from milepost.engines.slot_probe import GaveWay, Survey, TooSlow, Turn
from milepost.engines.weights import fingerprint

MAX_STEP_SECONDS = 0.5
SHORT = [*range(100, 220, 10)]  # ids that every vocabulary has
LONG = [100 + index // 8 for index in range(1024)]  # far enough for RoPE settings and windows to show
MEASURED = (1, 2, LAST_TOKENS + 1, LAST_TOKENS + 2)  # lengths of prompts; only the last two get a checkpoint
BRANCH_AT = 4  # past the marker's one checkpoint, and short of its end
CHUNK = 128  # tokens in a step. It is part of the fingerprint, since the size of a batch changes the rounding
LIKELIEST = 4
WHOLE_TEXT = 'root ::= "a"'  # the engine gives no probabilities with half a character; they are from before sampling
NO_SAVE_PATH = "it does not save slots; start it with --slot-save-path"


class LlamaProbe:
    """The `SlotProbe` of one llama-server, which listens at `address`. `flags` has what its flags say of its files."""

    def __init__(self, driver: LlamaDriver, info: BackendInfo, address: tuple[str, int], flags: Capabilities) -> None:
        self._driver = driver
        self._info = info
        self._address = address
        self._flags = flags
        self._adapters: tuple[float, ...] = ()
        self._sizes: list[int] = []  # of the files of MEASURED, so far
        self._samples = Weights(_shape(info))
        self._answers: list[Likeliest] = []  # to each chunk of the vocabulary, so far
        self._longest_step = 0  # tokens
        self._quick_step = 1  # the most tokens that are known to take no more than MAX_STEP_SECONDS

    async def survey(self, adapters: tuple[float, ...] | None = None) -> Survey:
        info = self._info
        found = replace(self._flags, instance=info.instance, model=info.model, context=info.context)
        files, slot_folder, projector_seen = await asyncio.to_thread(self._installation)
        if adapters is None:
            if not await self._driver.can_save():
                return Survey(replace(found, reason=NO_SAVE_PATH))
            adapters = await self._driver.adapters()
        self._adapters = adapters
        if files and adapters:
            files = replace(files, settings=(*files.settings, adapters))
        modalities = info.props.get("modalities")
        has_projector = isinstance(modalities, dict) and any(modalities.values())
        projector_known = projector_seen and files is not None and files.loaded
        found = replace(found, erases=True, adapters=adapters, unknown_projector=has_projector and not projector_known)
        return Survey(found, _shape(info), files, slot_folder, str(info.props.get("build_info")))

    async def measure(self, turn: Turn, group: CompatGroup) -> CompatGroup:
        del self._sizes[len(MEASURED) - 1 :]  # the last file is the marker, and is written with its trial
        for length in MEASURED[len(self._sizes) :]:
            await self._answer(turn, SHORT[:length])
            self._sizes.append(await self._save(turn.slot, group.marker, length))
        await self._driver.restore(turn.slot, group.marker)
        branched = await self._complete(turn, [*SHORT[:BRANCH_AT], 7], cache_prompt=True)
        resumes = _resumes(whole_number(branched, "timings", "cache_n"))
        sizes = replace(_file_sizes(self._sizes), window=group.sizes.window)
        return replace(group, sizes=sizes, marker_bytes=self._sizes[-1], resumes=resumes)

    async def restores_marker(self, turn: Turn, group: CompatGroup) -> bool:
        try:
            return (await self._driver.restore(turn.slot, group.marker)).size == group.marker_bytes
        except Unreachable:
            raise
        except StepFailed:
            return False

    async def sample_answers(self, turn: Turn, like: Weights) -> Weights:
        if not self._samples.answer:
            self._samples = replace(self._samples, answer=await self._answer(turn, SHORT))
        alike_so_far = replace(like, long_answer=()).match(self._samples)
        if like.long_answer and alike_so_far and not self._samples.long_answer:
            long_answer = await self._answer(turn, self._long_prompt(), **self._all_adapters())
            self._samples = replace(self._samples, long_answer=long_answer)
        return self._samples

    async def read_vocabulary(self, turn: Turn) -> str | None:
        """Every bit of each answer counts, since one changed embedding moves a chunk's probabilities very little."""
        start = len(self._answers) * CHUNK
        if start < self._vocabulary:
            chunk = range(start, min(start + CHUNK, self._vocabulary))
            self._answers.append(await self._answer(turn, chunk, **self._all_adapters()))
            return None
        long, long_answers = self._long_prompt(), []
        for start in range(0, len(long), CHUNK):
            options = {"cache_prompt": start > 0, **self._all_adapters()}
            long_answers.append(await self._answer(turn, long[: start + CHUNK], cached=start, **options))
        return fingerprint("answers", self._answers, long_answers, self._adapters)

    def repeat_last_trial(self) -> None:
        self._sizes.clear()  # the long prompt's answers are never kept

    def tokens_to_measure(self) -> int:
        return sum(MEASURED) + BRANCH_AT

    def tokens_to_sample(self, like: Weights) -> int:
        if like.long_answer:
            return len(SHORT) + len(LONG)
        return len(SHORT)

    def tokens_of_vocabulary_left(self) -> int:
        return max(self._vocabulary - len(self._answers) * CHUNK, 0) + len(LONG)

    @property
    def _vocabulary(self) -> int:
        return max((whole_number(card, "meta", "n_vocab") or 0 for card in self._info.cards), default=0)

    def _installation(self) -> Installation:
        process = find_process(PROGRAM, *self._address)
        if process is None:
            return Installation()
        return read_installation(process, str(self._info.props.get("model_path")), self._info.context)

    def _long_prompt(self) -> list[int]:
        return LONG[: (self._info.context or len(LONG)) - LIKELIEST]

    def _all_adapters(self) -> dict[str, Any]:
        if not self._adapters:
            return {}
        return {"lora": [{"id": index, "scale": 1.0} for index in range(len(self._adapters))]}

    async def _save(self, slot: int, name: str, tokens: int) -> int:
        try:
            saved = await self._driver.save(slot, name)
        except Unreachable:
            raise
        except StepFailed as error:
            raise StepFailed(f"a trial save failed ({error}); is its --slot-save-path writable?") from None
        if saved.tokens != tokens:
            raise StepFailed("the slot did not hold the trial prompt")
        return saved.size

    async def _answer(self, turn: Turn, ids: Sequence[int], **options: Any) -> Likeliest:
        """Return a prompt's likeliest next tokens."""
        asking: dict[str, Any] = {"n_predict": 1, "n_probs": LIKELIEST, "temperature": 0, "grammar": WHOLE_TEXT}
        options.setdefault("cache_prompt", False)
        answer = await self._complete(turn, ids, **asking, **options)
        try:
            likeliest = answer["completion_probabilities"][0]["top_logprobs"][:LIKELIEST]
            return tuple((int(token["id"]), float(token["logprob"])) for token in likeliest)
        except (LookupError, TypeError, ValueError):
            raise StepFailed("/completion gave no probabilities, so its weights cannot be told from others") from None

    async def _complete(self, turn: Turn, ids: Sequence[int], cached: int = 0, **options: Any) -> Mapping[str, Any]:
        """Take a step, if it will be quick. Where that is not known yet, ever longer prompts are timed first."""
        tokens = len(ids) - cached
        while not turn.urgent and tokens > self._quick_step:
            if self._quick_step < 2 * self._longest_step:
                self._longest_step = 0  # the engine may only have been held up, so a later turn times it again
                raise TooSlow
            await self._step(turn, LONG[: self._quick_step], self._quick_step, cache_prompt=False)
        return await self._step(turn, ids, tokens, **options)

    async def _step(self, turn: Turn, ids: Sequence[int], tokens: int, **options: Any) -> Mapping[str, Any]:
        if not turn.urgent and turn.is_wanted():
            raise GaveWay
        answer = await self._driver.complete(turn.slot, ids, **options)
        self._longest_step = max(self._longest_step, tokens)
        timings = answer.get("timings")
        if isinstance(timings, dict) and isinstance(milliseconds := timings.get("prompt_ms"), int | float):
            seconds = max(milliseconds, 1) / 1000
            self._quick_step = max(self._quick_step, int(tokens * MAX_STEP_SECONDS / seconds))
        return answer


def _shape(info: BackendInfo) -> str:
    return repr([card.get("meta") for card in info.cards])


def _file_sizes(sizes: Sequence[int]) -> FileSizes:
    """Work out the bytes of a token and of a checkpoint, from the sizes of the files of MEASURED."""
    per_token = sizes[1] - sizes[0]
    base = sizes[0] - per_token
    first_checkpoint = sizes[2] - base - per_token * MEASURED[2]  # after one token
    second_checkpoint = sizes[3] - base - per_token * MEASURED[3]  # after two
    growth = max(second_checkpoint - first_checkpoint, 0)
    return FileSizes(base, per_token, max(first_checkpoint - growth, 0), growth)


def _resumes(cached: int | None) -> Resumes:
    """Say where files resume, from how much of the marker served a branch."""
    if cached == BRANCH_AT:
        return "anywhere"
    if cached:
        return "checkpoints"
    return "end"
