"""Decide `--repair system-prompt`: keep a conversation's cached system prompt when its own changes.

The engine gets the system prompt with which the conversation began. Each change becomes a *note* at
the end of the newest input. The client knows nothing of the notes, so they are added again at every
later turn, each in its place:

    the client sends                      the engine gets
    Monday   | hello                      Monday | hello
    Tuesday  | hello, hi, go on           Monday | hello, hi, go on + note(Monday to Tuesday)
    Tuesday  | hello, hi, go on, ok, why  Monday | hello, hi, go on + note(...), ok, why

One rule keeps the model informed through retries, edits and compaction: the first system prompt,
with the notes that are sent, always gives the one that the client has sent now. A note is left out
once the history up to its place has changed, and the newest note then makes up the difference.
Where that would take more than a few lines, the request goes as it came, and begins a conversation.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.json import decode, encode
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from milepost.dialects.dialect import Dialect
from milepost.dialects.folding import with_text_appended
from milepost.dialects.line_changes import Edit, Lines, describe, edited, few_edits, lines_of
from milepost.dialects.raw_json import Place, with_values
from milepost.dialects.reminders import untagged, with_reminders
from milepost.dialects.request import Json
from milepost.dialects.turn_reader import Turn

MAX_NOTES_CHARACTERS = 16_000  # of one conversation, since its notes take up the model's context
# Two conversations may have the same first request, such as "hello", and the same reply to it. One
# that shares this many items after that request is taken to be no other.
_DISTINCTIVE_ITEMS = 2
_MAX_COMPARED = 16  # system prompts, with one turn's; if more conversations fit it, none is chosen


class Note(Struct, frozen=True):
    """One change of a system prompt, as the model was told of it."""

    item: int  # the index of the input that carries it, counted from the system prompt's end
    text: str
    edits: tuple[Edit, ...]


class Conversation(Struct, frozen=True):
    """What is remembered of one branch of a conversation.

    It is stored with its notes, so the fields of both keep their names.
    """

    name: str
    scope: str  # as in `Turn`
    system: tuple[str, ...]  # the system prompt that the engine gets
    reminders: tuple[str, ...]  # and those that it gets in the first message
    opening_items: int  # how many items its first request had
    digests: tuple[int, ...]  # of the items of its latest request
    latest_system: int  # a digest of that request's own system prompt
    notes: tuple[Note, ...] = ()


class _Match(NamedTuple):
    """A conversation that a request may belong to."""

    conversation: Conversation
    shared_items: int  # at the start of both

    @property
    def is_distinctive(self) -> bool:
        return self.shared_items >= self.conversation.opening_items + _DISTINCTIVE_ITEMS

    @property
    def evidence(self) -> int:
        """Return the shared items, less any that two conversations might share by chance."""
        if self.is_distinctive:
            return self.shared_items
        return self.conversation.opening_items


def conversation_after(turn: Turn, known: Iterable[Conversation], new_name: str) -> Conversation:
    """Return a turn's conversation, with that turn added. `known` lists the most recent first.

    It has the name of the known one that it replaces, or else `new_name`.
    """
    begun = Conversation(
        name=new_name,
        scope=turn.scope,
        system=turn.system,
        reminders=turn.reminders,
        opening_items=len(turn.items),
        digests=tuple(item.digest for item in turn.items),
        latest_system=xxh3_64_intdigest(encode(_lines(turn))),
    )
    found = _find(turn, begun, known)
    if found is None:
        return begun
    match, notes = found

    name = match.conversation.name
    if _leaves_branch(match):
        name = new_name
    return replace(
        match.conversation,
        name=name,
        digests=begun.digests,
        latest_system=begun.latest_system,
        notes=notes,
    )


def body_for(dialect: Dialect, body: bytes, turn: Turn, conversation: Conversation) -> bytes:
    """Return a turn's body with its conversation's system prompt and notes."""
    outline = turn.outline
    values: dict[Place, bytes] = {}
    parts = zip(outline.system_texts, turn.system, conversation.system, strict=True)
    for place, sent, cached in parts:
        if sent != cached:
            values[place] = encode(cached)

    items: dict[int, Json] = {}  # those that change, by index
    if turn.reminders != conversation.reminders:
        items[0] = with_reminders(dialect, decode(outline.items[0]), conversation.reminders)
    for note in conversation.notes:
        item = items.get(note.item) or decode(outline.items[note.item])
        items[note.item] = with_text_appended(dialect, item, note.text)
    for index, item in items.items():
        values[dialect.history, outline.leading_items + index] = encode(item)
    return with_values(body, values)


def _find(
    turn: Turn, begun: Conversation, known: Iterable[Conversation]
) -> tuple[_Match, tuple[Note, ...]] | None:
    """Return the conversation that a turn belongs to and the turn's notes, or None if in doubt.

    It is the one with the most evidence, of those whose system prompt is *near*: a few lines away.
    A wrong choice would show the model some lines of another conversation's system prompt.
    """
    matches = [
        _Match(conversation, _count_shared(conversation.digests, begun.digests))
        for conversation in known
        if conversation.scope == turn.scope
    ]
    matches = [match for match in matches if _may_belong(turn, match)]
    matches.sort(key=attrgetter("evidence"), reverse=True)  # equals stay the most recent first

    comparisons_left = _MAX_COMPARED
    for _, equals in groupby(matches, attrgetter("evidence")):
        rivals = _unchanged_or_all(list(equals), begun)
        comparisons_left -= len(rivals)
        if comparisons_left < 0:
            return None
        near = [
            (match, notes) for match in rivals if (notes := _notes_for(turn, match)) is not None
        ]
        if not near:
            continue
        are_branches = all(match.is_distinctive for match, _ in near)
        have_one_system = len({match.conversation.latest_system for match, _ in near}) == 1
        if are_branches or have_one_system:
            return near[0]
        return None
    return None


def _unchanged_or_all(matches: list[_Match], begun: Conversation) -> list[_Match]:
    """Return the first match whose latest request had the turn's own system prompt, or else all."""
    for match in matches:
        if match.conversation.latest_system == begun.latest_system:
            return [match]
    return matches


