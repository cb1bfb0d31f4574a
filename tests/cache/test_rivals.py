"""Which prompts an engine may already hold in full."""

from array import array
from dataclasses import replace

import pytest

from milepost.cache.beliefs import Habits
from milepost.cache.entry import HYBRID
from milepost.cache.mirror import Ask
from milepost.cache.rivals import RivalMirrors
from milepost.cache.slot_rules import SlotRules
from milepost.gateway.demands import opaque_demand
from tests.support.prompts import prompt, read, text

PING = prompt(text("ping", 300))


def after_reading(first):
    read(mirror := RivalMirrors(1, [SlotRules()], Habits([HYBRID])), Ask(first))
    return mirror


@pytest.mark.parametrize("scale", [0.6, 1, 1.6])
def test_a_repeat_is_known_however_the_estimate_of_its_length_has_moved(scale):
    again = replace(PING, ends=array("I", [int(end * scale) for end in PING.ends]))
    assert after_reading(PING).holding(again)


def test_a_longer_prompt_is_not_held():
    assert not after_reading(PING).holding(prompt([*text("ping", 300), *text("more", 100)]))


def test_a_prompt_that_could_not_be_read_repeats_only_itself():
    unread = opaque_demand(b"{}").ask.prompt
    assert after_reading(unread).holding(unread)
    assert not after_reading(PING).holding(unread)
