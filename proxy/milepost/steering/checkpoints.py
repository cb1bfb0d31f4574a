"""Where to stop and save while reading a prompt, and which files of its chain then give way."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Retention, thin
from milepost.steering.saved import Saved
from milepost.steering.scene import SHORTEST_GAIN, Scene
from milepost.steering.tree import NEWCOMER, Tree
from milepost.steering.vault import Vault

TAIL_DISTANCE = 512
SPAN_WANTED = 0.08  # the chance that a branch resumes from a given checkpoint on the way
TICK = 1e-4  # orders the checkpoints of one request in time


def worth_saving(scene: Scene, vault: Vault, ask: Ask, start: int) -> list[Saved]:
    """The checkpoints past `start` that would repay their saving, in order."""
    prompt, outlook = ask.prompt, scene.outlook
    chain = scene.catalogue.chain(vault.id, prompt)
    taken = [0, *(file.position for file in chain)]
    wanted = {prompt.root: NEWCOMER} | {prompt.settled: outlook.returns * scene.need}
    tails = [_boundary(prompt, prompt.settled - TAIL_DISTANCE, TAIL_DISTANCE)] if scene.rules.tail else []
    # The last file will probably show that one is enough, and each stop on the way slows the reading.
    every = 0 if vault.seems_trimmable else scene.retention.every
    for position in (*periodic(prompt, start, every), *tails):
        wanted.setdefault(position, min(SPAN_WANTED, outlook.returns))
    drafts = []
    for position, chance in wanted.items():
        gain = position - max(at for at in taken if at <= max(position, 0))
        pinned = outlook.pinned and position in (prompt.root, prompt.settled)
        if not start <= position < prompt.tokens or gain < (1 if pinned else SHORTEST_GAIN):
            continue
        entry = Entry(prompt.cut(position), outlook.now, ask.tip if position == prompt.settled else 0)
        draft = scene.draft(vault, entry, position, tail=position in tails)
        if position == prompt.settled:
            # Unsaved tokens are at risk on every turn until they are saved, and pile up at this turn's pace.
            chance *= max(gain / max(position - start, 1) / 2, 1.0)
        if pinned or scene.pays(gain * chance, draft):
            drafts.append(draft)
            taken.append(position)
    drafts.sort(key=lambda draft: draft.position)
    return [replace(d, entry=replace(d.entry, used=outlook.now + TICK * n)) for n, d in enumerate(drafts, start=1)]


def periodic(prompt: Prompt, start: int, every: int) -> list[int]:
    """Near each multiple of `every`, at the start of a message where there is one, since that is where edits begin."""
    if not every:
        return []
    multiples = range((start // every + 1) * every, prompt.settled - every // 4, every)
    return [at for multiple in multiples if (at := _boundary(prompt, multiple, every // 2)) > prompt.root + every // 4]


def _boundary(prompt: Prompt, position: int, slack: int) -> int:
    """The last message's start within `slack` before a position, or else the last block's end."""
    message = bisect_right(prompt.boundaries, position)
    if message and position - prompt.boundaries[message - 1] <= slack:
        return prompt.boundaries[message - 1]
    return prompt.ends[max(bisect_right(prompt.ends, position) - 1, 0)]


def thinned(
    tree: Tree, chain: Sequence[Saved], drafts: Sequence[Saved], resumed: Saved | None, retention: Retention, now: float
) -> tuple[list[Saved], list[Saved]]:
    """The drafts that the policy would still hold at the end, and the files that it lets go.

    A file from which another conversation also descends stays for that one's sake.
    """
    if drafts[-1].trimmable:
        return list(drafts), [file for file in chain if file.pinned_until <= now]
    marks = {file.position: file.checkpoint(now) for file in (*chain, *drafts)}
    if resumed and resumed.position in marks:
        marks[resumed.position] = replace(marks[resumed.position], used=now)
    kept = {mark.position for mark in thin([marks[position] for position in sorted(marks)], retention)}
    forks = [file.position for file in chain if any(child not in chain for child in tree.children[file])]
    leaving = [file for file in chain if file.position not in kept and file.position > max(forks, default=0)]
    return [draft for draft in drafts if draft.position in kept], leaving
