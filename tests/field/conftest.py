import pytest

from milepost.routing.speed import Speed


@pytest.fixture(autouse=True)
def equal_speeds(monkeypatch):
    """These engines answer at once, so a measured speed would show only the machine's load, and sway the choice."""
    monkeypatch.setattr(Speed, "learn_prefill", lambda *_: None)
