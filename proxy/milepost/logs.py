"""One log on stderr, for structlog and the standard library alike.

Lines are rendered by the caller and written by a thread, because a full pipe or a paused
terminal would otherwise stall every stream on the event loop.
"""

import atexit
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, Processor

BACKLOG_LINES = 10_000
FLUSH_SECONDS = 2.0
GATHER_SECONDS = 0.05  # between writes; waking the thread for each line costs more than rendering it
STDERR = 2


class Writer:
    """A structlog logger that never waits: with a full backlog it drops the line and counts it."""

    def __init__(self, write: Callable[[str], None], notice: Callable[[int], str], backlog: int = BACKLOG_LINES):
        self.dropped = 0
        self._write, self._notice = write, notice
        self._lines: deque[str] = deque()
        self._backlog = backlog
        self._due, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._drain, name="milepost-log", daemon=True)
        self._thread.start()

    def msg(self, line: str) -> None:
        if len(self._lines) >= self._backlog:
            self.dropped += 1
            return
        self._lines.append(line)
        if not self._due.is_set():
            self._due.set()

    debug = info = warning = error = critical = msg

    def close(self) -> None:
        """Write the backlog, but give up on a reader that has stopped, so that the process can exit."""
        self._closed.set()
        self._due.set()
        self._thread.join(FLUSH_SECONDS)

    def _drain(self) -> None:
        reported = 0
        while self._lines or not self._closed.is_set():
            self._due.wait()
            self._due.clear()
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            try:
                if lines:
                    self._write("\n".join(lines))
                if unreported := self.dropped - reported:
                    reported += unreported
                    self._write(self._notice(unreported))
            except OSError:
                self.dropped += len(lines)
            self._closed.wait(GATHER_SECONDS)


class _StandardLibrary(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = {"logger": record.name}
        if record.exc_info and (error := record.exc_info[1]):
            # aiohttp's parse errors quote the offending bytes, which may be a key or a prompt.
            quotes_request = type(error).__module__ == "aiohttp.http_exceptions"
            fields |= {"error": type(error).__name__} if quotes_request else {"exc_info": error}
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = str(record.msg)
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(level, message, **fields)


_writer: Writer | None = None  # logging is process-wide by nature


def configure(level: str = "info", format: str = "auto") -> None:  # noqa: A002
    """Set up the log. `format` is console, json, or auto: console on a terminal."""
    global _writer
    close()
    terminal = os.isatty(STDERR)
    processors = _processors(console=format == "console" or (format == "auto" and terminal), terminal=terminal)

    def notice(lines: int) -> str:
        event: Any = {"event": "log lines dropped", "lines": lines}
        for processor in processors:
            event = processor(None, "warning", event)
        return str(event)

    writer = _writer = Writer(_write_stderr, notice)
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=lambda *_: writer,
    )
    # Below warning, HTTP libraries log URLs and headers.
    logging.basicConfig(handlers=[_StandardLibrary()], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)


def dropped() -> int:
    """Count the lines lost because stderr could not keep up."""
    return _writer.dropped if _writer else 0


@atexit.register
def close() -> None:
    global _writer
    if _writer:
        _writer.close()
        _writer = None


def escape(text: str) -> str:
    """Spell out what could forge a line, drive a terminal or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _processors(console: bool, terminal: bool) -> list[Processor]:
    colors = terminal and not os.environ.get("NO_COLOR")
    return [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
        structlog.processors.format_exc_info,  # plain text: richer tracebacks show locals, and so prompts
        _escape_event,
        structlog.dev.ConsoleRenderer(colors=colors, sort_keys=False, exception_formatter=structlog.dev.plain_traceback)
        if console
        else _render_json,
    ]


def _render_json(_logger: object, _method: str, event: EventDict) -> str:
    return msgspec.json.encode(event).decode()


def _escape_event(_logger: object, _method: str, event: EventDict) -> EventDict:
    traceback = event.pop("exception", None)
    for key, item in event.items():
        if not (item.isprintable() if type(item) is str else type(item) in (int, float)):
            event[key] = _escape_value(item)
    if traceback:
        # Indented, so that no line of an exception's message can pass for a record.
        event["exception"] = "\n".join(f"  {escape(line)}" for line in str(traceback).split("\n"))
    return event


def _escape_value(value: object) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {escape(str(key)): _escape_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_escape_value(item) for item in value]
    return escape(str(value))


def _write_stderr(line: str) -> None:
    # Not sys.stderr: a daemon thread that is blocked holding its lock aborts the interpreter at exit.
    data = memoryview(f"{line}\n".encode())
    while data:
        try:
            data = data[os.write(STDERR, data) :]
        except BlockingIOError:
            select.select([], [STDERR], [])
