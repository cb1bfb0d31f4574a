"""Digests the fields of a request that no reader understands, so that they still count towards its keys.

An engine may render a field that Milepost has never heard of. So every field counts unless it is read, is null, or
is listed here as making no difference to the prompt.
"""

import json
from collections.abc import Mapping, Set
from typing import Any

from xxhash import xxh3_64_hexdigest

# Under this name a message holds the digest of its unknown fields, those of its blocks and calls included.
UNKNOWN = "__unknown__"

# These keep equal prompts from sharing a cache. Their order is part of every key.
SCOPE_FIELDS = ("cache_salt", "extra_key", "lora", "lora_path", "chat_template", "previous_response_id")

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
    strata_prefix
"""
_LABELS = """
    chat_id client_metadata conversation_id id litellm_metadata litellm_session_id metadata request_id rid
    safety_identifier session_id user
"""
_IGNORED_OPTIONS = frozenset(f"{_SAMPLING} {_LIMITS} {_OUTPUT} {_SERVING} {_LABELS}".split())

# Clients move cache marks from turn to turn, and SDKs send a reply back with all that the response said about it.
_IGNORED_IN_ITEMS = frozenset(
    """
    annotations cache_control citations id index logprobs metadata parsed parsed_arguments parsed_output
    prompt_cache_breakpoint provider_specific_fields status
    """.split()  # noqa: SIM905
)


def engine_fields(dialect: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the fields that llama.cpp takes for its own, such as `id_slot` and `lora`.

    Messages and Responses take them in `extra_params`. Messages passes on no other from the top but `id_slot`.
    """
    extra = body.get("extra_params")
    if dialect == "messages":
        body = {"id_slot": body["id_slot"]} if "id_slot" in body else {}
    return {**body, **extra} if dialect in ("messages", "responses") and isinstance(extra, dict) else body


def body_fields(*read: str) -> frozenset[str]:
    """Returns the known fields of a body whose reader takes those in `read`."""
    return _IGNORED_OPTIONS.union(SCOPE_FIELDS, read)


def item_fields(*read: str) -> frozenset[str]:
    """Returns the known fields of a message, block, call or tool whose reader takes those in `read`."""
    return _IGNORED_IN_ITEMS.union(read)


def unknown(holder: Any, known: Set[str], place: object = "") -> str:
    """Returns a digest of the fields besides the `known` ones, or "" if there are none.

    Digests are combined by joining them. `place` tells a field from one of the same name in another holder.
    """
    if not isinstance(holder, dict | Mapping):
        return digest(holder, place)
    if holder.keys() <= known:
        return ""
    found = [(name, holder[name]) for name in sorted(holder.keys() - known) if holder[name] is not None]
    return digest(found, place) if found else ""


def digest(value: Any, place: object = "") -> str:
    """Returns a digest of a whole value that is the same in every release, or "" for null."""
    return "" if value is None else xxh3_64_hexdigest(json.dumps([place, value]).encode())


def noted(message: dict[str, Any], found: str) -> dict[str, Any]:
    """Adds the digest of some unknown fields to a message, and returns the message."""
    if found:
        message[UNKNOWN] = message.get(UNKNOWN, "") + found
    return message
