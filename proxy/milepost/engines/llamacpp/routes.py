"""The routes of llama.cpp that clients may use, and the public part of its `/props`."""

import re

from milepost.engines.routes import ANY_FOLDER, STANDARD, TOKENIZE, Document, Read, Routes, versions

# What the web UI and other clients read. The rest includes `connect_code`, which opens a tunnel to
# the engine.
PUBLIC_PROPS = frozenset(
    {"role", "max_instances", "models_autoload", "total_slots", "is_sleeping", "build_info"}
    | {"model_alias", "model_ftype", "modalities", "voices", "media_marker"}
    | {"bos_token", "eos_token", "chat_template", "chat_template_caps", "chat_template_tool_use"}
    | {"endpoint_slots", "endpoint_props", "endpoint_metrics", "cors_proxy_enabled", "ui", "webui"}
)
PUBLIC_DEFAULTS = ("params", "n_ctx")
UI_SETTINGS = ("ui_settings", "webui_settings")
UI_SECRETS = ("apiKey", "mcpServers")  # an MCP server's entry holds its credentials


def public_props(props: Document) -> Document:
    """Return the part of `/props` that any client may see."""
    public = {name: value for name, value in props.items() if name in PUBLIC_PROPS}
    path = props.get("model_path")
    if isinstance(path, str):  # the web UI names the model after its file
        public["model_path"] = re.split(r"[/\\]", path)[-1]
    defaults = props.get("default_generation_settings")
    if isinstance(defaults, dict):
        shown = {name: defaults[name] for name in PUBLIC_DEFAULTS if name in defaults}
        public["default_generation_settings"] = shown
    for field in UI_SETTINGS:
        settings = props.get(field)
        if isinstance(settings, dict):
            public[field] = {name: settings[name] for name in settings if name not in UI_SECRETS}
    return public


EMBEDDING_ROUTES = versions("embedding", "embeddings", "rerank", "reranking")
ROUTES = Routes(
    posts=STANDARD
    | TOKENIZE
    | versions("embedding", "rerank", "reranking", "apply-template")
    | {"/completion", "/infill", "/tts", "/v1/systemone"},
    reads={"/props": Read(public_props, model_query={"autoload": "false"}), "/models/sse": Read()},
    pages=ANY_FOLDER,
    unloads=("/models/load", "/models/unload"),
    uncached=EMBEDDING_ROUTES,
    manages=frozenset({"/models", "/models/load", "/models/unload"}),
    reload_parameter="reload",
    resets=frozenset({"/lora-adapters"}),
    tools=frozenset({"/tools", "/cors-proxy"}),
    while_loading=frozenset({"/models/sse"}),
)
