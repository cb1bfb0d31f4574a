"""The command line of `vllm serve`, for `milepost run`."""

import json
import re

from milepost.config.engine_link import SOCKET_NAME
from milepost.engines.launch import LOOPBACK, OFF, Additions, Flag
from milepost.engines.paged_launch import EVENTS, PagedLauncher

KEY = Flag(("--api-key",), "VLLM_API_KEY", several=True)
SOCKET = Flag(("--uds",))
DETAILS = Flag(
    ("--enable-prompt-tokens-details",),
    switch=True,
    negations=("--no-enable-prompt-tokens-details",),
)
NEEDS_PORTS = Flag(("--data-parallel-multi-port-external-lb",), switch=True)
# These may spread the engine over several machines, which must then reach VLLM_HOST_IP.
DISTRIBUTING = Flag(("--nnodes", "-n", "--data-parallel-address", "-dpa", "--kv-transfer-config"))
EXECUTORS = (Flag(("--distributed-executor-backend",)), Flag(("--data-parallel-backend", "-dpb")))
# vLLM gives each data-parallel rank its own endpoint only if "inproc" or "tcp" occurs in the name.
EVENT_SOCKETS = {"endpoint": "inproc-events", "replay_endpoint": "inproc-replay"}


class VllmLauncher(PagedLauncher):
    """The launcher of vLLM, which puts it and its KV events on Unix sockets in a private folder.

    A key would not do. It guards only some routes, and neither `/invocations`, which generates,
    nor the events.
    """

    program = re.compile(r"vllm(\.entrypoints\..*)?")
    key_flag = KEY
    refused = (SOCKET, Flag(("--ssl-cert-reqs",)))
    key_variable = KEY.variable
    default_port = 8000

    def prepare(self, additions: Additions) -> None:
        """Add the private sockets, and the flags for counts and KV events. Raises OSError."""
        super().prepare(additions)
        self._copy_config(additions.folder, added={})
        if self._value(NEEDS_PORTS) in OFF:
            self.command.add(*SOCKET.names, str(additions.folder.file(SOCKET_NAME)))
        if self._value(DETAILS) is None:
            self.command.add(*DETAILS.names)
        if self._may_publish_events():
            sockets = self._event_sockets(additions.folder, EVENT_SOCKETS)
            events = {"enable_kv_cache_events": True, **sockets}
            self.command.add_variable("VLLM_HOST_IP", LOOPBACK)
            self.command.add(*EVENTS.names, json.dumps(events))

    def _take_keys(self) -> list[str]:
        """Return the keys of the first source that has any: the flag, the file or the variable."""
        inherited = self.command.environ.pop(KEY.variable, "")
        keys = self.command.take(KEY) or self._configured(KEY) or [inherited]
        return [key for key in keys if key]

    def _give_key(self, additions: Additions) -> None:
        """Set a key only if needed, since a script may use its own if the variable is unset."""
        if additions.guarded or self._value(NEEDS_PORTS) not in OFF:
            super()._give_key(additions)

    def _may_publish_events(self) -> bool:
        """Tell whether Milepost may set up events: the user has not, and all ranks are local."""
        if not super()._may_publish_events():
            return False
        if self._value(DISTRIBUTING) or any(self._value(flag) == "ray" for flag in EXECUTORS):
            return False
        return self.command.environ.get("VLLM_HOST_IP", LOOPBACK) == LOOPBACK
