"""Chat templates, rendered as llama.cpp renders them."""

from datetime import datetime

import pytest

from milepost_tokenizers.steps import finish
from milepost_tokenizers.template import ChatTemplate, Prepared, RenderError

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[go]{% endif %}"
USER = {"role": "user", "content": "Hi"}
PARTS = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}


def test_parts_are_joined_for_a_template_that_takes_text():
    assert ChatTemplate(PLAIN).render([{"role": "developer", "content": None}, PARTS]) == "[system][user]a\nb[go]"


def test_text_becomes_a_part_for_a_template_that_takes_only_parts():
    template = ChatTemplate("{% for m in messages %}{% for p in m.content %}({{ p.text }}){% endfor %}{% endfor %}")
    assert template.render([USER, PARTS]) == "(Hi)(a)(b)"


def test_a_system_prompt_joins_the_first_message_where_there_is_no_such_role():
    template = ChatTemplate("{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}")
    assert template.render([{"role": "system", "content": "Rules"}, USER, USER]) == "Rules\nHi;Hi;"


def test_a_final_assistant_message_is_rendered_open_for_continuation():
    assert ChatTemplate(PLAIN).render([USER, {"role": "assistant", "content": "Well"}]) == "[user]Hi[go]Well"


def test_tojson_keeps_order_and_markup_and_shortens_fractions_outside_strings():
    tool = {"z": "<é> 0.123456789", "a": 0.123456789, "n": 1.0}
    assert (
        ChatTemplate("{{ tools[0] | tojson }}").render([USER], [tool])
        == '{"z": "<é> 0.123456789", "a": 0.123457, "n": 1}'
    )


def test_a_tool_prepared_once_is_still_written_in_each_style_asked_for():
    template, tools = ChatTemplate("{{ tools[0] | tojson }}{{ tools[0] | tojson(indent=1) }}"), [{"a": 1}]
    first, prepared = finish(template.render_in_steps([USER], tools, {}, known=Prepared()))
    assert first == finish(template.render_in_steps([USER], tools, {}, known=prepared))[0] == '{"a": 1}{\n "a": 1\n}'


def test_requests_with_tools_take_the_tool_use_template():
    template = ChatTemplate("plain", tool_source="tools")
    assert (template.render([USER]), template.render([USER], [{"a": 1}])) == ("plain", "tools")


def test_options_the_date_and_training_marks_are_understood():
    template = ChatTemplate(
        "{% generation %}{{ enable_thinking }} {{ mood }} {{ strftime_now('%Y') }}{% endgeneration %}"
    )
    options = {"reasoning_effort": "none", "chat_template_kwargs": {"mood": "calm"}}
    assert template.render([USER], (), options) == f"False calm {datetime.now().year}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception(messages[0].content) }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role='x') }}",
        "{{ tools[0].clear() }}",
        "{{ messages.__class__.__mro__ }}",
        "{% unknown %}",
    ],
)
def test_a_template_that_fails_or_reaches_too_far_gives_only_the_kind_of_error(source):
    with pytest.raises(RenderError, match=r"^\w+Error$"):
        ChatTemplate(source).render([USER], [{"a": 1}])
