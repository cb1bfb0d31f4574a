"""The two forms to which every dialect's requests are reduced, and the helpers that their parsers share.

An engine may render a field that Milepost has never heard of. So every field counts towards a prompt's keys, unless it
is null or is listed here as making no difference. A parser passes on the fields that it understands, and a digest of
the *unknown* ones. Media becomes a short *marker* that names its digest, so it is never fetched, decoded or tokenised.
"""

import json
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

Json = Mapping[str, Any]
Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
UNKNOWN = "__unknown__"  # where a message holds the digest of its unknown fields, its blocks' and calls' included
MARKER = re.compile(r"(<__media_[0-9a-f]{16}__>)")
MEDIA_TOKENS = 512  # real figures run from 64 to several thousand, by model and resolution

# These keep equal prompts from sharing a cache. Their order is part of every key.
SCOPE_FIELDS = ("cache_salt", "extra_key", "lora", "lora_path", "chat_template", "previous_response_id")
# These can reach a chat template, besides the messages and tools.
TEMPLATE_OPTIONS = (
    *("chat_template", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "documents"),
)

_SAMPLING = """
    adaptive_decay adaptive_target allowed_token_ids backend_sampling bad_words best_of dry_allowed_length dry_base
    dry_multiplier dry_penalty_last_n dry_sequence_breakers dynatemp_exponent dynatemp_range frequency_penalty
    length_penalty logit_bias min_keep min_p mirostat mirostat_eta mirostat_tau n n_cmpl num_draft_tokens
    penalize_newline prediction presence_penalty repeat_last_n repeat_penalty repetition_context_size
    repetition_penalty samplers sampling_seed seed speculative speculative.n_max speculative.n_min speculative.p_min
    temperature tfs_z top_a top_k top_n_sigma top_p typ_p typical_p use_beam_search xtc_probability xtc_threshold
"""
_LIMITS = """
    ignore_eos max_completion_tokens max_output_tokens max_tokens max_tool_calls min_tokens n_discard n_indent n_keep
    n_predict num_keep num_predict reasoning_budget_message reasoning_budget_tokens reasoning_control stop
    stop_sequences stop_token_ids t_max_predict_ms t_max_prompt_ms thinking_budget_tokens truncation
"""
_OUTPUT = """
    echo format grammar grammar_lazy grammar_triggers guided_choice guided_grammar guided_json guided_regex include
    include_reasoning include_stop_str_in_output json_schema logprobs n_probs parallel_tool_calls post_sampling_probs
    preserved_tokens prompt_logprobs reasoning_format response_fields response_format return_progress
    return_token_ids return_tokens separate_reasoning skip_special_tokens sse_ping_interval stream stream_options
    structured_outputs timings_per_token tool_choice top_logprobs usage verbose verbosity
"""
_SERVING = """
    background cache_control cache_prompt id_slot keep_alive kv_bits kv_transfer_params model n_cache_reuse priority
    prompt_cache_key prompt_cache_options prompt_cache_retention promptCacheKey service_tier store strata_checkpoint
    routed_dp_rank strata_prefix
"""
_LABELS = """
    chat_id client_metadata conversation_id id litellm_metadata litellm_session_id metadata request_id rid
    safety_identifier session_id user
"""
LABELS = frozenset(_LABELS.split())  # these may change on every turn, and no dialect reads them
_IGNORED_IN_BODY = frozenset(f"{_SAMPLING} {_LIMITS} {_OUTPUT} {_SERVING} {_LABELS}".split())
# Clients move cache marks from turn to turn, and SDKs send a reply back with all that the response said about it.
_IGNORED_IN_ITEMS = """
    annotations cache_control citations id index logprobs metadata parsed parsed_arguments parsed_output
    prompt_cache_breakpoint provider_specific_fields status
"""
_EMPTY_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{\s*+\}")
_EXTRA_PARAMS = _IGNORED_IN_BODY.union(SCOPE_FIELDS, TEMPLATE_OPTIONS)


