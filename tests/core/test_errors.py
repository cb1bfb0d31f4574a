"""Milepost's own errors."""

from milepost.core.errors import ProxyError, quoted, unavailable


def test_an_error_leaves_the_connection_open_and_adds_no_header_unless_it_says_so():
    error = ProxyError(400, "invalid", "No.")
    assert (str(error), error.headers, error.close) == ("No.", {}, False)


def test_a_client_is_told_to_try_again_when_nothing_can_serve_it():
    error = unavailable("no_backend", "Not now.")
    assert (error.status, error.headers, error.close) == (503, {"Retry-After": "2"}, False)


def test_a_client_s_word_is_quoted_short_and_on_one_line():
    assert quoted("\n" + "a" * 500) == "'\\n" + "a" * 199 + "'"
