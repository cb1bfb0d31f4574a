"""A growing tool loop is rendered from an excerpt, to the same text as the whole chat gives."""

import json

import pytest

from milepost.dialects import Chat
from milepost.prompts.bodies import Bodies
from milepost.prompts.renderer import Renderer, Rendering
from milepost_tokenizers.template import Build, ChatTemplate
from rig.make_models import TOOL_TEMPLATE
from rig.tools import chat_template
from tests.support.conversations import CHAT

PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read.", "parameters": PARAMETERS}}]
NUMBERED = "{% for m in messages %}<{{ loop.index }}>{{ m.content }}{% endfor %}"
# It drops the reasoning before the last question or answer. A call's id comes first, so an excerpt's start hides that.
FORGETFUL = (
    "{% set last = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role != 'tool' and not m.tool_calls %}{% set last.at = loop.index %}{% endif %}"
    "{% endfor %}{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}{{ m.tool_calls[0].id }}{% endif %}"
    "{% if m.reasoning_content and loop.index > last.at %}{{ m.reasoning_content }};{% endif %}{{ m.content }}"
    "{% endfor %}"
)


def call_and_result(number):
    function = {"name": "read", "arguments": json.dumps({"path": f"file {number}"})}
    call = {"id": f"call{number:05}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "reasoning_content": f"thought {number}", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {number}"},
    ]


def turns():
    """Yield an agent's requests, each with how many messages it keeps: three tool loops, a retry and an edit."""
    messages = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Begin."}]
    for number in range(50):
        kept = len(messages)
        if number == 40:
            messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Again."}]
        elif number == 34:  # a question that came between two requests
            messages += [{"role": "user", "content": "Also this."}, *call_and_result(number)]
        elif number == 45:
            kept -= 2
            messages[kept:] = call_and_result(number)
        elif number == 47:
            kept = 9
            messages[kept] = {**messages[kept], "content": "cleared"}
        else:
            messages += call_and_result(number)
        if number >= 17:
            yield list(messages), kept


async def spliced_turns(source):
    """Check each turn's text, and return how many came from an excerpt."""
    template = ChatTemplate(source)
    renderer, earlier, spliced = Renderer(template, None, Build()), Rendering(), 0
    for messages, kept in turns():
        rendering = await renderer.render(Chat(messages, TOOLS, {}), settings=0, earlier=earlier, kept=kept)
        assert rendering.text == template.render(messages, TOOLS)
        spliced += earlier.splice is not None and rendering.splice is earlier.splice
        earlier = rendering
    return spliced


async def test_most_turns_of_a_tool_loop_come_from_an_excerpt():
    assert await spliced_turns(TOOL_TEMPLATE) > 20


@pytest.mark.real
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b"])
async def test_a_template_that_rewrites_earlier_reasoning_gives_the_same_text(name):
    assert await spliced_turns(chat_template(name).read_text()) > 20


async def test_a_spliced_turn_has_the_tokens_of_the_same_chat_sent_afresh(load):
    identifier, bodies = await load("hf"), Bodies(shortest=0)
    for messages, _ in turns():
        body = {"messages": messages, "tools": TOOLS}
        resumed = await identifier.identify(CHAT, await bodies.parse(json.dumps(body).encode()))
        afresh = await identifier.identify(CHAT, body)
        assert (resumed.prompt.keys, resumed.token_ids()) == (afresh.prompt.keys, afresh.token_ids())


@pytest.mark.parametrize("role", ["user", "assistant"])
async def test_a_question_or_an_answer_amid_the_calls_has_the_whole_chat_rendered(role):
    """Either may change how messages are written that an excerpt leaves out."""
    template = ChatTemplate(FORGETFUL)
    renderer = Renderer(template, None, Build())
    messages = [{"role": "user", "content": "Begin."}]
    for number in range(20):
        messages += call_and_result(number)
    earlier = await renderer.render(Chat(messages, TOOLS, {}), settings=0, earlier=Rendering(), kept=0)
    longer = [*messages, {"role": role, "content": "By the way."}, *call_and_result(20)]
    later = await renderer.render(Chat(longer, TOOLS, {}), settings=0, earlier=earlier, kept=len(messages))
    assert earlier.splice
    assert ("thought 3;" in earlier.text, "thought 3;" in later.text) == (True, False)
    assert later.text == template.render(longer, TOOLS)


async def test_a_template_that_numbers_its_messages_is_always_given_them_all():
    assert await spliced_turns(NUMBERED) == 0