def _may_belong(turn: Turn, match: _Match) -> bool:
    """Tell whether a turn shares a conversation's distinctive start, or may be its second turn."""
    if match.is_distinctive:
        return True
    conversation = match.conversation
    later_items = turn.items[conversation.opening_items :]
    is_first_turn = not later_items
    # Once a conversation has had its first reply, the turn must have the same.
    needed_items = min(len(conversation.digests), conversation.opening_items + 1)
    if is_first_turn or match.shared_items < needed_items:
        return False
    replies = sum(is_reply for is_reply, _ in groupby(item.is_reply for item in later_items))
    return replies <= 1


def _notes_for(turn: Turn, match: _Match) -> tuple[Note, ...] | None:
    """Return the notes that lead from the cached system prompt to the turn's, or None."""
    inputs = [index for index, item in enumerate(turn.items) if item.is_input]
    if not inputs:
        return None
    newest = inputs[-1]
    conversation = match.conversation
    # A retry's own note is made anew, and comes out the same unless its system prompt differs.
    notes = [note for note in conversation.notes if note.item < min(match.shared_items, newest)]

    told = edited(_lines(conversation), (edit for note in notes for edit in note.edits))
    wanted = _lines(turn)
    edits = few_edits(told, wanted)
    if edits is None:
        return None
    if edits:
        notes.append(Note(newest, describe(edits, wanted), tuple(edits)))
    if sum(len(note.text) for note in notes) > MAX_NOTES_CHARACTERS:
        return None
    return tuple(notes)


def _leaves_branch(match: _Match) -> bool:
    """Tell whether a turn parts from a branch that must be remembered beside its own."""
    conversation = match.conversation
    goes_on = match.shared_items == len(conversation.digests)
    if goes_on:
        return False
    drops_notes = any(note.item >= match.shared_items for note in conversation.notes)
    return drops_notes or not match.is_distinctive


def _lines(holder: Turn | Conversation) -> Lines:
    """Return the lines of a system prompt, with the first message's reminders as its last part."""
    return lines_of([*holder.system, untagged(holder.reminders)])


def _count_shared(left: Sequence[int], right: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(left, right, strict=False)):
        if one != other:
            return index
    return min(len(left), len(right))
