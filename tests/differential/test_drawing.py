"""What a seed decides."""

import json
from typing import get_args

from rig.differential.bodies import ROUTES
from rig.differential.day import Incident, Mode, marked_ask
from rig.differential.drawing import TEMPLATES, draw_day


def test_a_seed_gives_the_same_day_each_time():
    assert draw_day(7) == draw_day(7) != draw_day(8)


def test_a_few_dozen_days_have_every_set_up_route_and_incident():
    days = [draw_day(seed) for seed in range(40)]
    assert {day.setup.mode for day in days} == set(get_args(Mode))
    assert {day.setup.template for day in days} == set(TEMPLATES)
    assert {ask.path for day in days for ask in day.asks.values()} == set(ROUTES)
    assert {type(incident) for day in days for incident in day.incidents} == set(get_args(Incident))


def test_no_ask_can_be_taken_for_another():
    for seed in range(40):
        for number, ask in draw_day(seed).asks.items():
            assert marked_ask(json.dumps(ask.body)) in (number, None)
