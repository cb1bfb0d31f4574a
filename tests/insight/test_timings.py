"""The speed by which tokens spared become seconds."""

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import fitted_half_speed_depth
from milepost.core.protocols import NullMirror
from milepost.core.request import Usage
from milepost.insight import timings
from milepost.insight.timings import LongPrefills
from tests.core.test_prefill_speed import MAC, RTX_5090, time_prefill


def converse(backend, prefills, model, true_speed, turns=12):
    for start in range(0, turns * 4_000, 4_000):
        end = start + 4_000
        seconds = true_speed.seconds(start, end)
        time_prefill(backend, start, end, seconds)
        prefills.note(backend.name, model, Usage(reached=end, prefilled=4_000, prefill_seconds=seconds))


def test_the_backend_s_own_fit_is_not_made_again(monkeypatch):
    fits = []
    monkeypatch.setattr(timings, "fitted_half_speed_depth", lambda timed: fits.append(fitted_half_speed_depth(timed)))
    backend, prefills = BackendState("A", NullMirror()), LongPrefills()
    converse(backend, prefills, "m", MAC)
    assert (prefills.speed(backend, "m"), fits) == (pytest.approx(MAC), [])


def test_after_a_restart_the_stored_timings_give_the_whole_curve():
    prefills = LongPrefills()
    converse(BackendState("A", NullMirror()), prefills, "m", MAC)
    assert prefills.speed(BackendState("A", NullMirror()), "m") == pytest.approx(MAC)


def test_each_model_of_one_backend_has_its_own_curve():
    backend, prefills = BackendState("A", NullMirror()), LongPrefills()
    converse(backend, prefills, "large", MAC)
    converse(backend, prefills, "small", RTX_5090)
    assert prefills.speed(backend, "large") == pytest.approx(MAC)
    assert prefills.speed(backend, "small") == pytest.approx(RTX_5090)
