"""One conversation with tools, parts, null content and reasoning, as each dialect's clients would send it."""

from milepost.dialects import ROUTED

CHAT, MESSAGES = ROUTED["/v1/chat/completions"], ROUTED["/v1/messages"]
RESPONSES, COMPLETIONS = ROUTED["/v1/responses"], ROUTED["/v1/completions"]

SCHEMA = {
    "type": "object",
    "properties": {
        "town": {"type": "string", "description": "Où? <b> & 'c'"},
        "days": {"type": "number", "minimum": 0.5},
    },
    "required": ["town"],
}
FUNCTION = {"name": "forecast", "description": "Tells the weather.", "parameters": SCHEMA}
ARGUMENTS = '{"town":"Zürich","days":2}'
RULES, QUESTION, THOUGHT, RESULT = "You plan trips.", "Will it rain? ☔", "I should look.", "Rain, 12 °C"
TEXT_PARTS = [{"type": "text", "text": "Thanks."}, {"type": "text", "text": "And in Bern?"}]

CHAT_BODY = {
    "messages": [
        {"role": "system", "content": RULES},
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": THOUGHT,
            "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "forecast", "arguments": ARGUMENTS}}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": RESULT},
        {"role": "assistant", "content": "It will."},
        {"role": "user", "content": TEXT_PARTS},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "max_tokens": 1,
}
MESSAGES_BODY = {
    "system": [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": THOUGHT, "signature": ""},
                {"type": "tool_use", "id": "c1", "name": "forecast", "input": {"town": "Zürich", "days": 2}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]},
        {"role": "assistant", "content": "It will."},
        {"role": "user", "content": TEXT_PARTS},
    ],
    "tools": [{"name": "forecast", "description": "Tells the weather.", "input_schema": SCHEMA}],
    "max_tokens": 1,
}
RESPONSES_BODY = {
    "instructions": RULES,
    "input": [
        {"role": "user", "content": QUESTION},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"type": "function_call", "call_id": "c1", "name": "forecast", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It will."}]},
        {"role": "user", "content": [{**part, "type": "input_text"} for part in TEXT_PARTS]},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "max_output_tokens": 1,
}
COMPLETIONS_BODY = {"prompt": f"<|im_start|>user\n{QUESTION}<|im_end|>\nOnce", "max_tokens": 1}

BODIES = {
    "/v1/chat/completions": CHAT_BODY,
    "/v1/messages": MESSAGES_BODY,
    "/v1/responses": RESPONSES_BODY,
    "/v1/completions": COMPLETIONS_BODY,
}

# ChatML that drops the reasoning before the latest question, as reasoning models' templates do.
REASONING_TEMPLATE = (
    "{%- if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{%- set seen = namespace(question=0) %}"
    "{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}"
    "{%- for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and (preserve_thinking or loop.index0 > seen.question) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{%- for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def talk(*texts, system="You plan trips.", **fields):
    """A chat body in which the user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns], **fields}


def prose(name, words):
    return " ".join(f"{name} number {index} is" for index in range(words // 4))
