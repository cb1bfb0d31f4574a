"""What each user has used, day by day.

Each process is a *source*, which counts in rows of its own. A row only grows, so of two copies the
one with more requests is the later. Rows can therefore be heard twice and in any order, from Redis
and from the state folder alike, and nothing is counted twice.
"""

from collections.abc import Iterable, Iterator

from milepost.core.value import value

DAY_SECONDS = 86_400
MAX_DAYS = 92  # with any usage; the oldest goes first
MAX_ROWS = 50_000

RowKey = tuple[int, int, str, str]  # a row's day, source, tenant and user


@value()
class Totals:
    """The sums over some requests."""

    requests: int = 0
    failed_requests: int = 0
    estimated_requests: int = 0  # whose tokens are Milepost's count, since the engine gave none
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    wait_seconds: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.requests + other.requests,
            self.failed_requests + other.failed_requests,
            self.estimated_requests + other.estimated_requests,
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            self.wait_seconds + other.wait_seconds,
        )


NOTHING = Totals()


@value()
class UsageRow:
    """What one source has counted for one user on one day."""

    day: int  # since the Unix epoch, in UTC
    source: int
    tenant: str
    user: str  # empty for whoever has the tenant's own key, or --api-key
    totals: Totals

    @property
    def key(self) -> RowKey:
        """Return what all copies of the row have in common."""
        return self.day, self.source, self.tenant, self.user


def day_of(seconds: float) -> int:
    """Return the day of a Unix time."""
    return int(seconds // DAY_SECONDS)


class UsageBook:
    """The latest copy of every source's rows."""

    def __init__(self) -> None:
        self._rows: dict[RowKey, UsageRow] = {}
        self._days: set[int] = set()
        self._unheard: dict[RowKey, UsageRow] = {}
        self.revision = 0  # grows with every change

    def __iter__(self) -> Iterator[UsageRow]:
        return iter(self._rows.values())

    def totals(self, key: RowKey) -> Totals:
        """Return a row's totals, which are zero if there is no such row."""
        row = self._rows.get(key)
        if row is None:
            return NOTHING
        return row.totals

    def merge(self, rows: Iterable[UsageRow]) -> None:
        """Take in those of the rows that are later than the book's own copies."""
        for row in rows:
            key = row.key
            growth = row.totals.requests - self.totals(key).requests
            if growth >= 0:
                self._unheard.pop(key, None)
            if growth > 0:
                self._rows[key] = row
                self._days.add(row.day)
                self.revision += 1
        while len(self._days) > MAX_DAYS or len(self._rows) > MAX_ROWS:
            self._drop_oldest_day()

    def doubt(self) -> None:
        """Take every row for one that Redis lacks, until it is heard again."""
        self._unheard = dict(self._rows)

    def take_unheard(self) -> list[UsageRow]:
        """Return the rows that have not been heard since `doubt`, which the caller must share."""
        unheard = list(self._unheard.values())
        self._unheard.clear()
        return unheard

    def _drop_oldest_day(self) -> None:
        oldest = min(self._days)
        self._days.remove(oldest)
        self._rows = {key: row for key, row in self._rows.items() if row.day != oldest}
