"""Which checkpoints of a saved conversation stay, under the user's policy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from milepost.core.entry import Entry
from milepost.core.retention import Checkpoint, thin
from milepost.core.slot_files import USUAL_TAIL, SlotFile
from milepost.store.limits import MAX_SPACING, StoreLimits
from milepost.store.tree import FileTree

# The tails of llama.cpp's usual batch sizes, since a backend's own may not have been given.
USUAL_TAILS = (516, 1028, 2048)
TURN_CHECKPOINTS = 3  # the most that an ordinary turn adds to the engine's list


def kept_checkpoints(
    positions: Sequence[int],
    entry: Entry,
    limits: StoreLimits,
    context: int | None,
    tail: int = USUAL_TAIL,
) -> list[int]:
    """Choose among the checkpoints in one file, whose positions are the engine's own, ascending.

    The last two are pinned, since the next turn resumes from the one before the last wherever a
    template rewrites the start of the output. So is one that a cut has placed for the next turn,
    and the last within the system prompt, from which new conversations start. One before either of
    those is worth its place only if it lies well before, as after the tools. The engine takes one
    `tail` tokens before the end of each prompt.
    """
    in_system_prompt = [at for at in positions if as_in_entry(at, entry) <= entry.prompt.system_end]
    placed = {mark.position for mark in entry.checkpoints if mark.pinned}.intersection(positions)
    placed.add(max(in_system_prompt, default=0))
    pinned = {*placed, *positions[-2:]}

    chain: list[Checkpoint] = []
    for at in positions:
        is_just_before_placed = any(place - tail <= at < place for place in placed)
        if at in placed or not is_just_before_placed:
            is_tail = entry.prompt.tokens - at in (tail, *USUAL_TAILS)
            # Resuming drops all later checkpoints, so the deepest is the most recently used.
            chain.append(Checkpoint(at, used=at, pinned=at in pinned, tail=is_tail))
    gaps = (later.position - earlier.position for earlier, later in pairwise(chain))
    retention = limits.retention(context, widest_gap=max(gaps, default=0))
    if not limits.tail:
        chain[1:] = [mark for mark in chain[1:] if mark.pinned or not mark.tail]
    return [mark.position for mark in thin(chain, retention)]


def is_about_to_drop(held: Entry, saved_tokens: int, max_checkpoints: int) -> bool:
    """Tell whether a slot's next turn may cost it an early checkpoint that no save has caught.

    A full list first gives up the checkpoints that lie close to the one before. Once too few of
    those are left it gives up its first, and no edit or compaction before the second could resume
    at all.
    """
    far_apart: list[int] = []
    for checkpoint in held.checkpoints:
        if not far_apart or checkpoint.position - far_apart[-1] > MAX_SPACING:
            far_apart.append(checkpoint.position)
    is_full = len(far_apart) + TURN_CHECKPOINTS > max_checkpoints
    is_long = len(far_apart) > TURN_CHECKPOINTS  # or a very short list is saved at every turn
    return is_full and is_long and far_apart[0] > saved_tokens


def as_in_entry(position: int, entry: Entry) -> int:
    """Return one of the engine's positions as an entry has it.

    If the entry's own positions are estimates, that is its nearest checkpoint or message.
    """
    if entry.exact:
        return position
    places = [*(mark.position for mark in entry.checkpoints), *entry.prompt.boundaries]
    return min(places, key=lambda place: abs(place - position), default=position)


def with_checkpoints(entry: Entry, positions: Sequence[int]) -> Entry:
    """Replace an entry's predicted checkpoints with those that were read from its file."""
    places = sorted({as_in_entry(position, entry) for position in positions})
    checkpoints = tuple(Checkpoint(place, entry.used) for place in places)
    return replace(entry, checkpoints=checkpoints, checkpoints_made=len(positions))


def thinned_files(
    chain: Sequence[SlotFile],
    draft: SlotFile,
    tree: FileTree,
    limits: StoreLimits,
    context: int | None,
    now: float,
) -> list[SlotFile]:
    """List the files that leave a chain as `draft` joins it, where each holds one checkpoint.

    A file from which another conversation also descends stays for that one's sake.
    """
    marks = {
        file.position: Checkpoint(file.position, file.entry.used, file.pinned_until > now)
        for file in chain
    }
    marks[draft.position] = Checkpoint(draft.position, now)
    ascending = [marks[position] for position in sorted(marks)]
    kept = {mark.position for mark in thin(ascending, limits.retention(context))}
    forks = [file for file in chain if any(child not in chain for child in tree.children[file])]
    last_fork = max((file.position for file in forks), default=0)
    return [file for file in chain if file.position not in kept and file.position > last_fork]
