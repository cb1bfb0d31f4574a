"""The test engines' chat template is ChatML, with tools and reasoning laid out as Qwen's are."""

from collections.abc import Mapping
from typing import Any

from milepost.sim.model import apply_template

# Reasoning from before the latest user message is dropped, unless `preserve_thinking` is set.
CHAT_TEMPLATE = r"""
{%- set chat = namespace(last_user=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set chat.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
    {{- '<|im_start|>system\n' }}
    {%- if has_system %}{{ messages[0].content }}{% endif %}
    {%- if tools %}
        {{- '\n\n<tools>' }}
        {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
        {{- '\n</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if not (loop.first and has_system) %}
        {{- '<|im_start|>' + message.role + '\n' }}
        {%- if message.reasoning_content and (preserve_thinking or loop.index0 > chat.last_user) %}
            {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n<tool_call>\n' + call.function.name + '\n' }}
            {%- if call.function.arguments is string %}
                {{- call.function.arguments }}
            {%- else %}
                {{- call.function.arguments | tojson }}
            {%- endif %}
            {{- '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


def render(body: Mapping[str, Any]) -> str:
    """Return the prompt for a chat request."""
    return apply_template(body, CHAT_TEMPLATE)
