import pytest

from milepost.dialects.raw_json import with_values
from milepost.dialects.repairs import repaired

BOTH = ("attribution-line", "tool-order")
LINE = b"x-anthropic-billing-header: cc_version=2.1.9.a1b; cc_entrypoint=cli; cch=12345;"
STEADY = b"x-anthropic-billing-header: cc_version=0; cc_entrypoint=cli; cch=fffff;"


@pytest.mark.parametrize(
    "shape",
    [
        b'{"messages":[{"role":"user","content":"LINE"}],"system":"@Keep cch=1; \\u00e9","t":1.0e0}',
        b'{"system":[{"cache_control":{"text":"LINE"},"text":"@"},{"text":"LINE"}],"messages":[]}',
        b'{"messages":[{"content":[{"text":"@\\nRules"}],"role":"system"},{"role":"tool","content":"LINE"}]}',
        b'{"input":[{"role":"developer","content":"@"}]}',
    ],
)
def test_only_an_attribution_line_that_starts_the_system_prompt_is_repaired(shape):
    shape = shape.replace(b"LINE", LINE)
    assert repaired(shape.replace(b"@", LINE), BOTH) == shape.replace(b"@", STEADY)


def test_sorting_tools_moves_each_tool_whole_in_any_dialect():
    tools = [b'{"name":"a","input_schema":{"z":1.50,"a":2}}', b'{"function":{"name":"b"}}', b'{ "type":"web_search" }']
    shape = b'{"x":{"tools": [2, 1]},"tools":[%s,%s,%s],"n":1e0}'
    assert repaired(shape % (tools[2], tools[0], tools[1]), BOTH) == shape % tuple(tools)


@pytest.mark.parametrize(
    "body",
    [
        b'{"messages":[{"role":"user","content":"%s"}]}' % LINE,
        b'{"tools":[{"name":2},1]}',
        b'{"tools":null,"system":[],"x":"%s"}' % LINE,
        b'{"tools":' + b"[" * 100_000,
        b'"tools"\xff',
    ],
    ids=range(5),
)
def test_a_body_that_needs_no_repair_is_left_alone(body):
    assert repaired(body, BOTH) == body


def test_of_a_repeated_field_the_last_is_repaired_since_engines_take_that():
    body = b'{"tools":[{"name":"b"},{"name":"a"}],"tools":[{"name":"d"},{"name":"c"}]}'
    assert repaired(body, BOTH) == b'{"tools":[{"name":"c"},{"name":"d"}]}'


def test_values_are_replaced_at_any_depth_and_the_others_keep_their_bytes():
    body = b'{"a": [{"b": 1.50, "c": 0}, [ 1e0 ], 0], "d": "\\u0041"}'
    changed = with_values(body, {("a", 0, "c"): b"7", ("a", 2): b"[ ]"})
    assert changed == b'{"a":[{"b":1.50,"c":7},[ 1e0 ],[ ]],"d":"\\u0041"}'
