"""Decide which requests go straight to the engine that `milepost run` has started.

That engine's *owner* is whoever could have called it without Milepost: anyone if it needs no key,
and otherwise the holder of --api-key. For them there is no allow list. Prompts still go through the
phases, and every other request is *direct*, unless it would corrupt the store.
"""

from collections.abc import Collection

from aiohttp import web
from yarl import URL

from milepost.config import BackendSettings, Settings
from milepost.config.settings import is_loopback
from milepost.core.errors import ProxyError
from milepost.core.slot_files import FILE_NAME
from milepost.engines import ENGINES
from milepost.engines.routes import Routes
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.http.access import host_name
from milepost.gateway.routes.classify import READS, Route, classify, is_passed

EVERY_PATH = ("/",)
FOR_A_MODEL = (Route.ROUTED, Route.INFERENCE)
SLOT_ACTIONS = "/slots/"

RESTORE_REFUSED = (
    "A slot file does not say which weights made it, so restoring one of your own could put wrong "
    "states into Milepost's store. To use your own files, run Milepost with --steer hints."
)
SAVE_REFUSED = (
    "The engine saves into Milepost's store. To save files of your own, give the engine a "
    "--slot-save-path, and give them names that do not start with `milepost-`."
)
TOOLS_REFUSED = (
    "The engine's tools can run commands, so without a key they are served only on loopback. "
    "Give the engine --api-key, or --allow-unauthenticated-tools on a network that you trust."
)


def own_engine(settings: Settings) -> BackendSettings | None:
    """Return the backend that `milepost run` has started, or None under `milepost serve`."""
    if settings.backends and settings.backends[0].link:
        return settings.backends[0]
    return None


def routes_of(engine: BackendSettings) -> Routes:
    """Return a started engine's routes, which are known before it has answered a probe."""
    return next(kind.routes for kind in ENGINES if kind.name == engine.engine)


def classify_for_caller(context: Context, exchange: Exchange) -> Route:
    """Classify a request by what its caller may do. Raises ProxyError if it is not forwarded."""
    http = exchange.http
    settings = context.settings
    raw_path = http.rel_url.raw_path
    if engine := own_engine(settings):
        if http.method == "OPTIONS":  # a preflight shows no key, so it may be the owner's
            return classify(http.method, raw_path, EVERY_PATH)
        if exchange.caller.is_owner:
            route = classify(http.method, raw_path, EVERY_PATH)
            if _is_direct(context, exchange, route, routes_of(engine)):
                return Route.DIRECT
    return classify(http.method, raw_path, settings.passes)


def _is_direct(context: Context, exchange: Exchange, route: Route, routes: Routes) -> bool:
    """Tell whether one of the owner's requests is relayed as it is."""
    path = exchange.path
    if route in (Route.RESPONSE, Route.STREAM):
        return False
    if route in FOR_A_MODEL and path in routes.posts:
        return False
    if route in (*FOR_A_MODEL, Route.MODELS) and _has_other_backends(context):
        return False
    if context.settings.tenants and exchange.http.method not in READS:
        # A route that Milepost does not know might run a model in a tenant's cache.
        return path in routes.manages or path in routes.tools
    return True


def is_for_unlisted_model(context: Context, exchange: Exchange) -> bool:
    """Tell whether the owner asks a router for a model that it does not list.

    The router may have hidden that model, or may just have got it. If not, it gives its own error.
    """
    engine = own_engine(context.settings)
    if engine is None or not exchange.caller.is_owner or exchange.route not in FOR_A_MODEL:
        return False
    fleet = context.fleet
    server = fleet.backends.get(engine.name)
    if server is None or not server.engine.swaps_models:
        return False
    name = fleet.resolve(exchange.fields.get("model"), context.settings.aliases)
    if name and (fleet.lists(name) or name in server.engine.info.parts):
        return False
    has_begun = exchange.answer.response is not None  # with a heartbeat
    return not (has_begun or context.settings.tenants or _has_other_backends(context))


def _has_other_backends(context: Context) -> bool:
    """Tell whether the admin API has added a backend beside the started engine."""
    return any(backend.settings.link is None for backend in context.fleet.backends.values())


def refuse_if_harmful(settings: Settings, engine: BackendSettings, exchange: Exchange) -> None:
    """Raise ProxyError for a direct request that stays closed, unless --pass has opened it."""
    http = exchange.http
    path = exchange.path
    routes = routes_of(engine)
    assert engine.link
    public = engine.link.public
    if is_passed(path, settings.passes):
        return
    if path in routes.tools and not public.opens_tools and not _may_use_tools(settings, http):
        raise _closed(TOOLS_REFUSED)
    if settings.steer == "store" and http.method == "POST" and path.startswith(SLOT_ACTIONS):
        actions = http.query.getall("action", ())
        name = exchange.fields.get("filename")
        if why := slot_hazard(actions, name, in_users_folder=public.has_slot_folder):
            raise _closed(why)


def slot_hazard(actions: Collection[str], name: object, *, in_users_folder: bool) -> str | None:
    """Say why an action on a slot would corrupt the store, or return None if it is harmless.

    An erase costs one prefill at most, since a slot's length is checked before it is saved.
    """
    if "restore" in actions:
        return RESTORE_REFUSED
    is_users_name = isinstance(name, str) and not FILE_NAME.fullmatch(name.lower())
    if "save" in actions and not (in_users_folder and is_users_name):
        return SAVE_REFUSED
    return None


def _may_use_tools(settings: Settings, http: web.BaseRequest) -> bool:
    """Apply the engine's own rule for tools, which it cannot apply from its private address."""
    if settings.guarded:
        return True
    name = host_name(http.headers.get("Host", "localhost"))
    is_trusted_name = is_loopback(name) or name in settings.allowed_hosts
    return is_loopback(settings.host) and is_trusted_name


def _closed(message: str) -> ProxyError:
    return ProxyError(403, "route_not_allowed", message)


def api_prefix(settings: Settings) -> str:
    """Return the path under which the user has told the engine to serve, or an empty string."""
    engine = own_engine(settings)
    if engine is None or engine.link is None:
        return ""
    return engine.link.public.api_prefix


def without_prefix(http: web.BaseRequest, prefix: str) -> web.BaseRequest:
    """Return a request as if it had been sent without a prefix, if its path has that."""
    target = http.rel_url.raw_path_qs
    if not target.startswith(f"{prefix}/"):
        return http
    path, _, query = target.removeprefix(prefix).partition("?")
    return http.clone(rel_url=URL.build(path=path, query_string=query, encoded=True))
