"""Test what a llama.cpp server's slot files can do, since its version does not say.

The test overwrites one slot with a few prompts. It never repeats a prompt with the cache on, which would abort
an older build on a hybrid model.

Every restart and model swap makes a new process, and the whole test prefills about 1,100 tokens. So the long prompt
is left out for a *set-up* that has passed before: the same command line, model file and build, and the same answer to
the short prompt to the last bit. That answer shows RoPE settings from the environment, which a command line does not.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.core.file_sizes import FileSizes
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.slot_files import (
    Capabilities,
    CompatGroup,
    Likeliest,
    Probed,
    Resumes,
    Weights,
    group_id,
    marker_name,
)
from milepost.engines.base import BackendInfo, whole_number
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.llamacpp.rules import LAST_TOKENS

MARKER = [*range(100, 220, 10)]  # ids that every vocabulary has
LONGER = [*MARKER, *range(220, 252)]
BRANCH_AT = 10  # past the marker's one checkpoint, and short of its end
LONG = [100 + index // 8 for index in range(1024)]  # a RoPE base 1% off turns some angles by 0.4 over it
LIKELIEST = 4
MOST_SETUPS = 32  # on record for a group
WHOLE_TEXT = 'root ::= "a"'  # the engine gives no probabilities with half a character; they are from before sampling
NO_SAVE_PATH = "it does not save slots; start it with --slot-save-path"


async def probe_slot_files(
    driver: LlamaDriver, info: BackendInfo, groups: Sequence[CompatGroup], *, founder: str, command: Sequence[str]
) -> Probed:
    """Find a server's group and what its files can do. `command` is how it was started, or empty if that is unknown."""
    found = Capabilities(info.instance, info.model, info.context)
    if not await driver.can_save():
        return replace(found, reason=NO_SAVE_PATH), None
    adapters = await driver.adapters()
    # The slot is the engine's choice, so that what it held goes to the prompt cache.
    slot, answer = await _answer(driver, None, MARKER)
    setup = await asyncio.to_thread(_setup, command, info, answer) if command and not adapters else None
    for known in groups:
        if setup in known.probed and (resumes := await _recheck(driver, slot, known)):
            return replace(found, group=known.id, resumes=resumes, erases=True), known
    all_on = {"lora": [{"id": index, "scale": 1.0} for index in range(len(adapters))]} if adapters else {}
    long = LONG[: (info.context or len(LONG)) - LIKELIEST]
    _, long_answer = await _answer(driver, slot, long, **all_on)
    weights = Weights(repr([card.get("meta") for card in info.cards]), answer, long_answer)
    group = await _join(driver, slot, weights, groups)
    if group is None:
        group = CompatGroup(group_id(weights, founder, {each.id for each in groups}), weights, FileSizes(0, 0))
    elif not group.weights.long_answer:
        group = replace(group, weights=weights)
    try:
        group = await _measure(driver, slot, group)
        resumes = await _resumes(driver, slot, group.marker)
    except Unreachable:
        raise
    except StepFailed as error:
        return replace(found, reason=f"a trial save failed ({error}); is its --slot-save-path writable?"), None
    await driver.erase(slot)
    if setup and setup not in group.probed:
        group = replace(group, probed=(setup, *group.probed)[:MOST_SETUPS])
    return replace(found, group=group.id, resumes=resumes, erases=True, adapters=adapters), group


def _setup(command: Sequence[str], info: BackendInfo, answer: Likeliest) -> str:
    """Give a set-up's digest. It blocks, to find when the model's file was written, if that is on this machine."""
    written = None
    with suppress(OSError, ValueError):
        written = Path(str(info.props.get("model_path"))).stat().st_mtime_ns
    return hashlib.sha256(repr((list(command), info.model, written, answer)).encode()).hexdigest()[:32]


async def _recheck(driver: LlamaDriver, slot: int, group: CompatGroup) -> Resumes | None:
    """Check that the engine reads and writes a group's marker as it is on record. None calls for the whole test."""
    if await _join(driver, slot, group.weights, [group]) is None:
        return None
    try:
        await driver.complete(slot, MARKER, cache_prompt=False)
        if (await driver.save(slot, group.marker)).size != group.marker_bytes:
            return None
        resumes = await _resumes(driver, slot, group.marker)
    except Unreachable:
        raise
    except StepFailed:
        return None
    await driver.erase(slot)
    return resumes


async def _join(driver: LlamaDriver, slot: int, weights: Weights, groups: Sequence[CompatGroup]) -> CompatGroup | None:
    """Find the group whose marker file this engine can reach and restore."""
    for group in groups:
        if group.marker_bytes and group.weights.match(weights):
            try:
                if (await driver.restore(slot, group.marker)).tokens == len(MARKER):
                    return group
            except Unreachable:
                raise
            except StepFailed:
                continue
    return None


async def _measure(driver: LlamaDriver, slot: int, group: CompatGroup) -> CompatGroup:
    """Measure the bytes of a token and of a checkpoint. The last file stays, as the group's marker.

    Prompts of up to LAST_TOKENS get no checkpoint, and the longer two get one each.
    """
    prompts, sizes = (MARKER[:1], MARKER[:LAST_TOKENS], LONGER, MARKER), []
    for ids in prompts:
        await driver.complete(slot, ids, cache_prompt=False)
        saved = await driver.save(slot, marker_name(group.id))
        if saved.tokens != len(ids):
            raise StepFailed("the slot did not hold the trial prompt")
        sizes.append(saved.size)
    per_token = (sizes[1] - sizes[0]) / (LAST_TOKENS - 1)
    base = sizes[0] - per_token
    far, near = (size - base - per_token * len(ids) for size, ids in zip(sizes[2:], prompts[2:], strict=True))
    growth = max(far - near, 0) / (len(LONGER) - len(MARKER))
    checkpoint_base = max(round(near - growth * (len(MARKER) - LAST_TOKENS)), 0)
    measured = FileSizes(round(base), per_token, checkpoint_base, growth, window=group.sizes.window)
    return replace(group, sizes=measured, marker_bytes=sizes[-1])


async def _resumes(driver: LlamaDriver, slot: int, marker: str) -> Resumes:
    """Restore the marker and branch from it, to see how much of a file the engine can use."""
    await driver.restore(slot, marker)
    answer = await driver.complete(slot, [*MARKER[:BRANCH_AT], 7], cache_prompt=True)
    cached = whole_number(answer, "timings", "cache_n")
    if cached == BRANCH_AT:
        return "anywhere"
    return "checkpoints" if cached else "end"


async def _answer(driver: LlamaDriver, slot: int | None, ids: Sequence[int], **options: Any) -> tuple[int, Likeliest]:
    """Give the slot that a prompt ran in, and its likeliest next tokens."""
    options |= {"cache_prompt": False, "n_predict": 1, "n_probs": LIKELIEST, "temperature": 0, "grammar": WHOLE_TEXT}
    answer = await driver.complete(slot, ids, **options)
    try:
        tops = answer["completion_probabilities"][0]["top_logprobs"]
        return answer["id_slot"], tuple((int(each["id"]), float(each["logprob"])) for each in tops[:LIKELIEST])
    except (LookupError, TypeError, ValueError):
        raise StepFailed("/completion gave no probabilities, so its weights cannot be told from others") from None
