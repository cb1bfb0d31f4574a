"""Read a response as it is relayed: its usage, its first output, and whether it really ended.

A *document* is a whole response, or the JSON of one event of a stream. A backend may send anything
in one, so the helpers here take a field of the wrong type for an absent one.
"""

import re
from typing import Any

from milepost.dialects.dialect import Dialect, Reply
from milepost.dialects.raw_json import parse_document, search_fields
from milepost.dialects.request import Json, child

# Of a long document only the two ends are kept: ids come first, and counts and endings last.
_END_BYTES = 256 * 1024
_MAX_DOCUMENT_BYTES = 3 * _END_BYTES
_GAP = b"\0"  # stands for the middle. It is not JSON, so the ends never parse as one document

_ENDING_WITHOUT_JSON = re.compile(rb"\n(?:data: ?\[DONE\]|(?P<error>error:|event: ?error\b))")
_EVENT = re.compile(rb"\n(?:data: ?)?(\{[^\n]*)")
_TOOL_CALL = re.compile(rb'"tool_calls"\s*:\s*\[\s*\{')
_COMPLETION_ID = re.compile(rb'"id"\s*:\s*"(chatcmpl-[\w-]{1,128})"')


def marks(endings: bytes) -> re.Pattern[bytes]:
    """Return a pattern that finds usage, an error, or a dialect's `endings` after an opening quote.

    A quote inside generated text is escaped, so output cannot pass for one of these.
    """
    return re.compile(rb'"(?:(?:usage|timings)"\s*:\s*\{|error"|%s)' % endings)


def count_in(holder: Json, field: str, otherwise: int | None = None) -> int | None:
    """Return the number of tokens in a field, or `otherwise` unless it holds a believable one."""
    value = holder.get(field)
    if type(value) is int and 0 <= value < 2**31:
        return value
    return otherwise


def text_in(holder: Json, field: str) -> str:
    """Return the text in a field, or "" if it holds anything else."""
    value = holder.get(field)
    if isinstance(value, str):
        return value
    return ""


def objects_in(holder: Json, field: str) -> list[Json]:
    """Return the objects of the list in a field, and nothing for anything else."""
    value = holder.get(field)
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def has_any(holder: Json, *fields: str) -> bool:
    """Tell whether any of these fields holds something. A reply may open with them all empty."""
    return any(holder.get(field) for field in fields)


def read_timings(reply: Reply, document: Json) -> None:
    """Update a reply from the `timings` that llama.cpp adds in several dialects."""
    timings = child(document, "timings")
    if not timings:
        return
    cached = count_in(timings, "cache_n")
    prefilled = count_in(timings, "prompt_n")
    if cached is not None and prefilled is not None:
        reply.prompt_tokens = cached + prefilled
        reply.cached_tokens = cached
    reply.output_tokens = count_in(timings, "predicted_n", reply.output_tokens)
    reply.prefill_seconds = _seconds_in(timings, "prompt_ms", reply.prefill_seconds)
    reply.output_seconds = _seconds_in(timings, "predicted_ms", reply.output_seconds)


def _seconds_in(timings: Json, field: str, otherwise: float | None) -> float | None:
    """Return a field's milliseconds as seconds, or `otherwise` unless they are believable."""
    milliseconds = timings.get(field)
    if isinstance(milliseconds, int | float) and 0 <= milliseconds < 1e12:
        return milliseconds / 1000
    return otherwise


