import math

import pytest


@pytest.fixture(autouse=True)
def equal_speeds(monkeypatch):
    """These engines answer at once, so a measured speed would show only the machine's load, and sway the choice."""
    monkeypatch.setattr("milepost.core.backend_state.MIN_TIMED_TOKENS", math.inf)
