"""Which fields of a request are known, and digests of those that are not.

An engine may render a field that Milepost has never heard of. So every field counts towards a
prompt's keys, unless it is null or is listed here as making no difference. A parser passes on the
fields that it understands, and a digest of the *unknown* ones.

A digest is a string, which is empty if there is nothing to digest. Digests are combined by joining
them, so the order in which a parser joins them is part of every key.
"""

import json
from collections.abc import Set
from typing import Any

from xxhash import xxh3_64_hexdigest

from milepost.dialects.request import (
    LABELS,
    SCOPE_FIELDS,
    UNKNOWN,
    Json,
    Message,
    Uninterpretable,
    child,
)

# These fields can reach a chat template, besides the messages and tools.
TEMPLATE_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "documents",
)

# The fields of a body that leave its prompt as it is.
_SAMPLING = """
    adaptive_decay adaptive_target allowed_token_ids backend_sampling bad_words best_of
    dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent dynatemp_range frequency_penalty length_penalty logit_bias min_keep min_p
    mirostat mirostat_eta mirostat_tau n n_cmpl num_draft_tokens penalize_newline prediction
    presence_penalty repeat_last_n repeat_penalty repetition_context_size repetition_penalty
    samplers sampling_seed seed speculative speculative.n_max speculative.n_min speculative.p_min
    temperature tfs_z top_a top_k top_n_sigma top_p typ_p typical_p use_beam_search xtc_probability
    xtc_threshold
"""
_LIMITS = """
    ignore_eos max_completion_tokens max_output_tokens max_tokens max_tool_calls min_tokens
    n_discard n_indent n_keep n_predict num_keep num_predict reasoning_budget_message
    reasoning_budget_tokens reasoning_control stop stop_sequences stop_token_ids t_max_predict_ms
    t_max_prompt_ms thinking_budget_tokens truncation
"""
_OUTPUT = """
    echo format grammar grammar_lazy grammar_triggers guided_choice guided_grammar guided_json
    guided_regex include include_reasoning include_stop_str_in_output json_schema logprobs n_probs
    parallel_tool_calls post_sampling_probs preserved_tokens prompt_logprobs reasoning_format
    response_fields response_format return_progress return_token_ids return_tokens
    separate_reasoning skip_special_tokens sse_ping_interval stream stream_options
    structured_outputs timings_per_token tool_choice top_logprobs usage verbose verbosity
"""
_SERVING = """
    background cache_control cache_prompt id_slot keep_alive kv_bits kv_transfer_params model
    n_cache_reuse priority prompt_cache_key prompt_cache_options prompt_cache_retention
    promptCacheKey service_tier store strata_checkpoint routed_dp_rank strata_prefix
"""
_IGNORED_IN_BODY = LABELS.union(f"{_SAMPLING} {_LIMITS} {_OUTPUT} {_SERVING}".split())

# The same for a message, block, call or tool. Clients move cache marks from turn to turn, and SDKs
# send a reply back with all that the response said about it.
_IGNORED_IN_ITEMS = """
    annotations cache_control citations id index logprobs metadata parsed parsed_arguments
    parsed_output prompt_cache_breakpoint provider_specific_fields status
"""

_EXTRA_PARAMS_FIELDS = _IGNORED_IN_BODY.union(SCOPE_FIELDS, TEMPLATE_OPTIONS)


def body_fields(*parsed: str) -> frozenset[str]:
    """Return the known fields of a body, given those that its parser reads."""
    return _IGNORED_IN_BODY.union(SCOPE_FIELDS, parsed)


def item_fields(*parsed: str) -> frozenset[str]:
    """Return the known fields of a message, block, call or tool, given those that are parsed."""
    return frozenset([*_IGNORED_IN_ITEMS.split(), *parsed])


def digest(value: Any, place: object = "") -> str:
    """Return a digest of a whole value that is the same in every release, or "" for null.

    `place` tells the value from an equal one elsewhere in the request.
    """
    if value is None:
        return ""
    return xxh3_64_hexdigest(json.dumps([place, value]).encode())


def digest_unknown(holder: Any, known: Set[str], place: object = "") -> str:
    """Return a digest of an object's fields besides the `known` ones, or "" if there are none.

    Anything but an object is digested whole. `place` is as for `digest`.
    """
    if not isinstance(holder, dict):
        return digest(holder, place)
    if holder.keys() <= known:
        return ""
    names = sorted(holder.keys() - known)
    fields = [(name, holder[name]) for name in names if holder[name] is not None]
    if not fields:
        return ""
    return digest(fields, place)


def note_unknown(message: Message, unknown: str) -> None:
    """Add a digest of unknown fields to those that a message holds."""
    if unknown:
        message[UNKNOWN] = message.get(UNKNOWN, "") + unknown


def template_options(body: Json) -> dict[str, Any]:
    """Return those of `TEMPLATE_OPTIONS` that a body sets. Raises Uninterpretable."""
    options = {name: body[name] for name in TEMPLATE_OPTIONS if body.get(name) is not None}
    if options and not isinstance(options.get("chat_template_kwargs", {}), dict):
        raise Uninterpretable("chat_template_kwargs is not an object")
    return options


def read_extra_params(body: Json) -> tuple[dict[str, Any], str]:
    """Return the template options in `extra_params`, and a digest of its unknown fields.

    On Messages and Responses, llama.cpp merges that object into the converted body.
    """
    options = template_options(child(body, "extra_params"))
    unknown = digest_unknown(body.get("extra_params"), _EXTRA_PARAMS_FIELDS, "extra_params")
    return options, unknown
