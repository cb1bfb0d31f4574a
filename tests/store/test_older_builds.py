"""Restores that would abort a llama.cpp whose files hold no checkpoints."""

from dataclasses import replace

import pytest

from milepost.store.older_builds import may_restore
from tests.store.views import CAPABILITIES, held, saved

OLDER_BUILD = replace(CAPABILITIES, resumes="end")


@pytest.mark.parametrize(("output", "tokens", "may"), [(10, 1011, True), (10, 1010, False), (0, 1000, False)])
def test_an_older_build_restores_a_file_only_for_a_longer_prompt(output, tokens, may):
    file = saved("a", held("a", output=output))
    prompt = held("a", tokens).prompt
    assert may_restore(OLDER_BUILD, file, prompt) == may
    assert may_restore(CAPABILITIES, file, prompt)
    assert may_restore(replace(OLDER_BUILD, erases=False), file, prompt)


def test_the_same_prompt_does_not_pass_for_a_longer_one_because_its_length_is_overestimated():
    assert not may_restore(OLDER_BUILD, replace(saved("a"), tokens=900), held("a").prompt)
