"""What one JSON document, a whole response or an event of a stream, adds to a `Reply`."""

from collections.abc import Mapping
from typing import Any

from milepost.dialects.reply import Reply

_ENDINGS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_FAILURES = ("error", "response.failed")
_MAX_ID = 256


class Tally:
    def __init__(self, dialect: str) -> None:
        self.reply = Reply()
        self._dialect = dialect
        self._inputs: dict[str, int] = {}  # Anthropic's addends, which may arrive in different events

    def add(self, document: Mapping[str, Any]) -> None:
        reply, kind = self.reply, document.get("type")
        # Responses and Messages events wrap the object that an unstreamed reply is.
        subject = _object(document, "response") or _object(document, "message") or document
        if kind in _FAILURES or document.get("error") or subject.get("status") == "failed":
            reply.failed = reply.finished = True
        if kind in _ENDINGS or document.get("stop") is True or _has_finish_reason(document):
            reply.finished = True
        if self._dialect == "responses" and reply.response_id is None:
            name = subject.get("id")
            reply.response_id = name if isinstance(name, str) and len(name) <= _MAX_ID else None

        # Native `tokens_cached` is the slot's final length and not reuse, so it is never read.
        self._set("prompt_tokens", _count(document, "tokens_evaluated"))
        self._set("output_tokens", _count(document, "tokens_predicted"))
        self._timings(_object(document, "timings") or _object(subject, "timings"))
        if document.get("done") is True and self._dialect.startswith("ollama"):
            self._ollama_ending(document)
        usage = _object(subject, "usage")
        if self._dialect == "messages":
            self._additive_usage(usage)
        else:
            self._inclusive_usage(usage)

    def _timings(self, timings: Mapping[str, Any]) -> None:
        cached, read, elapsed = _count(timings, "cache_n"), _count(timings, "prompt_n"), timings.get("prompt_ms")
        if cached is not None and read is not None:
            self.reply.prompt_tokens, self.reply.cached_tokens = cached + read, cached
        self._set("output_tokens", _count(timings, "predicted_n"))
        if isinstance(elapsed, int | float) and 0 <= elapsed < 1e12:
            self.reply.prefill_seconds = elapsed / 1000

    def _ollama_ending(self, document: Mapping[str, Any]) -> None:
        self.reply.finished = True
        self._set("prompt_tokens", _count(document, "prompt_eval_count"))  # the whole prompt, on a hit too
        self._set("output_tokens", _count(document, "eval_count"))
        if type(nanoseconds := document.get("prompt_eval_duration")) is int and 0 <= nanoseconds < 1e18:
            self.reply.prefill_seconds = nanoseconds / 1e9

    def _inclusive_usage(self, usage: Mapping[str, Any]) -> None:
        for prompt, output in (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")):
            self._set("prompt_tokens", _count(usage, prompt))
            self._set("cached_tokens", _count(_object(usage, f"{prompt}_details"), "cached_tokens"))
            self._set("output_tokens", _count(usage, output))

    def _additive_usage(self, usage: Mapping[str, Any]) -> None:
        for name in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"):
            if (count := _count(usage, name)) is not None:
                self._inputs[name] = count
        # Some servers open with zeros and give the real counts only at the end.
        if "input_tokens" in self._inputs and (total := sum(self._inputs.values())):
            self.reply.prompt_tokens = total
            self._set("cached_tokens", self._inputs.get("cache_read_input_tokens"))
        self._set("output_tokens", _count(usage, "output_tokens"))

    def _set(self, field: str, count: int | None) -> None:
        if count is not None:
            setattr(self.reply, field, count)


def _has_finish_reason(document: Mapping[str, Any]) -> bool:
    choices = document.get("choices")
    return isinstance(choices, list) and any(isinstance(one, dict) and one.get("finish_reason") for one in choices)


def _object(holder: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    value = holder.get(field)
    return value if isinstance(value, dict) else {}


def _count(holder: Mapping[str, Any], field: str) -> int | None:
    value = holder.get(field)
    return value if type(value) is int and 0 <= value < 2**31 else None
