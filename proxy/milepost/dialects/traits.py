"""Hashes of the parts of a chat that most often change under a conversation, from which a miss is explained."""

from milepost.core.value import value


@value()
class System:
    """Hashes of the leading system messages: whole, and with each usual source of change taken out."""

    whole: int = 0
    unattributed: int = 0  # without Claude Code's billing line
    undated: int = 0  # without dates and times either


@value()
class Traits:
    system: System = System()
    tools: tuple[tuple[int, int], ...] = ()  # a hash of each one's name, and one of all of it
    options: int = 0  # a hash of the template's options and the body's unknown fields
    systems: tuple[int, ...] = ()  # the indices of the system messages
    reasoning: int | None = None  # the first message with reasoning since the last user's message but one
