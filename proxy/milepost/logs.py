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

MAX_BACKLOG_LINES = 10_000
FLUSH_SECONDS = 2.0  # the longest that the backlog may delay an exit
GATHER_SECONDS = 0.05  # between writes; to wake the thread costs more than to render a line
STDERR = 2


class Writer:
    """A structlog logger that never waits: with a full backlog it drops the line and counts it.

    Its thread passes lines to `write`. `notice` renders the line that says how many were dropped.
    """

    def __init__(
        self,
        write: Callable[[str], None],
        notice: Callable[[int], str],
        backlog: int = MAX_BACKLOG_LINES,
    ) -> None:
        self.dropped = 0
        self._write = write
        self._notice = notice
        self._lines: deque[str] = deque()
        self._backlog = backlog
        self._due = threading.Event()  # set to wake the thread
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._drain, name="milepost-log", daemon=True)
        self._thread.start()

    def msg(self, line: str) -> None:
        """Add a rendered line to the backlog, or drop it if that is full."""
        if len(self._lines) >= self._backlog:
            self.dropped += 1
            return
        self._lines.append(line)
        if not self._due.is_set():
            self._due.set()

    debug = info = warning = error = critical = msg

    def close(self) -> None:
        """Write the backlog, but give up on a stopped reader so that the process can exit."""
        self._closed.set()
        self._due.set()
        self._thread.join(FLUSH_SECONDS)

    def _drain(self) -> None:
        """Write the backlog in batches, until the writer is closed and nothing is left."""
        reported = 0
        while self._lines or not self._closed.is_set():
            self._due.wait()
            self._due.clear()
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            try:
                if lines:
                    self._write("\n".join(lines))
                unreported = self.dropped - reported
                if unreported:
                    reported += unreported
                    self._write(self._notice(unreported))
            except OSError:
                self.dropped += len(lines)
            self._closed.wait(GATHER_SECONDS)


class _StandardLibrary(logging.Handler):
    """Passes the records of the standard library's `logging` on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        """Log a record at the nearest standard level that is not above its own."""
        fields: dict[str, Any] = {"logger": record.name}
        if record.exc_info:
            _, error, _ = record.exc_info
            fields |= _error_fields(error)
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = str(record.msg)
        rounded_down = record.levelno // 10 * 10  # the standard levels are multiples of ten
        level = min(max(rounded_down, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(level, message, **fields)


def _error_fields(error: BaseException | None) -> dict[str, object]:
    """Return what may be logged of an error: its traceback, or only its name."""
    if not error:
        return {}
    # aiohttp's parse errors quote the offending bytes, which may be a key or a prompt.
    if type(error).__module__ == "aiohttp.http_exceptions":
        return {"error": type(error).__name__}
    return {"exc_info": error}


_writer: Writer | None = None  # logging is process-wide by nature


def configure(level: str = "info", format: str = "auto") -> None:  # noqa: A002
    """Set up the log. `format` is console, json, or auto: console on a terminal."""
    global _writer
    close()
    terminal = os.isatty(STDERR)
    console = format == "console"
    if format == "auto":
        console = terminal
    processors = _processors(console=console, terminal=terminal)

    def notice(lines: int) -> str:
        event: Any = {"event": "log lines dropped", "lines": lines}
        for processor in processors:
            event = processor(None, "warning", event)
        return str(event)

    writer = Writer(_write_stderr, notice)
    _writer = writer
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=lambda *_: writer,
    )
    # Below warning, HTTP libraries log URLs and headers.
    library_threshold = max(threshold, logging.WARNING)
    logging.basicConfig(handlers=[_StandardLibrary()], level=library_threshold, force=True)
    logging.captureWarnings(True)


def dropped() -> int:
    """Count the lines lost because stderr could not keep up."""
    if _writer is None:
        return 0
    return _writer.dropped


@atexit.register
def close() -> None:
    """Write what is left of the log, and stop its thread."""
    global _writer
    if _writer:
        _writer.close()
        _writer = None


def escape(text: str) -> str:
    """Spell out what could forge a line, drive a terminal or fail to encode."""
    if text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def _processors(console: bool, terminal: bool) -> list[Processor]:
    """Return the steps that turn an event into a line, for a person's `console` or as JSON."""
    render: Processor
    if console:
        add_time = structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False)
        render = structlog.dev.ConsoleRenderer(
            colors=terminal and not os.environ.get("NO_COLOR"),
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,
        )
    else:
        add_time = structlog.processors.TimeStamper(fmt="iso", utc=True)
        render = _render_json
    return [
        structlog.processors.add_log_level,
        add_time,
        # Plain text, since richer tracebacks show locals, and so prompts.
        structlog.processors.format_exc_info,
        _escape_event,
        render,
    ]


def _render_json(_logger: object, _method: str, event: EventDict) -> str:
    return msgspec.json.encode(event).decode()


def _escape_event(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Escape every value of an event. Plain text and numbers, the usual case, are passed over."""
    traceback = event.pop("exception", None)
    for key, value in event.items():
        is_plain_text = type(value) is str and value.isprintable()
        if not is_plain_text and type(value) not in (int, float):
            event[key] = _escape_value(value)
    if traceback:
        # Indented, so that no line of an exception's message can pass for a record.
        event["exception"] = "\n".join(f"  {escape(line)}" for line in str(traceback).split("\n"))
    return event


def _escape_value(value: object) -> Any:
    """Return a value as JSON can hold it, with all the text in it escaped."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {escape(str(key)): _escape_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_escape_value(item) for item in value]
    return escape(str(value))


def _write_stderr(line: str) -> None:
    """Write a line to the file descriptor of stderr, however long that takes.

    `sys.stderr` has a lock, and a daemon thread that holds it at exit aborts the interpreter.
    """
    data = memoryview(f"{line}\n".encode())
    while data:
        try:
            written = os.write(STDERR, data)
            data = data[written:]
        except BlockingIOError:
            select.select([], [STDERR], [])