class Uninterpretable(Exception):
    """The body is valid JSON, but not one prompt. The message never quotes the request."""


@dataclass(slots=True)
class Chat:
    """A request in OpenAI's chat form, holding what a template can see, and digests of what else was sent.

    Each message has a `role`, and a `content` that is a string or a list of text parts and tool references.
    """

    messages: Sequence[Message]
    tools: Sequence[Json]
    options: Json
    media: bool = False  # some content holds a media marker
    continues: str | None = None  # the id of a response whose history only the backend has
    unknown: str = ""  # a digest of the unknown fields of the body and its tools
    skipped: str = ""  # a digest of the fields there that llama.cpp is known to drop, and other engines may render

    def as_body(self) -> dict[str, Any]:
        """Returns the chat without its digests, for an engine to render."""
        messages = [{name: message[name] for name in message if name != UNKNOWN} for message in self.messages]
        return {**self.options, "messages": messages} | ({"tools": self.tools} if self.tools else {})


@dataclass(slots=True)
class Raw:
    """A prompt that passes through no chat template."""

    parts: Sequence[str | list[int]]  # texts, each tokenised alone, and runs of token ids
    media: bool = False
    verbatim: bool = True  # false if the engine rearranges the parts, so that no count of them is exact
    unknown: str = ""  # a digest of the body's unknown fields


class ToolReference(str):
    """The name of a deferred tool, as a part of a message. A template may write the tool's definition there."""


class _Marker(str):
    """A media marker, as distinct from a client's text that reads the same."""


class Content:
    """Builds the content of one request's messages, and notes whether any of it was media."""

    has_media = False

    def media(self, source: Any) -> str:
        """Returns the marker for a picture, sound or file. It is hashed leaf by leaf, since serialising it is slow."""
        self.has_media = True
        hashed, pending = xxh3_64(), [source]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                pending.extend(value.values())
            else:
                hashed.update(utf8(value if isinstance(value, str) else compact(value)))
        return _Marker(f"<__media_{hashed.hexdigest()}__>")

    def of(self, parts: Sequence[str]) -> str | list[dict[str, str]]:
        """Returns typed parts for a template to join. Parts with media are joined here, as llama.cpp joins them."""
        if not self.has_media or _Marker not in map(type, parts):
            return [_typed(part) for part in parts] or ""
        joined, after_text = "", False
        for part in parts:
            if type(part) is not ToolReference:
                is_text = type(part) is not _Marker
                joined += "\n" + part if is_text and after_text else part
                after_text = is_text
        return joined


def _typed(part: str) -> dict[str, str]:
    if type(part) is ToolReference:
        return {"type": "tool_reference", "name": str(part)}
    return {"type": "text", "text": part}


def texts(message: Message) -> list[str]:
    """Returns the text of each part of a message. A reference to a tool stands as the tool's name."""
    content = message["content"]
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else part["name"] for part in content]


def body_fields(*parsed: str) -> frozenset[str]:
    """Returns the known fields of a body whose parser takes these."""
    return _IGNORED_IN_BODY.union(SCOPE_FIELDS, parsed)


def item_fields(*parsed: str) -> frozenset[str]:
    """Returns the known fields of a message, block, call or tool whose parser takes these."""
    return frozenset([*_IGNORED_IN_ITEMS.split(), *parsed])


def unknown(holder: Any, known: Set[str], place: object = "") -> str:
    """Returns a digest of the fields besides the `known` ones, or "" if there are none.

    Digests are combined by joining them. `place` tells a field from one of the same name in another holder.
    """
    if not isinstance(holder, dict):
        return digest(holder, place)
    if holder.keys() <= known:
        return ""
    found = [(name, holder[name]) for name in sorted(holder.keys() - known) if holder[name] is not None]
    return digest(found, place) if found else ""


def digest(value: Any, place: object = "") -> str:
    """Returns a digest of a whole value that is the same in every release, or "" for null."""
    return "" if value is None else xxh3_64_hexdigest(json.dumps([place, value]).encode())


