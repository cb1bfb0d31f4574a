"""The APIs that Milepost routes: what a request asks the model to read, and what a response says it read.

A `Dialect` reduces a request to a `Chat` or a `Raw` prompt and words errors for its clients.
A `ReplyWatcher` reads a response as it passes. Nothing here changes what is forwarded.
"""

from milepost.dialects.dialect import ROUTED, Dialect, dialect_for
from milepost.dialects.reply import Reply
from milepost.dialects.request import Chat, Raw, Uninterpretable
from milepost.dialects.watcher import ReplyWatcher

__all__ = ["ROUTED", "Chat", "Dialect", "Raw", "Reply", "ReplyWatcher", "Uninterpretable", "dialect_for"]
