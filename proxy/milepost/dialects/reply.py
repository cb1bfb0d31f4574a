"""What Milepost learns from a response."""

from dataclasses import dataclass


@dataclass(slots=True)
class Reply:
    """A count that the backend did not give is None, which is not the same as zero."""

    prompt_tokens: int | None = None  # the whole prompt, cached part included
    cached_tokens: int | None = None
    inferred: bool = False  # cached_tokens comes from timing, not from the backend
    output_tokens: int | None = None
    prefill_seconds: float | None = None
    first_token: float | None = None  # when a stream's first event came, comments and progress reports aside
    response_id: str | None = None  # Responses only
    completion_id: str | None = None  # of a chat stream, which llama.cpp's control route takes
    finished: bool = False  # the dialect's own end of answer, or an error event, was seen
    failed: bool = False  # an error arrived inside a 200
