"""The book of usage, and its file."""

from pathlib import Path

import pytest

from milepost.state import codec, wire
from milepost.state.changes import ResponseStored, UsageCounted
from milepost.state.responses_file import read_responses
from milepost.state.usage import MAX_DAYS, Totals, UsageBook, UsageRow
from milepost.state.usage_file import read_usage, usage_kept

FIXTURES = Path(__file__).with_name("fixtures")
SAMPLE = UsageRow(20_000, 7, "acme", "ann", Totals(7, 6, 5, 4, 3, 2, 1.5))


def row(requests, day=0, source=1):
    return UsageRow(day, source, "", "ann", Totals(requests))


def test_a_row_that_is_heard_twice_or_late_counts_once():
    book = UsageBook()
    book.merge([row(1), row(3), row(3), row(2), row(5, source=2)])
    assert list(book) == [row(3), row(5, source=2)]


def test_the_oldest_days_go_first(monkeypatch):
    book = UsageBook()
    book.merge(row(1, day) for day in range(MAX_DAYS + 5))
    assert min(kept.day for kept in book) == 5
    monkeypatch.setattr("milepost.state.usage.MAX_ROWS", 2)
    book.merge([row(1, day=0)])
    assert [kept.day for kept in book] == [MAX_DAYS + 3, MAX_DAYS + 4]


def test_only_what_redis_lacks_is_shared_again():
    book = UsageBook()
    book.merge([row(2, day) for day in range(4)])
    book.doubt()
    book.merge([row(1, day=0), row(2, day=1), row(3, day=2)])
    assert book.take_unheard() == [row(2, day=0), row(2, day=3)]
    assert book.take_unheard() == []


async def test_every_count_survives_redis_and_the_file(tmp_path):
    entry = wire.LogEntry(1, 1, 0.0, UsageCounted((SAMPLE, row(1))))
    assert codec.decode(codec.encode(entry)) == entry
    async with usage_kept(book := UsageBook(), tmp_path, 1, lambda: 0.0):
        book.merge([SAMPLE])
    assert read_usage(tmp_path / "usage-1.json") == read_usage(FIXTURES / "usage-1.json") == [SAMPLE]
    assert read_responses(FIXTURES / "responses-2.jsonl") == [ResponseStored("resp_1", "paged", "acme", "ann")]


@pytest.mark.parametrize(("content", "kept"), [('{"version": 2, "rows": {}}', True), ('{"version": 1, "ro', False)])
async def test_a_newer_file_is_left_alone_and_a_damaged_one_replaced(tmp_path, log, content, kept):
    (path := tmp_path / "usage-1.json").write_text(content)
    async with usage_kept(book := UsageBook(), tmp_path, 1, lambda: 0.0):
        book.merge([SAMPLE])
    assert (path.read_text() == content, len(log)) == (kept, 1)
