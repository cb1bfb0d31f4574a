"""Run a built image's own entry point and health check, in front of a real llama-server. See scripts/check-image.sh."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.report import print_json
from rig.servers import LlamaServer, Server


def output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


async def check(container: str, folder: Path) -> None:
    config = json.loads(output("buildah", "inspect", container))["Docker"]["config"]
    async with LlamaServer("hybrid", folder=folder) as engine:
        run = ["buildah", "run", "--env", f"MILEPOST_BACKEND={engine.url}", container, "--"]
        async with (
            Server([*run, *config["Entrypoint"], *config["Cmd"]], folder, label="image", ready_path="/readyz") as proxy,
            aiohttp.ClientSession(raise_for_status=True) as http,
        ):
            body = {"messages": [{"role": "user", "content": "How far?"}], "max_tokens": 4}
            async with http.post(f"{proxy.url}/v1/chat/completions", json=body) as response:
                usage = (await response.json())["usage"]
            probe = ["buildah", "run", "--env", f"MILEPOST_PORT={proxy.port}", container, "--"]
            output(*probe, *config["Healthcheck"]["Test"][1:])
            user = output(*probe, "id", "-u")
    if user == "0" or response.headers["x-milepost-backend"] != engine.name:
        raise SystemExit("the image runs as root, or did not proxy the request")
    print_json({"user": user, "completion_tokens": usage["completion_tokens"]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        asyncio.run(check(sys.argv[1], Path(scratch)))
