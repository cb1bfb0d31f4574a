"""Ask a pool's backends to render or tokenise a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.engines.client import NETWORK_ERRORS, NEVER_CONNECTED
from milepost.fleet.backend import Backend, Health
from milepost.prompts import EngineRefused, EngineUnavailable

Props = Mapping[str, Any]  # how an engine renders and tokenises prompts

# The props that decide a prompt's tokens, and so its keys.
TOKEN_PROPS = ("chat_template", "chat_template_caps", "model_path", "tokenize", "model")
UNAVAILABLE_STATUSES = (429, 502, 503, 504)  # these say nothing about the prompt


class PoolRoutes:
    """The template and tokenize routes of whichever of a pool's backends answers."""

    def __init__(self, props: Props, backends: Sequence[Backend]) -> None:
        self.props = props
        self.backends = backends

    async def post(self, path: str, body: bytes) -> Any:
        """Return the first answer to a call, trying the healthiest backends first.

        Raises EngineRefused if a backend rejects the call, and EngineUnavailable if none answers.
        """
        for backend in sorted(self.backends, key=_healthiest_first):
            if not backend.usable:
                continue
            process = backend.process  # another may have replaced it by the time the call fails
            try:
                answer = await backend.client.call(path, body)
            except NEVER_CONNECTED:
                continue
            except NETWORK_ERRORS:
                process.dropped_calls += 1
                continue
            if answer.status == 200:
                return answer.body
            if answer.status not in UNAVAILABLE_STATUSES:
                raise EngineRefused(f"{path} gave {answer.status}")
        raise EngineUnavailable(path)

    def tokenises_like(self, props: Props) -> bool:
        """Tell whether an engine with these props makes the same tokens of every prompt."""
        return all(self.props.get(key) == props.get(key) for key in TOKEN_PROPS)


def preferred_props(backends: Sequence[Backend]) -> list[Props]:
    """List the props by which a pool of these backends may make its keys.

    Among engines of two kinds, replicas must make keys in the same way, whichever kind answered
    them first. So the kind that names no `tokenize` always wins.
    """
    all_props = [backend.engine.info.props for backend in backends]
    preferred = [props for props in all_props if "tokenize" not in props]
    return preferred or all_props


def _healthiest_first(backend: Backend) -> tuple[bool, bool]:
    return backend.health != Health.UP, backend.in_doubt
