"""The command line of `vllm serve`, for `milepost run`."""

import re

from milepost.config.engine_link import SOCKET_NAME
from milepost.engines.launch import LOOPBACK, OFF, Additions, Flag
from milepost.engines.paged_launch import PagedLauncher

KEY = Flag(("--api-key",), "VLLM_API_KEY", several=True)
SOCKET = Flag(("--uds",))
DETAILS = Flag(
    ("--enable-prompt-tokens-details",),
    switch=True,
    negations=("--no-enable-prompt-tokens-details",),
)
NEEDS_PORTS = Flag(("--data-parallel-multi-port-external-lb",), switch=True)
HOST_IP = "VLLM_HOST_IP"  # the address of the ports that it opens for its own use
# These may spread the engine over several machines, which must then reach that address.
DISTRIBUTING = Flag(("--nnodes", "-n", "--data-parallel-address", "-dpa", "--kv-transfer-config"))
EXECUTORS = (Flag(("--distributed-executor-backend",)), Flag(("--data-parallel-backend", "-dpb")))
EVENTS = Flag(("--kv-events-config",))  # its subscribers may be on other machines


class VllmLauncher(PagedLauncher):
    """The launcher of vLLM, which puts it on a Unix socket in a private folder.

    A key would not do. It guards only some routes, and not `/invocations`, which generates.
    """

    program = re.compile(r"vllm(\.entrypoints\..*)?")
    key_flag = KEY
    refused = (SOCKET, Flag(("--ssl-cert-reqs",)))
    key_variable = KEY.variable
    default_port = 8000

    def prepare(self, additions: Additions) -> None:
        """Add the private socket, and the flag for counts. Raises OSError."""
        super().prepare(additions)
        self._copy_config(additions.folder, added={})
        if self._value(NEEDS_PORTS) in OFF:
            self.command.add(*SOCKET.names, str(additions.folder.file(SOCKET_NAME)))
        if self._value(DETAILS) is None:
            self.command.add(*DETAILS.names)
        if self._is_on_one_machine():
            self.command.add_variable(HOST_IP, LOOPBACK)

    def _take_keys(self) -> list[str]:
        """Return the keys of the first source that has any: the flag, the file or the variable."""
        inherited = self.command.environ.pop(KEY.variable, "")
        keys = self.command.take(KEY) or self._configured(KEY) or [inherited]
        return [key for key in keys if key]

    def _give_key(self, additions: Additions) -> None:
        """Set a key only if needed, since a script may use its own if the variable is unset."""
        if additions.guarded or self._value(NEEDS_PORTS) not in OFF:
            super()._give_key(additions)

    def _is_on_one_machine(self) -> bool:
        """Tell whether no other machine has to reach the ports that it opens for its own use."""
        flags = [word.replace("_", "-") for word in self.command.arguments]
        if self._configured(EVENTS) or any(flag.startswith(EVENTS.names) for flag in flags):
            return False
        if self._value(DISTRIBUTING) or any(self._value(flag) == "ray" for flag in EXECUTORS):
            return False
        return self.command.environ.get(HOST_IP, LOOPBACK) == LOOPBACK
