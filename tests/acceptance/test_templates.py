"""The store serves a tool loop on real templates, although a side request destroys the slot between its steps."""

import pytest

from rig.tool_loops import measure, verdict


@pytest.mark.real
@pytest.mark.parametrize(
    ("template", "dialect", "steps"),
    [
        pytest.param("Qwen3.5-4B", "messages", 3, id="a deferred tool"),
        pytest.param("google-gemma-4-31B-it", "chat", 7, id="results inside the model's turn"),
        pytest.param("openai-gpt-oss-120b", "responses", 3, id="several headers to a reply"),
    ],
)
async def test_each_step_of_a_tool_loop_is_prefilled_once(tmp_path, template, dialect, steps):
    (row,) = await measure(template, [dialect], steps, tmp_path)
    assert row["verdict"] == "ok", row


@pytest.mark.parametrize(
    ("excess", "direct", "expected"),
    [
        (517, 4, "fails"),
        (900, 900, "the template rewrites earlier turns"),
        (3000, 900, "fails"),
        ("HTTP 500", 4, "fails"),
        ("HTTP 500", "HTTP 500", "the engine refuses it"),
    ],
)
def test_a_tool_loop_s_excess_prefill_is_excused_only_if_a_direct_run_has_as_much(excess, direct, expected):
    assert verdict(excess, direct) == expected
