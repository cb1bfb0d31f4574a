"""A backend's measured speed."""

from milepost.rate import Rate

DEFAULT_PREFILL_RATE = 1000.0
FEWEST_TOKENS = 64  # shorter reads are mostly overhead


class Speed:
    def __init__(self, prefill_rate: float | None = None) -> None:
        self._given = prefill_rate
        self.prefill = Rate()
        self.replies = Rate()

    @property
    def prefill_rate(self) -> float | None:
        """Tokens a second."""
        return self.prefill.value or self._given

    @property
    def reply_seconds(self) -> float:
        """How long a request stays after its prompt is read."""
        return 1 / rate if (rate := self.replies.value) else 0.0

    def learn_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= FEWEST_TOKENS:
            self.prefill.add(tokens, seconds)

    def learn_reply(self, seconds: float) -> None:
        self.replies.add(1, seconds)
