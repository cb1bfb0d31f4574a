"""Hashes of the parts of a chat that most often change between turns, which explain a miss."""

from milepost.core.value import value


@value()
class System:
    """Hashes of the leading system messages: whole, and without each usual source of change."""

    whole: int = 0
    unattributed: int = 0  # without Claude Code's billing line
    undated: int = 0  # without dates and times either


@value()
class Traits:
    """What is compared between two turns of a conversation, to say why the later one missed."""

    system: System = System()
    tools: tuple[tuple[int, int], ...] = ()  # a hash of each one's name, and one of all of it
    options: int = 0  # a hash of the template's options and the body's unknown fields
    systems: tuple[int, ...] = ()  # the indices of the system messages
    # The index of the first message with reasoning since the user's last message but one.
    reasoning: int | None = None