class ReplyWatcher:
    """Reads a `Reply` from chunks that may be cut anywhere. It is bounded, and never raises."""

    def __init__(self, dialect: Dialect, streamed: bool) -> None:
        self.reply = Reply()  # what is known so far
        self._dialect = dialect
        self._streamed = streamed
        self._counts: dict[str, int] = {}  # the dialect's own; see `Dialect.read_usage`
        self._pending = bytearray()  # the unfinished line, or the unstreamed body
        self._dropped_middle = False  # of `_pending`, which had grown too long
        self._awaits_output = True

    def feed(self, chunk: bytes, now: float | None = None) -> None:
        """Take the next chunk of the response, which arrived at `now`."""
        lines_end = 0
        if self._streamed:
            lines_end = chunk.rfind(b"\n") + 1
        if lines_end:
            lines = b"".join((b"\n", self._pending, chunk[:lines_end]))
            self._pending.clear()
            if self._awaits_output:
                self._find_first_output(lines, now)
            self._read_lines(lines, salvage=True)
            if self.reply.finished and self._awaits_output:
                self._note_first_output(now)
        self._pending += chunk[lines_end:]
        if len(self._pending) > _MAX_DOCUMENT_BYTES:
            self._pending[_END_BYTES:-_END_BYTES] = _GAP
            self._dropped_middle = True

    def close(self) -> Reply:
        """Read what is left of the response, and return the reply."""
        if self._streamed:
            # A last line may lack its newline. One that was cut short is no ending, so no salvage.
            self._read_lines(b"\n" + self._pending + b"\n", salvage=False)
        elif self._pending:
            self._read_unstreamed(bytes(self._pending))
        self._pending.clear()
        return self.reply

    def _find_first_output(self, lines: bytes, now: float | None) -> None:
        """Read a stream's opening events: for its id, and for whether the model has begun."""
        for event in _EVENT.findall(lines):
            if self.reply.completion_id is None:
                self.reply.completion_id = _completion_id(event)
            if self._has_output(event):
                self._note_first_output(now)
                # SwiftLM and Ollama hold a tool call back, which hides when it began.
                if not _TOOL_CALL.search(event):
                    self.reply.first_token = now
                return

    def _note_first_output(self, now: float | None) -> None:
        self._awaits_output = False
        self.reply.first_output = now

    def _has_output(self, event: bytes) -> bool:
        document = _parse_unless_long(event)
        return isinstance(document, dict) and self._dialect.has_output(document)

    def _read_unstreamed(self, body: bytes) -> None:
        is_whole = self._read_document(body, salvage=self._dropped_middle)
        seems_whole = self._dropped_middle and body.rstrip().endswith(b"}")
        if is_whole or seems_whole:
            self.reply.finished = True

    def _read_lines(self, lines: bytes, salvage: bool) -> None:
        """Read lines that start and end with a newline, and parse those with a dialect's mark.

        Nearly all lines are deltas, which have no mark and so cost only two searches.
        """
        for ending in _ENDING_WITHOUT_JSON.finditer(lines):
            self.reply.finished = True
            if ending["error"]:
                self.reply.failed = True
        line_end = 0
        while mark := self._dialect.reply_marks.search(lines, line_end):
            line_start = lines.rfind(b"\n", 0, mark.start()) + 1
            line_end = lines.index(b"\n", mark.end())
            if lines.startswith((b"data:", b"{"), line_start):
                self._read_document(lines[line_start:line_end].removeprefix(b"data:"), salvage)

    def _read_document(self, data: bytes, salvage: bool) -> bool:
        """Read one document, and tell whether it parsed. If not, `salvage` searches it instead."""
        document = _parse_unless_long(data)
        is_whole = document is not None
        if salvage and not is_whole:
            document = _salvage(data, self._dialect.reply_fields)
        if isinstance(document, dict):
            if document.get("error") or document.get("type") == "error":
                self.reply.failed = True
                self.reply.finished = True
            self._dialect.read_usage(self.reply, document, self._counts)
        return is_whole


def _completion_id(event: bytes) -> str | None:
    found = _COMPLETION_ID.search(event)
    if found is None:
        return None
    return found[1].decode()


def _parse_unless_long(data: bytes) -> Any:
    if len(data) > _MAX_DOCUMENT_BYTES:
        return None
    return parse_document(data)


def _salvage(data: bytes, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the named fields, all at the top, of a document that is too long or spans lines."""
    if len(data) > 2 * _END_BYTES:
        data = data[:_END_BYTES] + _GAP + data[-_END_BYTES:]
    document: dict[str, Any] = {}
    for name, value in search_fields(data, names):
        if name in ("id", "type"):
            # Inner objects have these too. The outermost come first, unless the keys are sorted.
            names_response = isinstance(value, str) and value.startswith(("resp_", "response."))
            if name not in document or names_response:
                document[name] = value
        elif value and not isinstance(value, list):  # `stop` also names a list of stop words
            document[name] = value
    return document