def noted(message: Message, found: str) -> Message:
    """Adds the digest of some unknown fields to a message, and returns the message."""
    if found:
        message[UNKNOWN] = message.get(UNKNOWN, "") + found
    return message


def template_options(body: Json) -> dict[str, Any]:
    options = {name: body[name] for name in TEMPLATE_OPTIONS if body.get(name) is not None}
    if options and not isinstance(options.get("chat_template_kwargs", {}), dict):
        raise Uninterpretable("chat_template_kwargs is not an object")
    return options


def extra_params(body: Json) -> tuple[dict[str, Any], str]:
    """Returns the template options in `extra_params`, and a digest of its unknown fields.

    On Messages and Responses, llama.cpp merges that object into the converted body.
    """
    return template_options(child(body, "extra_params")), unknown(
        body.get("extra_params"), _EXTRA_PARAMS, "extra_params"
    )


def child(holder: Json, field: str) -> Json:
    """Returns the object in a field, or an empty one if the field holds anything else."""
    value = holder.get(field)
    return value if isinstance(value, dict) else {}


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns a list of objects, which null stands for too."""
    if value is None:
        return []
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise Uninterpretable(f"{what} is not a list of objects")
    return value


def string(holder: Json, field: str) -> str:
    """Returns the string in a field, or "" if it is absent or null."""
    value = holder.get(field)
    if value is not None and not isinstance(value, str):
        raise Uninterpretable(f"{field} is not a string")
    return value or ""


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def utf8(text: str) -> bytes:
    """Encodes text that may hold half a character, as JSON can and strict UTF-8 cannot."""
    return text.encode("utf-8", "surrogatepass")


def unmarked(block: Json) -> dict[str, Any]:
    """Returns a block without `cache_control`, which adds no tokens and which clients move on every turn."""
    return {name: value for name, value in block.items() if name != "cache_control"}


def function_tool(function: Json, schema_field: str = "parameters") -> dict[str, Any]:
    """Returns a tool as llama.cpp hands it to a template."""
    described = {
        "name": string(function, "name"),
        "description": string(function, "description"),
        "parameters": function.get(schema_field, {}),
    }
    if function.get("defer_loading"):
        described["defer_loading"] = True
    return {"type": "function", "function": described}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else compact(arguments)
    call = {"type": "function", "function": {"name": name, "arguments": text}}
    return {**call, "id": call_id} if call_id else call


def replace_fields(body: bytes, fields: Json, changes: Json) -> bytes:
    """Returns a body, which was parsed as `fields`, with new values for some of them.

    The other values keep their bytes, and so do the items of a changed list that are the same objects as before.
    """
    try:
        members = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except ValueError:  # it has NaN, half a character or a byte order mark
        return json.dumps({**fields, **changes}).encode()
    for name, value in changes.items():
        if isinstance(value, list) and isinstance(fields.get(name), list):
            items = msgspec.json.decode(members[name], type=list[msgspec.Raw])
            before = dict(zip(map(id, fields[name]), items, strict=True))
            written = [before.get(id(item)) or msgspec.Raw(json.dumps(item)) for item in value]
            members[name] = msgspec.Raw(msgspec.json.encode(written))
        else:
            members[name] = msgspec.Raw(json.dumps(value))
    return msgspec.json.encode(members)


def add_fields(body: bytes, fields: Json) -> bytes:
    """Appends top-level fields to a JSON object. Parsers let the last of two equal names win.

    Every other byte stays, since parsing and serialising again would alter numbers, escapes and spacing.
    """
    if not fields:
        return body
    close = len(body.rstrip()) - 1  # this copies a long body only if it ends in white space
    if close < 1 or body[close] != ord("}"):
        raise ValueError("the body is not a JSON object")
    comma = b"" if _EMPTY_OBJECT.match(body) else b","
    added = json.dumps(dict(fields), separators=(",", ":")).encode()[1:-1]
    return b"".join((memoryview(body)[:close], comma, added, body[close:]))
